# MiSLAS (Zhong et al. 2021). Stage 1 is trained automatically, unless a finished run exists.
# Stage 2 trains only the classifier and a scale for each class, with label-aware smoothing.
base: erm.yaml
model: {init_from: mislas_stage1.yaml}
method: {name: mislas}
optim: {epochs: 10, warmup: 0, curve: cosine}
