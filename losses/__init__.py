"""The loss registry. Each loss is an `nn.Module` that works in any training loop: `LDAMLoss(class_counts)`."""

from .balanced_softmax import BalancedSoftmaxLoss
from .base import Loss, Normalize, Weights
from .class_balanced import ClassBalancedLoss
from .cross_entropy import CrossEntropyLoss
from .focal import FocalLoss
from .hinge import HingeLoss
from .ldam import LDAMLoss
from .sigmoid import SigmoidLoss
from .sigmoid_focal import SigmoidFocalLoss
from .vector_scaling import VSLoss
from .weights import class_weights

__all__ = [
    "LOSSES",
    "BalancedSoftmaxLoss",
    "ClassBalancedLoss",
    "CrossEntropyLoss",
    "FocalLoss",
    "HingeLoss",
    "LDAMLoss",
    "Loss",
    "Normalize",
    "SigmoidFocalLoss",
    "SigmoidLoss",
    "VSLoss",
    "Weights",
    "class_weights",
]

LOSSES: dict[str, type[Loss]] = {
    "ce": CrossEntropyLoss,
    "focal": FocalLoss,
    "sigmoid": SigmoidLoss,
    "sigmoid_focal": SigmoidFocalLoss,
    "cb": ClassBalancedLoss,
    "ldam": LDAMLoss,
    "hinge": HingeLoss,
    "balanced_softmax": BalancedSoftmaxLoss,
    "vs": VSLoss,
}
