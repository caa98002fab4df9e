# Hinge loss with LDAM's margins, and deferred re-sampling.
base: erm.yaml
loss: {name: hinge, max_margin: 0.5, scale: 30}  # scale is unpublished; selected by ../holdout/margins.yaml
schedule: {name: drs}
