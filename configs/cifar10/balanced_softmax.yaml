# python train.py configs/cifar10/balanced_softmax.yaml
# Son et al. 2025, Table 2: 83.57% accuracy, but with data.augment=autoaugment optim.batch_size=64 optim.curve=cosine.
base: [configs/methods/balanced_softmax.yaml, configs/datasets/cifar10.yaml]
