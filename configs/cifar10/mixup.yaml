# python train.py configs/cifar10/mixup.yaml
# The README of dvlab-research/MiSLAS: 72.8% accuracy, but with optim.decay=0.1.
base: [configs/methods/mixup.yaml, configs/datasets/cifar10.yaml]
