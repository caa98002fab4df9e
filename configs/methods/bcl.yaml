# Balanced contrastive learning (Zhu et al. 2022). Each step uses three views of each image.
# The authors' code has no recipe for CIFAR. docs/methods.md#bcl-and-proco gives the sources of these settings.
data: {augment: autoaugment}
model: {cosine_scale: 30}
method: {name: bcl}
loss: {name: balanced_softmax}
optim: {batch_size: 256, lr: 0.15, weight_decay: 5e-4, decay: 0.1}
