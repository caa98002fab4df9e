# Sigmoid focal loss, with Cui's recipe.
base: [erm.yaml, ../recipes/cui.yaml]
loss: {name: sigmoid_focal, gamma: 1}
