# python train.py configs/cifar10/m_drw.yaml
# Cao et al. 2019, Table 2: 75.06% accuracy.
base: [configs/methods/m_drw.yaml, configs/datasets/cifar10.yaml]
