# python train.py configs/cifar10/focal.yaml
# Cao et al. 2019, Table 2: 70.38% accuracy.
# That figure appears to be quoted from Cui et al., whose run is sigmoid_focal.yaml.
base: [configs/methods/focal.yaml, configs/datasets/cifar10.yaml]
