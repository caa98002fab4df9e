# python train.py configs/cifar100/cb_rs.yaml
# Cao et al. 2019, Table 2: 33.44% accuracy.
base: [configs/methods/cb_rs.yaml, configs/datasets/cifar100.yaml]
