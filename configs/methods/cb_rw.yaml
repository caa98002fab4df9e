# Class-balanced re-weighting from the first epoch. Cao et al. appear to quote this result from Cui et al., so it
# uses Cui's recipe.
base: [erm.yaml, ../recipes/cui.yaml]
loss: {name: cb, form: softmax}
class_weights: {beta: 0.9999}
