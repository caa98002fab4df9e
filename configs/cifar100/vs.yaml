# python train.py configs/cifar100/vs.yaml
# γ and τ are the values for CIFAR-10, and were not tuned for CIFAR-100.
base: [configs/methods/vs.yaml, configs/datasets/cifar100.yaml]
