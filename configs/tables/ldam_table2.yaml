# scripts/ldam_table2.sh
# Keys that a cell does not set keep their defaults, which are the recipe of Cao et al. 2019.
x-title: Cao et al. 2019, Table 2
x-notes:
  Focal, CB RW, CB Focal: >-
    The exp cells equal figures of Cui et al. and appear to be quoted, so they are run with Cui's recipe.
    The step cells assume Cao's recipe, with β = 0.9999 and γ = 1.
  CB RS: Assumes Cao's recipe, with β = 0.9999.
  HG-DRS, LDAM-HG-DRS, M-DRW: >-
    The paper gives neither the margin of M and HG nor the scale of the hinge: ours were chosen on a holdout.
    β = 0.9999 is an assumption.

x-cells:
  - &cui_focal {base: ../recipes/cui.yaml, loss: {name: sigmoid_focal, gamma: 1}}
  - &cui_cb {base: ../recipes/cui.yaml, loss: {name: cb, form: softmax}, schedule.name: erm}
  - &cui_cb_focal {base: ../recipes/cui.yaml, loss: {name: cb, form: focal, gamma: 1}, schedule.name: erm}
  - &cifar10_only {cifar100-exp100: null, cifar100-exp10: null, cifar100-step100: null, cifar100-step10: null}

grid:
  rows:
    ERM: {loss.name: ce}
    Focal:
      loss: {name: focal, gamma: 1}
      columns:
        cifar10-exp100: *cui_focal
        cifar10-exp10: *cui_focal
        cifar100-exp100: *cui_focal
        cifar100-exp10: *cui_focal
    LDAM: {loss.name: ldam}
    CB RS: {loss.name: ce, schedule.name: resample}
    CB RW:
      loss.name: ce
      schedule.name: reweight
      columns:
        cifar10-exp100: *cui_cb
        cifar10-exp10: *cui_cb
        cifar100-exp100: *cui_cb
        cifar100-exp10: *cui_cb
    CB Focal:
      loss: {name: focal, gamma: 1}
      schedule.name: reweight
      columns:
        cifar10-exp100: {<<: *cui_cb_focal, class_weights.beta: 0.9999}
        cifar10-exp10: {<<: *cui_cb_focal, class_weights.beta: 0.999}
        cifar100-exp100: {<<: *cui_cb_focal, class_weights.beta: 0.999}
        cifar100-exp10: {<<: *cui_cb_focal, class_weights.beta: 0.999, loss: {name: cb, form: focal, gamma: 0.5}}
    HG-DRS: {base: ../cifar10/hg_drs.yaml, columns: *cifar10_only}
    LDAM-HG-DRS: {base: ../cifar10/ldam_hg_drs.yaml, columns: *cifar10_only}
    M-DRW: {base: ../cifar10/m_drw.yaml}
    LDAM-DRW: {loss.name: ldam, schedule.name: drw}
  columns:
    cifar10-exp100: {data: {name: cifar10, imbalance: exp, factor: 100}}
    cifar10-exp10: {data: {name: cifar10, imbalance: exp, factor: 10}}
    cifar10-step100: {data: {name: cifar10, imbalance: step, factor: 100}}
    cifar10-step10: {data: {name: cifar10, imbalance: step, factor: 10}}
    cifar100-exp100: {data: {name: cifar100, imbalance: exp, factor: 100}}
    cifar100-exp10: {data: {name: cifar100, imbalance: exp, factor: 10}}
    cifar100-step100: {data: {name: cifar100, imbalance: step, factor: 100}}
    cifar100-step10: {data: {name: cifar100, imbalance: step, factor: 10}}
  seed: [0, 1, 2]
