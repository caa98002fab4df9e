# python train.py configs/cifar100/ce_drw.yaml
# Cao et al. 2019, Table 5: 40.66% accuracy.
base: [configs/methods/ce_drw.yaml, configs/datasets/cifar100.yaml]
