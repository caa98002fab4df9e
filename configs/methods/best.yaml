# Balanced softmax with AutoAugment, Cutout and a cosine learning rate, as in Son et al. 2025. The 400 epochs and the
# weight decay are from PaCo's CIFAR-100 script. No hyperparameter was tuned.
base: erm.yaml
data: {augment: autoaugment}
loss: {name: balanced_softmax}
optim: {epochs: 400, curve: cosine, weight_decay: 5e-4}
