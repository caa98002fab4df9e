# python train.py configs/cifar100/softmax.yaml
# Cui et al. 2019, Table 2: 38.32% accuracy.
base: [configs/methods/softmax.yaml, configs/datasets/cifar100.yaml]
