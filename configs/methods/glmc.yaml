# Global and local mixture consistency (Du et al. 2023). The paper calls its network ResNet-32, but the authors' code
# makes it four times as wide, with 7.4 million parameters.
base: erm.yaml
model: {width: 4}
method: {name: glmc}
optim: {batch_size: 64, lr: 0.01, weight_decay: 5e-3, warmup: 0, curve: cosine}
