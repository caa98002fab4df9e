# python train.py configs/cifar10/glmc.yaml
# The README of ynu-yangpeng/GLMC: 88.50% accuracy.
base: [configs/methods/glmc.yaml, configs/datasets/cifar10.yaml]
