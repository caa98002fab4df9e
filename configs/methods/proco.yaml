# Probabilistic contrastive learning (Du et al. 2024). Each step uses three views of each image.
# For 400 epochs, the authors set optim.warmup=10 and optim.milestones=[360,380].
data: {augment: autoaugment}
method: {name: proco}
loss: {name: balanced_softmax}
optim: {batch_size: 256, lr: 0.3, weight_decay: 2e-4, decay: 0.1}
