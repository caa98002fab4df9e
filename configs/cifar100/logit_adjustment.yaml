# python train.py configs/cifar100/logit_adjustment.yaml
base: [configs/methods/logit_adjustment.yaml, configs/datasets/cifar100.yaml]
