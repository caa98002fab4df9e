# python train.py configs/cifar100/cb_softmax.yaml
# Cui et al. 2019, appendix: 38.56% accuracy, the best of four values of β.
base: [configs/methods/cb_softmax.yaml, configs/datasets/cifar100.yaml]
class_weights: {beta: 0.9}
