# python train.py configs/cifar100/cb_rw.yaml
# Cao et al. 2019, Table 2: 33.99% accuracy.
base: [configs/methods/cb_rw.yaml, configs/datasets/cifar100.yaml]
