# Balanced softmax (Ren et al. 2020) with Cao's recipe.
base: erm.yaml
loss: {name: balanced_softmax, tau: 1}
