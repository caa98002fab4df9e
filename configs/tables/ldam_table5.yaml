# scripts/ldam_table5.sh
# Cross-entropy with the default recipe, that of Cao et al. 2019. The three rows share their first 160 epochs.
x-title: Cao et al. 2019, Table 5
x-notes:
  ERM: For the same run on cifar100-step100 the paper prints 61.05 here and 61.45 in its Table 2.
  DRW, DRS: Assumes β = 0.9999.

grid:
  rows:
    ERM: {schedule.name: erm}
    DRW: {schedule.name: drw}
    DRS: {schedule.name: drs}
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
