# python train.py configs/cifar100/lift_frozen.yaml
# LIFT's head and loss without its adapters, on the cached features of a frozen DINOv2-S at 112 pixels. Requires timm.
base: lift.yaml
data: {size: 112, augment: none}
model: {name: vit_small_patch14_dinov2.lvd142m, tune: head}
