# The first stage of MiSLAS (Zhong et al. 2021): mixup, with the learning rate multiplied by 0.1 at each milestone.
base: mixup.yaml
optim: {decay: 0.1}
