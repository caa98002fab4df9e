# python train.py configs/cifar100/distill.yaml
# DiVE in zhangyongshun/BagofTricks-LT: 45.52% accuracy, but with optim.milestones=[120,160].
base: [configs/methods/distill.yaml, configs/datasets/cifar100.yaml]
