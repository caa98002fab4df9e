# python train.py configs/cifar100/balanced_softmax.yaml
# Son et al. 2025, Table 2: 49.35% accuracy, but with data.augment=autoaugment optim.batch_size=64 optim.curve=cosine.
base: [configs/methods/balanced_softmax.yaml, configs/datasets/cifar100.yaml]
