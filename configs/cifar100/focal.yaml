# python train.py configs/cifar100/focal.yaml
# Cao et al. 2019, Table 2: 38.41% accuracy.
# That value appears to be quoted from Cui et al., whose experiment is sigmoid_focal.yaml.
base: [configs/methods/focal.yaml, configs/datasets/cifar100.yaml]
