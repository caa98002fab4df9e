# python train.py configs/cifar10/sigmoid.yaml
# Cui et al. 2019, Table 2: 70.45% accuracy.
base: [configs/methods/sigmoid.yaml, configs/datasets/cifar10.yaml]
