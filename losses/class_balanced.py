"""The class-balanced loss of Cui et al. (2019), arXiv 1901.05555."""

from typing import Annotated, Literal

from annotated_types import Ge
from numpy.typing import ArrayLike
from torch import Tensor

from ..utils.errors import InputError
from .base import Loss, Normalize, Weights
from .cross_entropy import CrossEntropyLoss
from .sigmoid import SigmoidLoss
from .sigmoid_focal import SigmoidFocalLoss
from .weights import class_weights


class ClassBalancedLoss(Loss):
    """(1 − β) / (1 − β^n_y) times the softmax, sigmoid or sigmoid focal loss, divided by the batch size.

    β defaults to 0.9999. To change it, pass `weights=class_weights(class_counts, beta=...)`. `gamma` applies only to
    form="focal".
    """

    always_weighted = True
    default_normalize = "batch_size"

    def __init__(
        self,
        class_counts: ArrayLike,
        weights: Weights = None,
        normalize: Normalize = "auto",
        *,
        form: Literal["softmax", "sigmoid", "focal"] = "softmax",
        gamma: Annotated[float, Ge(0)] = 1.0,
    ) -> None:
        super().__init__(class_counts, class_weights(class_counts) if weights is None else weights, normalize)
        match form:
            case "softmax":
                self.form: Loss = CrossEntropyLoss(class_counts)
            case "sigmoid":
                self.form = SigmoidLoss(class_counts)
            case "focal":
                self.form = SigmoidFocalLoss(class_counts, gamma=gamma)
            case _:
                raise InputError(f"form must be softmax, sigmoid or focal, got {form!r}.")
        self.initial_bias = self.form.initial_bias
        self.decay_bias = self.form.decay_bias

    def per_image(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.form.per_image(outputs, labels)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return self.form.probabilities(outputs)
