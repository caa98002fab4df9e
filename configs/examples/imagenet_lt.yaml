# torchrun --nproc-per-node 4 train.py configs/examples/imagenet_lt.yaml data.root=ImageNet_LT data.images=imagenet
# ERM with a ResNeXt-50 on ImageNet-LT (Liu et al. 2019), with the optimizer of Kang et al. 2020, who report
# 44.4% accuracy. NOT RUN on the real images with this code, which omits their color jitter.
# data.root contains ImageNet_LT_train.txt, ImageNet_LT_val.txt and ImageNet_LT_test.txt, from data/ImageNet_LT of
# https://github.com/facebookresearch/classifier-balancing. data.images contains train/<synset>/ and val/<synset>/.
# `duplicates: keep` preserves the published splits, so that results are comparable with the papers.
data: {name: list, root: ImageNet_LT, size: 224, augment: resized_crop_flip, duplicates: keep}
model: {name: torchvision/resnext50_32x4d, pretrained: false}
optim: {epochs: 90, batch_size: 512, lr: 0.2, weight_decay: 0.0005, warmup: 0, curve: cosine}
