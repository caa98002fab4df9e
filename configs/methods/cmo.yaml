# Balanced softmax with CutMix of rare-class foregrounds: BS + CMO of Park et al. 2022.
base: balanced_softmax.yaml
mix: {name: cmo}
