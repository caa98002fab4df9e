# python train.py configs/cifar10/ldam_hg_drs.yaml
# Cao et al. 2019, Table 2: 75.58% accuracy.
base: [configs/methods/ldam_hg_drs.yaml, configs/datasets/cifar10.yaml]
