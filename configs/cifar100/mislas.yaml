# python train.py configs/cifar100/mislas.yaml
# The README of dvlab-research/MiSLAS: 47.0% accuracy.
base: [configs/methods/mislas.yaml, configs/datasets/cifar100.yaml]
method: {head_smoothing: 0.4, tail_smoothing: 0.1, classifier_lr_factor: 0.2, update_batch_norm: true}
