# Vector scaling (Kini et al. 2021) with Cao's recipe. γ and τ are those of the authors' example for CIFAR-10.
base: erm.yaml
loss: {name: vs, gamma: 0.2, tau: 1.2}
