# python train.py configs/cifar10/cb_softmax.yaml
# Cui et al. 2019, appendix: 72.37% accuracy, the best of four values of β.
base: [configs/methods/cb_softmax.yaml, configs/datasets/cifar10.yaml]
