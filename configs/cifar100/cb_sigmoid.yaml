# python train.py configs/cifar100/cb_sigmoid.yaml
# Cui et al. 2019, appendix: 38.70% accuracy, the best of four values of β.
base: [configs/methods/cb_sigmoid.yaml, configs/datasets/cifar100.yaml]
class_weights: {beta: 0.9}
