# The runs of scripts/record.sh, in order. Each step is a config, and may have the `overrides`, `rows` and `columns` of
# train.py. `seeds` defaults to [0]. Records go to results/runs, or to the directory that `into` names.
# A step with `winner_on` trains the search's best row, by validation accuracy, on those full data sets.
steps:
  # The CIFAR-10 column of the README.
  - {config: cifar10/balanced_softmax.yaml}
  - {config: cifar10/mislas.yaml}
  - {config: cifar10/distill.yaml}
  - {config: cifar10/ldam_drw_sam.yaml}
  # Cao et al.'s Table 2 for CIFAR-10 exp 100, starting with the hinge losses and DRS.
  - {config: tables/ldam_table2.yaml, rows: [LDAM-HG-DRS, HG-DRS], columns: [cifar10-exp100]}
  - {config: tables/ldam_table2.yaml, columns: [cifar10-exp100]}
  - {config: cifar10/ride.yaml}
  # The other columns of that table.
  - {config: tables/ldam_table2.yaml, columns: [cifar100-exp100]}
  - {config: tables/ldam_table2.yaml, columns: [cifar10-step100]}
  - {config: tables/ldam_table2.yaml, columns: [cifar100-step100]}
  - {config: tables/ldam_table2.yaml, columns: [cifar10-exp10]}
  - {config: tables/ldam_table2.yaml, columns: [cifar100-exp10]}
  - {config: tables/ldam_table2.yaml, columns: [cifar10-step10]}
  - {config: tables/ldam_table2.yaml, columns: [cifar100-step10]}
  - {config: cifar10/glmc.yaml}
  # The search for a better recipe. The wide teacher is not a ResNet-32, so it is excluded from the candidates.
  - {config: holdout/best.yaml, into: holdout}
  - {config: holdout/best.yaml, rows: [Best, SAM, SAM + CMO, Student], winner_on: [cifar100, cifar10]}
  # The precision is not part of an experiment's hash, so the float16 run needs a seed that no other step uses.
  - {config: cifar10/ldam_drw.yaml, overrides: [runtime.precision=float16], seeds: [3]}
  # Seeds 1 and 2 of the README's table, then the remaining tables.
  - {config: tables/modern_table.yaml, columns: ["*-exp100"], seeds: [1, 2]}
  - {config: tables/cb_table2.yaml, rows: [Class-Balanced], columns: ["*-exp100"], seeds: [1, 2]}
  - {config: cifar100/best.yaml, seeds: [1, 2]}
  - {config: cifar10/best.yaml, seeds: [1, 2]}
  - {config: tables/ldam_table5.yaml}
  - {config: tables/cb_table2.yaml}
