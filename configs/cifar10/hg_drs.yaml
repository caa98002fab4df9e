# python train.py configs/cifar10/hg_drs.yaml
# Cao et al. 2019, Table 2: 72.84% accuracy.
base: [configs/methods/hg_drs.yaml, configs/datasets/cifar10.yaml]
