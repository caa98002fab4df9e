# python train.py configs/cifar100/best.yaml
base: [configs/methods/best.yaml, configs/datasets/cifar100.yaml]
