# A uniform margin for all classes, with deferred re-weighting.
base: erm.yaml
loss: {name: ldam, exponent: 0, max_margin: 0.1}  # max_margin is unpublished; see ../holdout/margins.yaml
schedule: {name: drw}
