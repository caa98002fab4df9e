# python train.py configs/cifar10/autoaugment.yaml
# Son et al. 2025, Table 2: 78.48% accuracy, but with optim.batch_size=64 optim.curve=cosine.
base: [configs/methods/autoaugment.yaml, configs/datasets/cifar10.yaml]
