"""Softmax cross-entropy, the default loss."""

import torch.nn.functional as F
from torch import Tensor

from .base import Loss


class CrossEntropyLoss(Loss):
    """−log p_y, with p = softmax(z)."""

    def per_image(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(outputs, labels, reduction="none")
