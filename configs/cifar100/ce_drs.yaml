# python train.py configs/cifar100/ce_drs.yaml
# Cao et al. 2019, Table 5: 40.33% accuracy.
base: [configs/methods/ce_drs.yaml, configs/datasets/cifar100.yaml]
