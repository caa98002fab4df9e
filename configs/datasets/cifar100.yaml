# Long-tailed CIFAR-100. Use it as a `base`, together with a file from configs/methods.
data: {name: cifar100}  # CIFAR defaults to imbalance: exp and factor: 100
