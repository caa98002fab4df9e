# Mixup (Zhang et al. 2018) with Cao's recipe.
base: erm.yaml
mix: {name: mixup, alpha: 1}
