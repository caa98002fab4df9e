# python train.py configs/cifar100/m_drw.yaml
# Cao et al. 2019, Table 2: 40.51% accuracy.
base: [configs/methods/m_drw.yaml, configs/datasets/cifar100.yaml]
