# python train.py configs/cifar100/bcl.yaml
# Published, according to a secondary source: 51.93% accuracy. The reproduction by Son et al. 2025 reports 50.23%.
base: [configs/methods/bcl.yaml, configs/datasets/cifar100.yaml]
