# python train.py configs/cifar10/ldam_drw_sam.yaml
# The README of val-iisc/Saddle-LongTail: 81.9% accuracy.
base: [configs/methods/ldam_drw_sam.yaml, configs/datasets/cifar10.yaml]
