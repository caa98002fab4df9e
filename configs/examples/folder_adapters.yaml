# python train.py configs/examples/folder_adapters.yaml data.root=photos
# LIFT (Shi et al. 2024): folder.yaml with trainable adapters in the frozen backbone. Requires timm.
# The backbone runs in every epoch, so this uses a 20% test split. 5-fold cross-validation would cost six times as much.
base: folder.yaml
data: {augment: flip, folds: 0}
model: {tune: adapters}
