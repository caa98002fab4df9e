# python train.py configs/cifar10/softmax.yaml
# Cui et al. 2019, Table 2: 70.36% accuracy.
base: [configs/methods/softmax.yaml, configs/datasets/cifar10.yaml]
