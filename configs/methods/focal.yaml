# Softmax focal loss, as in Cao's code.
base: erm.yaml
loss: {name: focal, gamma: 1}
