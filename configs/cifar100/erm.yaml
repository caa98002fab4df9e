# python train.py configs/cifar100/erm.yaml
# Cao et al. 2019, Table 2: 38.32% accuracy.
base: [configs/methods/erm.yaml, configs/datasets/cifar100.yaml]
