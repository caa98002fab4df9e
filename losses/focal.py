"""The focal loss of Lin et al. (2017) on softmax probabilities, as used by Cao et al. (2019)."""

from typing import Annotated

import torch
import torch.nn.functional as F
from annotated_types import Ge
from numpy.typing import ArrayLike
from torch import Tensor

from .base import Loss, Normalize, Weights


class FocalLoss(Loss):
    """−(1 − p_y)^γ · log p_y, with p = softmax(z)."""

    def __init__(
        self,
        class_counts: ArrayLike,
        weights: Weights = None,
        normalize: Normalize = "auto",
        *,
        gamma: Annotated[float, Ge(0)] = 1.0,
    ) -> None:
        super().__init__(class_counts, weights, normalize)
        self.gamma = gamma

    def per_image(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return apply_focal_factor(F.cross_entropy(outputs, labels, reduction="none"), self.gamma)


def apply_focal_factor(cross_entropy: Tensor, gamma: float) -> Tensor:
    """Return (1 − p)^γ · cross_entropy, where cross_entropy = −log p."""
    one_minus_p = -torch.expm1(-cross_entropy)
    if gamma == 1:
        return one_minus_p * cross_entropy
    # For γ < 1 the derivative of the power is infinite at 0, so p = 1 would give NaN gradients.
    return one_minus_p.clamp_min(torch.finfo(one_minus_p.dtype).tiny) ** gamma * cross_entropy
