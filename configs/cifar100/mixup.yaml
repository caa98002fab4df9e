# python train.py configs/cifar100/mixup.yaml
# The README of dvlab-research/MiSLAS: 39.5% accuracy, but with optim.decay=0.1.
base: [configs/methods/mixup.yaml, configs/datasets/cifar100.yaml]
