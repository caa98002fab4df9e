# python train.py configs/examples/folder_finetune.yaml data.root=photos
# Fine-tunes an ImageNet ResNet-18 on a directory of images, with deferred re-weighting. Requires timm.
# The image size, the normalization and the learning rate of 0.01 are the defaults for this pretrained model.
data: {name: folder, root: photos, fit: pad}
model: {name: resnet18.a1_in1k, pretrained: true}
schedule: {name: drw}
optim: {epochs: 20, batch_size: 64, warmup: 1, milestones: [0.7], decay: 0.1}
