# LDAM-DRW with sharpness-aware minimization (Rangwani et al. 2022). Each step has two backward passes.
base: ldam_drw.yaml
optim: {sam: 0.8}
