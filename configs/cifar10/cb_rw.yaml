# python train.py configs/cifar10/cb_rw.yaml
# Cao et al. 2019, Table 2: 72.37% accuracy.
base: [configs/methods/cb_rw.yaml, configs/datasets/cifar10.yaml]
