# python train.py configs/cifar100/autoaugment.yaml
# Son et al. 2025, Table 2: 44.60% accuracy, but with optim.batch_size=64 optim.curve=cosine.
base: [configs/methods/autoaugment.yaml, configs/datasets/cifar100.yaml]
