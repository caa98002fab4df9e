# python train.py configs/cifar100/ldam_drw.yaml
# Cao et al. 2019, Table 2: 42.04% accuracy.
base: [configs/methods/ldam_drw.yaml, configs/datasets/cifar100.yaml]
