"""The focal loss of Lin et al. (2017) on sigmoid probabilities, as used by Cui et al. (2019)."""

from typing import Annotated

from annotated_types import Ge
from numpy.typing import ArrayLike
from torch import Tensor

from .base import Normalize, Weights
from .focal import apply_focal_factor
from .sigmoid import SigmoidLoss


class SigmoidFocalLoss(SigmoidLoss):
    """−Σ_j (1 − p_j)^γ · log p_j, with p_j = σ(z_j) for the true class and σ(−z_j) for the others."""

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
        return apply_focal_factor(self.compute_binary_cross_entropies(outputs, labels), self.gamma).sum(1)
