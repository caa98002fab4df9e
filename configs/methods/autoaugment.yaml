# AutoAugment's CIFAR policy and Cutout, with Cao's recipe.
base: erm.yaml
data: {augment: autoaugment}
