# python train.py configs/cifar100/ride.yaml
# The model zoo of frank-xwang/RIDE-LongTailRecognition: 48.6% accuracy, with the router.
base: [configs/methods/ride.yaml, configs/datasets/cifar100.yaml]
