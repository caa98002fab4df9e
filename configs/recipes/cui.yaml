# The settings in which the recipe of Cui et al. 2019 differs from the default recipe, that of Cao et al. 2019.
# Use it as a `base`. On balanced data they also set optim.decay: 0.1.
data:  # x / 128 − 1 for x in 0 to 255; mean and std are given on the scale 0 to 1
  mean: [0.5019607843137255, 0.5019607843137255, 0.5019607843137255]
  std: [0.5019607843137255, 0.5019607843137255, 0.5019607843137255]
model: {shortcut: average, init: glorot}
class_weights: {normalize: batch_size}
optim: {warmup_by: step, scale_lr_from: 128}
