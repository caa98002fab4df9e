# python train.py configs/cifar10/ce_drw.yaml
# Cao et al. 2019, Table 5: 74.86% accuracy.
base: [configs/methods/ce_drw.yaml, configs/datasets/cifar10.yaml]
