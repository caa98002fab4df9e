# python train.py configs/cifar10/bcl.yaml
# Published, according to a secondary source: 84.32% accuracy. The reproduction by Son et al. 2025 reports 82.95%.
base: [configs/methods/bcl.yaml, configs/datasets/cifar10.yaml]
