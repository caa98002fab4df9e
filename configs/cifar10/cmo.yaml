# python train.py configs/cifar10/cmo.yaml
base: [configs/methods/cmo.yaml, configs/datasets/cifar10.yaml]
