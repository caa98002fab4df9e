"""The long-tailed and step-imbalanced subsets of Cao et al. (2019), and the sizes of validation and test splits."""

import hashlib
import math
from fractions import Fraction

import numpy as np

from ..utils.errors import InputError

IMBALANCES = ("exp", "step", "none")
TEST_FRACTION = 0.2


def draw_subset(
    labels: np.ndarray, num_classes: int, imbalance: str, factor: float, seed: int, is_held_out: np.ndarray
) -> np.ndarray:
    """Return the training indices: the first images of each shuffled class, skipping those that are held out.

    The indices are sorted by class and then ascending, so the result does not depend on how the source interleaves
    the classes.
    """
    class_indices = _shuffle_within_classes(labels, num_classes, seed)
    counts = compute_subset_counts(max(map(len, class_indices)), num_classes, imbalance, factor)
    selected = [indices[~is_held_out[indices]][:count] for indices, count in zip(class_indices, counts, strict=True)]
    return np.concatenate([np.sort(indices) for indices in selected])


def compute_subset_counts(max_count: int, num_classes: int, imbalance: str, factor: float) -> list[int]:
    """Return the number of training images of each class j, with r = 1 / factor, or r = factor if factor < 1.

    exp:  int(max_count · r^(j / (C − 1)))
    step: max_count for the first C // 2 classes, and int(max_count · r) for the others

    The floating-point operations follow Cao et al.'s code, since another order would round some counts differently.
    """
    if imbalance not in IMBALANCES:
        raise InputError(f"Unknown imbalance {imbalance!r}; choose from {', '.join(IMBALANCES)}.")
    if imbalance == "none":
        return [max_count] * num_classes
    if not 0 < factor < math.inf:
        raise InputError(f"The imbalance factor must be a positive number, such as 100, got {factor}.")
    ratio = factor if factor < 1 else 1 / factor
    if imbalance == "exp":
        return [int(max_count * ratio ** (j / (num_classes - 1))) for j in range(num_classes)]
    return [max_count if j < num_classes // 2 else int(max_count * ratio) for j in range(num_classes)]


def hash_subset(indices: np.ndarray) -> str:
    """Return the first 16 hex digits of the SHA-256 of the sorted `indices`, as little-endian int64."""
    return hashlib.sha256(np.sort(indices).astype("<i8").tobytes()).hexdigest()[:16]


def compute_reverse_ranks(labels: np.ndarray, num_classes: int, seed: int) -> np.ndarray:
    """Return each image's position in its shuffled class, counted from the end, where holdouts are taken."""
    ranks = np.empty(len(labels), dtype=np.int64)
    for indices in _shuffle_within_classes(labels, num_classes, seed):
        ranks[indices[::-1]] = np.arange(len(indices))
    return ranks


def group_indices_by_class(labels: np.ndarray, num_classes: int) -> list[np.ndarray]:
    """Return the ascending indices of each class, using one sort instead of one scan of `labels` per class."""
    class_ends = np.bincount(labels, minlength=num_classes).cumsum()
    return np.split(np.argsort(labels, kind="stable"), class_ends[:-1])


def _shuffle_within_classes(labels: np.ndarray, num_classes: int, seed: int) -> list[np.ndarray]:
    """Return the shuffled indices of each class. One legacy `RandomState` reproduces the subsets of the papers."""
    rng = np.random.RandomState(seed)
    return [rng.permutation(indices) for indices in group_indices_by_class(labels, num_classes)]


def count_holdout_images(class_size: int, holdout: float, at_least_one: bool = True) -> int:
    """Return the number of validation images of a class. `holdout` is a count or, if below 1, a fraction.

    With `at_least_one`, a positive fraction of a class with several images never rounds down to 0.
    """
    if not (0 <= holdout < 1 or (holdout >= 1 and float(holdout).is_integer())):
        raise InputError(f"holdout must be an integer number of images per class or a fraction below 1, got {holdout}.")
    min_count = 1 if at_least_one and holdout > 0 and class_size > 1 else 0
    return min(max(resolve_count(holdout, class_size), min_count), class_size)


def count_test_images(class_size: int) -> int:
    """Return `TEST_FRACTION` of `class_size`, and at least 1, unless the class has only one image."""
    return max(1, round(class_size * TEST_FRACTION)) if class_size > 1 else 0


def resolve_count(amount: float, total: int) -> int:
    """Return `amount` if it is at least 1, and otherwise that fraction of `total`, rounded down.

    The fraction is evaluated as an exact decimal, so 0.7 of 90 is 63. Floating-point arithmetic would give 62.
    """
    return int(amount) if amount >= 1 else math.floor(Fraction(str(amount)) * total)
