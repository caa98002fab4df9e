# scripts/baselines.sh data.name=cifar100 data.factor=50
# Compares the training methods on one dataset, by default CIFAR-10 at exp 100. The script also runs every refit of ERM.
# Each row differs from ERM only in the setting that it is named after. The row Best combines several changes.
grid:
  rows:
    ERM: {base: ../methods/erm.yaml}
    Re-sampling: {base: ../methods/cb_rs.yaml}
    CB softmax: {base: ../methods/erm.yaml, loss: {name: cb, form: softmax}}
    Focal: {base: ../methods/focal.yaml}
    CB focal: {base: ../methods/erm.yaml, loss: {name: cb, form: focal, gamma: 1}}
    CE-DRW: {base: ../methods/ce_drw.yaml}
    CE-DRS: {base: ../methods/ce_drs.yaml}
    LDAM: {base: ../methods/ldam.yaml}
    LDAM-DRW: {base: ../methods/ldam_drw.yaml}
    Balanced softmax: {base: ../methods/balanced_softmax.yaml}
    VS: {base: ../methods/vs.yaml}
    AutoAugment: {base: ../methods/autoaugment.yaml}
    Mixup: {base: ../methods/mixup.yaml}
    CMO: {base: ../methods/cmo.yaml}
    Cosine rate: {base: ../methods/erm.yaml, optim.curve: cosine}
    Weight average: {base: ../methods/erm.yaml, optim.ema: 0.999}
    Best: {base: ../methods/best.yaml}
  seed: [0, 1, 2]
