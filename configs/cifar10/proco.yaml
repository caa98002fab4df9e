# python train.py configs/cifar10/proco.yaml
# The logs of LeapLabTHU/ProCo: 85.93% accuracy at the best epoch, and 85.63% at the last.
base: [configs/methods/proco.yaml, configs/datasets/cifar10.yaml]
