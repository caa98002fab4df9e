# python train.py configs/examples/places_lt.yaml data.root=Places_LT data.images=places365_standard
# Fine-tunes an ImageNet ResNet-152 on Places-LT (Liu et al. 2019). NOT RUN on the real images with this code.
# data.root contains Places_LT_train.txt, Places_LT_val.txt and Places_LT_test.txt, which are in data/Places_LT of
# https://github.com/facebookresearch/classifier-balancing. data.images is the Places365 directory with
# train/<scene>/ and val/<scene>/. The optimizer settings are assumptions, and do not come from a paper.
# `duplicates: keep` preserves the published splits, so that results are comparable with the papers.
data: {name: list, root: Places_LT, size: 224, augment: resized_crop_flip, duplicates: keep}
model: {name: torchvision/resnet152, pretrained: true}
optim: {epochs: 30, batch_size: 128, weight_decay: 0.0005, warmup: 0, curve: cosine}
