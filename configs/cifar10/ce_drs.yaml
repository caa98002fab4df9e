# python train.py configs/cifar10/ce_drs.yaml
# Cao et al. 2019, Table 5: 74.50% accuracy.
base: [configs/methods/ce_drs.yaml, configs/datasets/cifar10.yaml]
