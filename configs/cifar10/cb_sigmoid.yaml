# python train.py configs/cifar10/cb_sigmoid.yaml
# Cui et al. 2019, appendix: 72.81% accuracy, the best of four values of β.
base: [configs/methods/cb_sigmoid.yaml, configs/datasets/cifar10.yaml]
