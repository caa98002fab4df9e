"""The label-distribution-aware margin loss of Cao et al. (2019), arXiv 1906.07413."""

from typing import Annotated

import torch.nn.functional as F
from annotated_types import Ge, Gt
from numpy.typing import ArrayLike
from torch import Tensor

from .base import Loss, Normalize, Weights


class LDAMLoss(Loss):
    """Cross-entropy of scale · (z − Δ_y at the true class), where the outputs z are cosines.

    Δ_j = max_margin · (n_min / n_j)^exponent, so rarer classes get larger margins. exponent=0 gives equal margins.
    """

    head = "cosine"

    def __init__(
        self,
        class_counts: ArrayLike,
        weights: Weights = None,
        normalize: Normalize = "auto",
        *,
        max_margin: Annotated[float, Ge(0)] = 0.5,
        scale: Annotated[float, Gt(0)] = 30.0,
        exponent: Annotated[float, Ge(0)] = 0.25,
    ) -> None:
        super().__init__(class_counts, weights, normalize)
        self.margins = self.per_class(max_margin * (self.class_counts.min() / self.class_counts) ** exponent)
        self.scale = scale

    def per_image(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.compute_margin_logits(outputs, labels), labels, reduction="none")

    def compute_margin_logits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.logits(outputs - self.one_hot(labels) * self.margins)

    def logits(self, outputs: Tensor) -> Tensor:
        return self.scale * super().logits(outputs)
