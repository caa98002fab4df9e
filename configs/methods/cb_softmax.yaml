# Class-balanced softmax loss, with Cui's recipe.
base: [erm.yaml, ../recipes/cui.yaml]
loss: {name: cb, form: softmax}
class_weights: {beta: 0.9999}
