# Class-balanced focal loss, with Cui's recipe.
base: [erm.yaml, ../recipes/cui.yaml]
loss: {name: cb, form: focal, gamma: 1}
class_weights: {beta: 0.9999}
