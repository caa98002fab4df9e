# python train.py configs/cifar10/sigmoid_focal.yaml
# Cui et al. 2019, Table 2: 70.38% accuracy.
base: [configs/methods/sigmoid_focal.yaml, configs/datasets/cifar10.yaml]
