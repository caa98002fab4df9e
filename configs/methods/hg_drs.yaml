# Hinge loss with a uniform margin for all classes, and deferred re-sampling.
base: erm.yaml
loss: {name: hinge, exponent: 0, max_margin: 0.1, scale: 10}  # both unpublished; see ../holdout/margins.yaml
schedule: {name: drs}
