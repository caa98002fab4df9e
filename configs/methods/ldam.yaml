# LDAM (Cao et al. 2019) without re-balancing.
base: erm.yaml
loss: {name: ldam, max_margin: 0.5, scale: 30}
