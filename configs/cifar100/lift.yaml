# python train.py configs/cifar100/lift.yaml
# LIFT (Shi et al. 2024): adapters and a cosine head on a frozen ViT-B/16 from ImageNet-21k. Requires timm and a GPU.
# Published: 89.1% accuracy. NOT RUN with this code. LIFT evaluates on a central crop, and this on the full image.
data: {name: cifar100, size: 224, augment: resized_crop_flip}
model: {name: vit_base_patch16_224.augreg2_in21k_ft_in1k, tune: adapters, cosine_scale: 25}
loss: {name: balanced_softmax}
optim: {epochs: 10, batch_size: 128, lr: 0.01, weight_decay: 5.0e-4, warmup: 0, curve: cosine}
