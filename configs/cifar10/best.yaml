# python train.py configs/cifar10/best.yaml
base: [configs/methods/best.yaml, configs/datasets/cifar10.yaml]
