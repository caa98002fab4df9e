# python train.py configs/cifar100/glmc.yaml
# The README of ynu-yangpeng/GLMC: 57.97% accuracy.
base: [configs/methods/glmc.yaml, configs/datasets/cifar100.yaml]
method: {consistency_weight: 4}
