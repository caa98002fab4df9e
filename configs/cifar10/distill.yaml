# python train.py configs/cifar10/distill.yaml
# DiVE in zhangyongshun/BagofTricks-LT: 78.88% accuracy, but with optim.milestones=[120,160].
base: [configs/methods/distill.yaml, configs/datasets/cifar10.yaml]
