# python train.py configs/cifar10/ride.yaml
base: [configs/methods/ride.yaml, configs/datasets/cifar10.yaml]
