# python train.py configs/holdout/margins.yaml
# Selects the margins and scales that Cao et al. omit for M, HG and LDAM-HG, by validation accuracy after 50 epochs.
data: {name: cifar10, holdout: 200}
optim: {epochs: 50}
grid:
  rows:
    M 0.1: {loss: {name: ldam, exponent: 0, max_margin: 0.1}, schedule: drw}
    M 0.3: {loss: {name: ldam, exponent: 0, max_margin: 0.3}, schedule: drw}
    M 0.5: {loss: {name: ldam, exponent: 0, max_margin: 0.5}, schedule: drw}
    HG 0.1 scale 10: {loss: {name: hinge, exponent: 0, max_margin: 0.1, scale: 10}, schedule: drs}
    HG 0.5 scale 1: {loss: {name: hinge, exponent: 0, max_margin: 0.5, scale: 1}, schedule: drs}
    HG 0.5 scale 10: {loss: {name: hinge, exponent: 0, max_margin: 0.5, scale: 10}, schedule: drs}
    HG 0.5 scale 30: {loss: {name: hinge, exponent: 0, max_margin: 0.5, scale: 30}, schedule: drs}
    LDAM-HG scale 1: {loss: {name: hinge, scale: 1}, schedule: drs}
    LDAM-HG scale 10: {loss: {name: hinge, scale: 10}, schedule: drs}
    LDAM-HG scale 30: {loss: {name: hinge, scale: 30}, schedule: drs}
