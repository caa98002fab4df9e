# python train.py configs/cifar10/cb_rs.yaml
# Cao et al. 2019, Table 2: 70.55% accuracy.
base: [configs/methods/cb_rs.yaml, configs/datasets/cifar10.yaml]
