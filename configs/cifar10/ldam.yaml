# python train.py configs/cifar10/ldam.yaml
# Cao et al. 2019, Table 2: 73.35% accuracy.
base: [configs/methods/ldam.yaml, configs/datasets/cifar10.yaml]
