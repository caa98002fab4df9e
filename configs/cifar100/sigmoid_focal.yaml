# python train.py configs/cifar100/sigmoid_focal.yaml
# Cui et al. 2019, Table 2: 38.41% accuracy.
base: [configs/methods/sigmoid_focal.yaml, configs/datasets/cifar100.yaml]
