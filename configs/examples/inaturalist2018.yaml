# torchrun --nproc-per-node 4 train.py configs/examples/inaturalist2018.yaml data.root=inaturalist2018
# LDAM-DRW on iNaturalist 2018. Cao et al. 2019: 32.00% error, and 42.86% for ERM (loss=ce schedule=erm).
# NOT RUN with this code. data.root contains iNaturalist18_train.txt and iNaturalist18_val.txt, which are in
# data/iNaturalist18 of https://github.com/facebookresearch/classifier-balancing. It also contains the image
# directory train_val2018/. If that is elsewhere, set data.images to its parent directory.
# `duplicates: keep` preserves the published splits, so that results are comparable with the papers.
# The batch size, the decay, the augmentation and the keys that keep their CIFAR defaults are assumptions.
data: {name: list, root: inaturalist2018, size: 224, augment: resized_crop_flip, duplicates: keep}
model: {name: torchvision/resnet50, pretrained: false}
loss: {name: ldam, max_margin: 0.3}
schedule: {name: drw, start: 60}
optim: {epochs: 90, batch_size: 256, lr: 0.1, milestones: [30, 60], decay: 0.1}
