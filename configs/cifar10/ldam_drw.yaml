# python train.py configs/cifar10/ldam_drw.yaml
# Cao et al. 2019, Table 2: 77.03% accuracy.
base: [configs/methods/ldam_drw.yaml, configs/datasets/cifar10.yaml]
