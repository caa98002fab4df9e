# scripts/cb_beta_grid.sh
# β = 0 disables the class weights. Those rows are the unweighted losses of cb_table2.yaml, and share its runs.
base: ../recipes/cui.yaml
x-title: Cui et al. 2019, appendix

grid:
  rows:
    Softmax (β = 0): {loss: {name: ce}}
    Softmax (β = 0.9): {loss: {name: cb, form: softmax}, class_weights.beta: 0.9}
    Softmax (β = 0.99): {loss: {name: cb, form: softmax}, class_weights.beta: 0.99}
    Softmax (β = 0.999): {loss: {name: cb, form: softmax}, class_weights.beta: 0.999}
    Softmax (β = 0.9999): {loss: {name: cb, form: softmax}, class_weights.beta: 0.9999}
    Sigmoid (β = 0): {loss: {name: sigmoid}}
    Sigmoid (β = 0.9): {loss: {name: cb, form: sigmoid}, class_weights.beta: 0.9}
    Sigmoid (β = 0.99): {loss: {name: cb, form: sigmoid}, class_weights.beta: 0.99}
    Sigmoid (β = 0.999): {loss: {name: cb, form: sigmoid}, class_weights.beta: 0.999}
    Sigmoid (β = 0.9999): {loss: {name: cb, form: sigmoid}, class_weights.beta: 0.9999}
    Focal (γ = 0.5; β = 0): {loss: {name: sigmoid_focal, gamma: 0.5}}
    Focal (γ = 0.5; β = 0.9): {loss: {name: cb, form: focal, gamma: 0.5}, class_weights.beta: 0.9}
    Focal (γ = 0.5; β = 0.99): {loss: {name: cb, form: focal, gamma: 0.5}, class_weights.beta: 0.99}
    Focal (γ = 0.5; β = 0.999): {loss: {name: cb, form: focal, gamma: 0.5}, class_weights.beta: 0.999}
    Focal (γ = 0.5; β = 0.9999): {loss: {name: cb, form: focal, gamma: 0.5}, class_weights.beta: 0.9999}
    Focal (γ = 1.0; β = 0): {loss: {name: sigmoid_focal, gamma: 1}}
    Focal (γ = 1.0; β = 0.9): {loss: {name: cb, form: focal, gamma: 1}, class_weights.beta: 0.9}
    Focal (γ = 1.0; β = 0.99): {loss: {name: cb, form: focal, gamma: 1}, class_weights.beta: 0.99}
    Focal (γ = 1.0; β = 0.999): {loss: {name: cb, form: focal, gamma: 1}, class_weights.beta: 0.999}
    Focal (γ = 1.0; β = 0.9999): {loss: {name: cb, form: focal, gamma: 1}, class_weights.beta: 0.9999}
    Focal (γ = 2.0; β = 0): {loss: {name: sigmoid_focal, gamma: 2}}
    Focal (γ = 2.0; β = 0.9): {loss: {name: cb, form: focal, gamma: 2}, class_weights.beta: 0.9}
    Focal (γ = 2.0; β = 0.99): {loss: {name: cb, form: focal, gamma: 2}, class_weights.beta: 0.99}
    Focal (γ = 2.0; β = 0.999): {loss: {name: cb, form: focal, gamma: 2}, class_weights.beta: 0.999}
    Focal (γ = 2.0; β = 0.9999): {loss: {name: cb, form: focal, gamma: 2}, class_weights.beta: 0.9999}
  columns:
    cifar10-exp200: {data: {name: cifar10, imbalance: exp, factor: 200}}
    cifar10-exp100: {data: {name: cifar10, imbalance: exp, factor: 100}}
    cifar10-exp50: {data: {name: cifar10, imbalance: exp, factor: 50}}
    cifar10-exp20: {data: {name: cifar10, imbalance: exp, factor: 20}}
    cifar10-exp10: {data: {name: cifar10, imbalance: exp, factor: 10}}
    cifar100-exp200: {data: {name: cifar100, imbalance: exp, factor: 200}}
    cifar100-exp100: {data: {name: cifar100, imbalance: exp, factor: 100}}
    cifar100-exp50: {data: {name: cifar100, imbalance: exp, factor: 50}}
    cifar100-exp20: {data: {name: cifar100, imbalance: exp, factor: 20}}
    cifar100-exp10: {data: {name: cifar100, imbalance: exp, factor: 10}}
  seed: [0, 1, 2]
