# python train.py configs/cifar10/cb_focal.yaml
# Cui et al. 2019, Table 2: 74.57% accuracy, the best of 20 settings.
base: [configs/methods/cb_focal.yaml, configs/datasets/cifar10.yaml]
