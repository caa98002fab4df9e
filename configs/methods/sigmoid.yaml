# Sigmoid cross-entropy, with Cui's recipe.
base: [erm.yaml, ../recipes/cui.yaml]
loss: {name: sigmoid}
