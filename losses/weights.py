"""Class weights from class counts, for re-weighting a loss or re-sampling the images."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..utils.errors import InputError
from ..utils.text import format_list

WeightingRule = Literal["effective", "inverse", "inverse_sqrt"]


def class_weights(
    class_counts: ArrayLike, rule: WeightingRule = "effective", beta: float = 0.9999
) -> NDArray[np.float64]:
    """Return 1 / effective number, 1 / n_j or 1 / √n_j, normalized to sum to the number of classes."""
    counts = validate_class_counts(class_counts)
    match rule:
        case "effective":
            weights = 1 / compute_effective_number(counts, beta)
        case "inverse":
            weights = 1 / counts
        case "inverse_sqrt":
            weights = 1 / np.sqrt(counts)
        case _:
            raise InputError(f"rule must be effective, inverse or inverse_sqrt, got {rule!r}.")
    return weights * len(weights) / weights.sum()


def compute_effective_number(counts: NDArray[np.float64], beta: float) -> NDArray[np.float64]:
    """Return (1 − β^n) / (1 − β), which is 1 at β = 0 and tends to n as β → 1 (Cui et al., 2019)."""
    if not 0 <= beta < 1:
        raise InputError(f"beta must be at least 0 and below 1, got {beta}. For the limit at 1, use rule='inverse'.")
    return (1 - beta**counts) / (1 - beta)


def validate_class_counts(class_counts: ArrayLike) -> NDArray[np.float64]:
    """Return the counts as float64. Reject an empty class, whose weight and margin would be infinite."""
    counts = np.asarray(class_counts, dtype=np.float64)
    if counts.ndim != 1 or len(counts) < 2:
        raise InputError(f"class_counts must have one count for each of two or more classes, got shape {counts.shape}.")
    if empty_classes := np.flatnonzero(~(counts > 0)).tolist():
        raise InputError(
            f"These classes have no training images: [{format_list(empty_classes)}]. Remove them or add images."
        )
    return counts
