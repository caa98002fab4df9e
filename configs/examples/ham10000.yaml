# python train.py configs/examples/ham10000.yaml data.root=ham10000/HAM10000_metadata.csv
# Fine-tunes an ImageNet ResNet-18 on the skin lesions of HAM10000 (Tschandl et al. 2018). Requires timm.
# NOT RUN on the real images with this code. The table and the images are at https://doi.org/10.7910/DVN/DBW86T.
# Save the table as CSV, and extract both image archives below its directory, or set data.images=DIRECTORY.
# The test split has 20% of each class. All images of a lesion are in the same split.
data:
  name: list
  root: ham10000/HAM10000_metadata.csv
  path_column: image_id
  label_column: dx
  group_column: lesion_id
model: {name: resnet18.a1_in1k, pretrained: true}
loss: {name: balanced_softmax}
optim: {epochs: 20, batch_size: 64, warmup: 1, curve: cosine}
