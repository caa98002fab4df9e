# scripts/modern_table.sh
# Each row uses its authors' recipe, including their hyperparameters for each column.
x-title: Later methods (most published figures are the best test epoch)
x-cost: true
x-notes:
  ERM: The published figures at exp 50 are those of Cui et al., whose recipe differs a little.
  Balanced softmax, Distillation: >-
    The published figures are those of BagofTricks-LT, whose rate falls after epochs 120 and 160.
  Logit adjustment: At τ = 1 this loss is balanced softmax, so the two rows show the same runs.
  LDAM-DRW + SAM: The radius of 0.8 is the authors' for exp 100.
  BCL: The published figures are second hand, and the authors' code has no recipe for CIFAR.
  RIDE: >-
    It has three experts. The published figure is with the router that skips experts, and ours is without.
    The authors' code has a recipe only for CIFAR-100 at exp 100, which all columns use.
  GLMC: Its network is four times as wide as a ResNet-32. The authors draw their subset with another seed.

grid:
  rows:
    ERM: {base: ../methods/erm.yaml}
    LDAM-DRW: {base: ../methods/ldam_drw.yaml}
    Balanced softmax: {base: ../methods/balanced_softmax.yaml}
    Logit adjustment: {base: ../methods/logit_adjustment.yaml}
    LDAM-DRW + SAM: {base: ../methods/ldam_drw_sam.yaml}
    MiSLAS:
      base: ../methods/mislas.yaml
      columns:
        cifar10-exp50: {method: {head_smoothing: 0.2, classifier_lr_factor: 0.2}}
        cifar10-exp10: {method: {head_smoothing: 0.1, classifier_lr_factor: 0.2}}
        cifar100-exp100: {base: ../cifar100/mislas.yaml}
        cifar100-exp50: {method: {head_smoothing: 0.3, classifier_lr_factor: 0.1, update_batch_norm: true}}
        cifar100-exp10: {method: {head_smoothing: 0.2, classifier_lr_factor: 0.1, update_batch_norm: true}}
    Distillation: {base: ../methods/distill.yaml}
    BCL: {base: ../methods/bcl.yaml}
    ProCo: {base: ../methods/proco.yaml}
    RIDE: {base: ../methods/ride.yaml}
    GLMC:
      base: ../methods/glmc.yaml
      columns:
        cifar10-exp10: {method: {sampling_exponent: 0.2, weight_exponent: 1, consistency_weight: 2}}
        cifar100-exp100: {base: ../cifar100/glmc.yaml}
        cifar100-exp50: {method: {sampling_exponent: 0.2, consistency_weight: 6}}
        cifar100-exp10: {method: {sampling_exponent: 0.2, consistency_weight: 4}}
  columns:
    cifar10-exp100: {data: {name: cifar10, imbalance: exp, factor: 100}}
    cifar10-exp50: {data: {name: cifar10, imbalance: exp, factor: 50}}
    cifar10-exp10: {data: {name: cifar10, imbalance: exp, factor: 10}}
    cifar100-exp100: {data: {name: cifar100, imbalance: exp, factor: 100}}
    cifar100-exp50: {data: {name: cifar100, imbalance: exp, factor: 50}}
    cifar100-exp10: {data: {name: cifar100, imbalance: exp, factor: 10}}
  seed: [0, 1, 2]
