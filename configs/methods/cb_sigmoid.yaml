# Class-balanced sigmoid loss, with Cui's recipe.
base: [erm.yaml, ../recipes/cui.yaml]
loss: {name: cb, form: sigmoid}
class_weights: {beta: 0.9999}
