# python train.py configs/cifar100/sigmoid.yaml
# Cui et al. 2019, Table 2: 38.78% accuracy.
base: [configs/methods/sigmoid.yaml, configs/datasets/cifar100.yaml]
