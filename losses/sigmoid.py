"""Sigmoid cross-entropy, with one binary classifier per class (Cui et al., 2019, section 4.2)."""

import math

import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from .base import Loss, Normalize, Weights


class SigmoidLoss(Loss):
    """−Σ_j log p_j, with p_j = σ(z_j) for the true class and σ(−z_j) for the others.

    The head's bias is initialized so that each class has probability 1 / C, and is excluded from weight decay. With a
    zero bias, the C − 1 negative terms would dominate the first steps.
    """

    decay_bias = False

    def __init__(self, class_counts: ArrayLike, weights: Weights = None, normalize: Normalize = "auto") -> None:
        super().__init__(class_counts, weights, normalize)
        self.initial_bias = -math.log(self.num_classes - 1)

    def per_image(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.compute_binary_cross_entropies(outputs, labels).sum(1)

    def compute_binary_cross_entropies(self, outputs: Tensor, labels: Tensor) -> Tensor:
        signs = 1 - 2 * self.one_hot(labels)
        return F.softplus(signs * outputs)

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Return an independent probability per class. A row does not necessarily sum to 1."""
        return self.logits(outputs).sigmoid()
