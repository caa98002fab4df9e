# python train.py configs/cifar100/cmo.yaml
base: [configs/methods/cmo.yaml, configs/datasets/cifar100.yaml]
