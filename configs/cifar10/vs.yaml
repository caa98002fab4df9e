# python train.py configs/cifar10/vs.yaml
base: [configs/methods/vs.yaml, configs/datasets/cifar10.yaml]
