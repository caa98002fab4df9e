# python train.py configs/cifar10/logit_adjustment.yaml
base: [configs/methods/logit_adjustment.yaml, configs/datasets/cifar10.yaml]
