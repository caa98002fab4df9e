# Long-tailed CIFAR-10. Use it as a `base`, together with a file from configs/methods.
data: {name: cifar10}  # CIFAR defaults to imbalance: exp and factor: 100
