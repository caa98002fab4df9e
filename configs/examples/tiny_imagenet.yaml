# python train.py configs/examples/tiny_imagenet.yaml data.root=tiny-imagenet-200
# LDAM-DRW on Tiny ImageNet at exp 100. Cao et al. 2019: 62.53% error, and 66.19% for ERM (loss=ce schedule=erm).
# NOT RUN on the real images. data.root is the extracted http://cs231n.stanford.edu/tiny-imagenet-200.zip.
# Its val/ is the test split, with the labels of val/val_annotations.txt. Its test/ has no labels and is not used.
# The start epoch of re-weighting, torchvision's stem and the keys that keep their CIFAR defaults are assumptions.
# `duplicates: keep` preserves the published splits, so that results are comparable with the papers.
data: {name: folder, root: tiny-imagenet-200, imbalance: exp, factor: 100, size: 64, augment: crop_flip, duplicates: keep}
model: {name: torchvision/resnet18, pretrained: false}
loss: {name: ldam, max_margin: 0.5}
schedule: {name: drw, start: 90}
optim: {epochs: 120, batch_size: 128, lr: 0.1, milestones: [90], decay: 0.1}
