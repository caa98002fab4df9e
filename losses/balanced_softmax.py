"""Balanced softmax (Ren et al., 2020), and its generalization with τ, logit adjustment (Menon et al., 2021)."""

from typing import Annotated

import numpy as np
import torch.nn.functional as F
from annotated_types import Ge
from numpy.typing import ArrayLike
from torch import Tensor

from .base import Loss, Normalize, Weights


class BalancedSoftmaxLoss(Loss):
    """Cross-entropy of z_j + τ · log π_j, where π_j is the fraction of training images in class j.

    The log prior is added only in training, so the network does not learn it, and z predicts for a uniform prior.
    """

    def __init__(
        self,
        class_counts: ArrayLike,
        weights: Weights = None,
        normalize: Normalize = "auto",
        *,
        tau: Annotated[float, Ge(0)] = 1.0,
    ) -> None:
        super().__init__(class_counts, weights, normalize)
        self.offsets = self.per_class(tau * np.log(self.class_counts / self.class_counts.sum()))

    def per_image(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(outputs + self.offsets, labels, reduction="none")
