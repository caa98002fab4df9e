# python train.py configs/cifar10/mislas.yaml
# The README of dvlab-research/MiSLAS: 82.5% accuracy.
base: [configs/methods/mislas.yaml, configs/datasets/cifar10.yaml]
