# python train.py configs/examples/folder.yaml data.root=photos
# Trains a new head on a frozen DINOv2, with the head, loss and schedule of LIFT (Shi et al. 2024). Requires timm.
# A dataset without a test split is cross-validated. On a CPU, data.size=112 is about four times faster.
data: {name: folder, root: photos, size: 224, fit: pad, folds: 5}
model: {name: vit_small_patch14_dinov2.lvd142m, tune: head, cosine_scale: 25}
loss: {name: balanced_softmax}
optim: {epochs: 10, batch_size: 128, lr: 0.01, weight_decay: 5.0e-4, warmup: 0, curve: cosine}
