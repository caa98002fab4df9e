# python train.py configs/cifar100/proco.yaml
# The logs of LeapLabTHU/ProCo: 52.84% accuracy at the best epoch, and 52.76% at the last.
base: [configs/methods/proco.yaml, configs/datasets/cifar100.yaml]
