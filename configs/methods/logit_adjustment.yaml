# The logit-adjusted loss of Menon et al. 2021, with Cao's recipe. At τ = 1 it is identical to balanced_softmax.yaml.
# To adjust a finished run instead: python train.py refit RUN logit_adjustment tau=1
base: erm.yaml
loss: {name: logit_adjustment, tau: 1}
