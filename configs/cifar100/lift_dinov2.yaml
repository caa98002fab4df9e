# python train.py configs/cifar100/lift_dinov2.yaml
# LIFT's recipe scaled down for a CPU: DINOv2-S at 112 pixels, for two epochs. Requires timm.
base: lift.yaml
data: {size: 112, augment: flip}
model: {name: vit_small_patch14_dinov2.lvd142m}
optim: {epochs: 2}
runtime: {test_every: 10}
