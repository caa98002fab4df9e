# python train.py configs/holdout/best.yaml
# Searches for a better recipe than ../methods/best.yaml for a standard ResNet-32, by validation accuracy with one seed.
# Each row adds one change to the previous row. The wide network is only a teacher, not a candidate.
# Replace ../methods/best.yaml only with a candidate that also outperforms it in a full run, with data.holdout=0.
x-notes:
  Wide teacher: Four times as wide as a ResNet-32. It is here to show how much the student can learn from it.

x-recipes:
  - &sam_cmo
    base: configs/methods/best.yaml
    optim: {sam: 0.2, weight_decay: 2e-4}
    mix: {name: cmo}
    loss: {tau: 0.8}  # CMO already rebalances the labels, so a weaker prior adjustment is needed.
  - &wide {<<: *sam_cmo, model.width: 4}

grid:
  rows:
    Best: {base: ../methods/best.yaml}
    SAM: {base: ../methods/best.yaml, optim.weight_decay: 2e-4, grid: {optim.sam: [0.1, 0.2]}}
    SAM + CMO: {<<: *sam_cmo, grid: {loss.tau: [0.8, 1]}}
    Wide teacher: *wide
    Student: {<<: *sam_cmo, method: {name: distill, teacher: *wide}, grid: {method.temperature: [2, 4]}}
  columns:
    cifar10-exp100: {data: {name: cifar10, holdout: 200}}
    cifar100-exp100: {data: {name: cifar100, holdout: 20}}
