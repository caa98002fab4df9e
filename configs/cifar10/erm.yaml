# python train.py configs/cifar10/erm.yaml
# Cao et al. 2019, Table 2: 70.36% accuracy.
base: [configs/methods/erm.yaml, configs/datasets/cifar10.yaml]
