# python train.py configs/cifar100/hg_drs.yaml
# Cao et al. 2019 report no CIFAR-100 result for this method.
base: [configs/methods/hg_drs.yaml, configs/datasets/cifar100.yaml]
