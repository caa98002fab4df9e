# python train.py configs/cifar100/cb_focal.yaml
# Cui et al. 2019, Table 2: 39.60% accuracy, the best of 20 settings.
base: [configs/methods/cb_focal.yaml, configs/datasets/cifar100.yaml]
class_weights: {beta: 0.9}
