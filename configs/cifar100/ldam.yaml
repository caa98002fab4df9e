# python train.py configs/cifar100/ldam.yaml
# Cao et al. 2019, Table 2: 39.60% accuracy.
base: [configs/methods/ldam.yaml, configs/datasets/cifar100.yaml]
