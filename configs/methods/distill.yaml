# Distillation as in DiVE (He et al. 2021), with Cao's recipe. Teacher and student are both ResNet-32s with balanced
# softmax. The teacher is trained automatically, unless a finished run exists.
base: balanced_softmax.yaml
method: {name: distill, teacher: balanced_softmax.yaml}
