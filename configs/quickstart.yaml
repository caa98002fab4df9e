# python train.py configs/quickstart.yaml
# LDAM-DRW on a long-tailed subset of scikit-learn's digits, from 120 zeros to 2 nines. It needs no download or GPU.
data: {name: digits, factor: 50}
model: {name: resnet20}
loss: {name: ldam}
schedule: {name: drw}
optim: {epochs: 30, batch_size: 32, lr: 0.02}  # With data.holdout=20, ERM scored higher at lr 0.02 than at 0.1.
