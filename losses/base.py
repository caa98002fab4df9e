"""The base class of all losses. It handles class weights, normalization, mixed and soft labels, and precision."""

from typing import ClassVar, Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ..utils.errors import InputError
from .weights import validate_class_counts

Normalize = Literal["auto", "weight_sum", "batch_size"]
Weights = ArrayLike | Tensor | None

# Soft targets require N · C² elements, because the loss of each image is computed for every class. This limit allows
# N = 512 with C = 1,000.
MAX_SOFT_TARGET_ELEMENTS = 2**29


class Loss(nn.Module):
    """Σ_i w[y_i] · per_image(z_i, y_i), divided by Σ_i w[y_i] (`weight_sum`) or by N (`batch_size`).

    A subclass implements `per_image`. The keyword-only parameters of its constructor are its options in a config.
    """

    head: ClassVar[Literal["linear", "cosine"]] = "linear"
    always_weighted: ClassVar[bool] = False  # whether class weights apply under every schedule
    default_normalize: ClassVar[Normalize] = "weight_sum"
    initial_bias: float | None = None  # the head's initial bias; None keeps the model's initialization
    decay_bias: bool = True  # whether weight decay applies to the head's bias

    def __init__(self, class_counts: ArrayLike, weights: Weights = None, normalize: Normalize = "auto") -> None:
        super().__init__()
        self.class_counts = validate_class_counts(class_counts)
        self.num_classes = len(self.class_counts)
        self.normalize = self.default_normalize if normalize == "auto" else normalize
        if self.normalize not in ("weight_sum", "batch_size"):
            raise InputError(f"normalize must be auto, weight_sum or batch_size, got {normalize!r}.")
        self.weights = self.per_class([1] * self.num_classes if weights is None else weights)
        self.classes = nn.Buffer(torch.arange(self.num_classes), persistent=False)

    def per_image(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Compute the unweighted losses (N,) from `outputs` (N, C) and `labels` (N,)."""
        raise NotImplementedError

    def forward(self, outputs: Tensor, targets: Tensor, shares: Tensor | None = None) -> Tensor:
        """Compute the batch loss for labels (N,), soft targets (N, C), or mixed labels and `shares` (K, N)."""
        if targets.ndim == 1 or shares is not None:
            total, divisor = self.sum_and_divisor(outputs, targets, shares)
        elif targets.shape != outputs.shape:
            raise InputError(f"targets must have shape (N,) or {tuple(outputs.shape)}, got {tuple(targets.shape)}.")
        elif targets.numel() * self.num_classes > MAX_SOFT_TARGET_ELEMENTS:
            raise InputError(
                f"Soft targets of shape {tuple(targets.shape)} need over {MAX_SOFT_TARGET_ELEMENTS:,} elements. "
                "Pass mixed labels (K, N) and their shares instead."
            )
        else:
            all_labels = self.classes[:, None].expand(-1, len(targets))
            total, divisor = self.sum_and_divisor(outputs, all_labels, targets.T)
        return total / divisor

    def sum_and_divisor(
        self, outputs: Tensor, labels: Tensor, shares: Tensor | None = None
    ) -> tuple[Tensor, Tensor | float]:
        """Return the weighted sum of the per-image losses, and its divisor.

        `labels` is (N,), or (K, N) for mixed images. `shares` (K, N) then holds the weight of each label.
        """
        if outputs.shape[1:] != (self.num_classes,):
            raise InputError(f"outputs must have shape (N, {self.num_classes}), got {tuple(outputs.shape)}.")
        batch_size = len(outputs)
        outputs, labels = _promote_to_float32(outputs), labels.long()
        weights = self.weights[labels].to(outputs.dtype)
        if shares is not None:
            outputs = outputs.repeat(len(labels), 1)
            labels, weights = labels.flatten(), (weights * shares.to(weights.dtype)).flatten()
        total = self.per_image(outputs, labels).dot(weights)
        return total, weights.sum() if self.normalize == "weight_sum" else float(batch_size)

    def logits(self, outputs: Tensor) -> Tensor:
        """Convert `outputs` to logits for prediction, without any margin or prior adjustment."""
        return _promote_to_float32(outputs)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs).softmax(-1)

    def one_hot(self, labels: Tensor) -> Tensor:
        """Return a boolean mask (N, C) of the labels. `F.one_hot` is slower, and synchronizes with the device."""
        return labels[:, None] == self.classes

    def per_class(self, values: ArrayLike | Tensor) -> Tensor:
        """Convert one value per class to a float32 buffer, which moves to the device with its module."""
        tensor = torch.as_tensor(values, dtype=torch.float32).detach().clone()
        if tensor.shape != (self.num_classes,):
            raise InputError(f"Expected one value for each of {self.num_classes} classes, got {tuple(tensor.shape)}.")
        return nn.Buffer(tensor)


def _promote_to_float32(outputs: Tensor) -> Tensor:
    return outputs if outputs.dtype == torch.float64 else outputs.float()
