# scripts/cb_table2.sh
base: ../recipes/cui.yaml
x-title: Cui et al. 2019, Table 2
x-notes:
  Class-Balanced: >-
    Each published figure is the lowest test error of 20 settings (on balanced data, of the rows above),
    so expect a rerun of that one setting to be worse.

grid:
  rows:
    Softmax: {loss.name: ce}
    Sigmoid: {loss.name: sigmoid}
    Focal (γ = 0.5): {loss: {name: sigmoid_focal, gamma: 0.5}}
    Focal (γ = 1.0): {loss: {name: sigmoid_focal, gamma: 1}}
    Focal (γ = 2.0): {loss: {name: sigmoid_focal, gamma: 2}}
    Class-Balanced:
      columns:
        cifar10-exp200: {loss: {name: cb, form: softmax}, class_weights.beta: 0.9999}
        cifar10-exp100: {loss: {name: cb, form: focal, gamma: 1}, class_weights.beta: 0.9999}
        cifar10-exp50: {loss: {name: cb, form: focal, gamma: 2}, class_weights.beta: 0.9999}
        cifar10-exp20: {loss: {name: cb, form: softmax}, class_weights.beta: 0.9999}
        cifar10-exp10: {loss: {name: cb, form: sigmoid}, class_weights.beta: 0.9999}
        cifar10-balanced: {loss.name: sigmoid}
        cifar100-exp200: {loss: {name: cb, form: focal, gamma: 1}, class_weights.beta: 0.9}
        cifar100-exp100: {loss: {name: cb, form: focal, gamma: 1}, class_weights.beta: 0.9}
        cifar100-exp50: {loss: {name: cb, form: sigmoid}, class_weights.beta: 0.99}
        cifar100-exp20: {loss: {name: cb, form: focal, gamma: 0.5}, class_weights.beta: 0.99}
        cifar100-exp10: {loss: {name: cb, form: focal, gamma: 0.5}, class_weights.beta: 0.999}
        cifar100-balanced: {loss.name: sigmoid}
  columns:  # On balanced data, optim.decay is 0.1 instead of 0.01.
    cifar10-exp200: {data: {name: cifar10, imbalance: exp, factor: 200}}
    cifar10-exp100: {data: {name: cifar10, imbalance: exp, factor: 100}}
    cifar10-exp50: {data: {name: cifar10, imbalance: exp, factor: 50}}
    cifar10-exp20: {data: {name: cifar10, imbalance: exp, factor: 20}}
    cifar10-exp10: {data: {name: cifar10, imbalance: exp, factor: 10}}
    cifar10-balanced: {data: {name: cifar10, imbalance: none}, optim.decay: 0.1}
    cifar100-exp200: {data: {name: cifar100, imbalance: exp, factor: 200}}
    cifar100-exp100: {data: {name: cifar100, imbalance: exp, factor: 100}}
    cifar100-exp50: {data: {name: cifar100, imbalance: exp, factor: 50}}
    cifar100-exp20: {data: {name: cifar100, imbalance: exp, factor: 20}}
    cifar100-exp10: {data: {name: cifar100, imbalance: exp, factor: 10}}
    cifar100-balanced: {data: {name: cifar100, imbalance: none}, optim.decay: 0.1}
  seed: [0, 1, 2]
