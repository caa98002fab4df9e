"""The vector-scaling loss of Kini et al. (2021), arXiv 2103.01550."""

from typing import Annotated

from annotated_types import Ge
from numpy.typing import ArrayLike
from torch import Tensor

from .balanced_softmax import BalancedSoftmaxLoss
from .base import Normalize, Weights


class VSLoss(BalancedSoftmaxLoss):
    """Cross-entropy of (n_j / n_max)^γ · z_j + τ · log π_j, where π_j is the fraction of training images in class j.

    Once the training error is zero, the additive offsets no longer increase the margins of rare classes, but the
    multiplicative factors do. Both apply only in training. The defaults are those of the authors' code.
    """

    def __init__(
        self,
        class_counts: ArrayLike,
        weights: Weights = None,
        normalize: Normalize = "auto",
        *,
        gamma: Annotated[float, Ge(0)] = 0.3,
        tau: Annotated[float, Ge(0)] = 1.0,
    ) -> None:
        super().__init__(class_counts, weights, normalize, tau=tau)
        self.factors = self.per_class((self.class_counts / self.class_counts.max()) ** gamma)

    def per_image(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return super().per_image(outputs * self.factors, labels)
