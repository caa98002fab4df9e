# python train.py configs/cifar100/ldam_drw_sam.yaml
# The README of val-iisc/Saddle-LongTail: 45.4% accuracy.
base: [configs/methods/ldam_drw_sam.yaml, configs/datasets/cifar100.yaml]
