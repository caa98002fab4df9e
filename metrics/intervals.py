"""95% confidence intervals for the sampling error of the test set, whose unit is the group of related images.

If every image is a group, they reduce to the mid-p binomial interval and to a stratified Agresti-Coull interval.
docs/outputs.md#confidence-intervals states their assumptions.
"""

from statistics import NormalDist

import numpy as np

from .sample import GroupedSample

TAIL_PROBABILITY = 0.025
Z_SCORE = NormalDist().inv_cdf(1 - TAIL_PROBABILITY)
BISECTION_STEPS = 40
# The weight of the pessimistic distribution in a bound of a recall. 1 gives the Clopper-Pearson interval, which is
# always too wide. The coverage of mid-p dips to 92%. With 0.7 it is at least 93% even if whole groups fail together.
MID_P_WEIGHT = 0.5
GROUPED_WEIGHT = 0.7


def compute_recall_intervals(sample: GroupedSample, is_correct: np.ndarray) -> np.ndarray:
    """Return the interval (C, 2) of the recall, in percent, of each class in `sample.labels`.

    The Wilson interval and the bootstrap are too narrow for a class with few groups.
    """
    cell_recalls = sample.average_by_cell(is_correct)
    lower_bounds = _compute_lower_bounds(sample, cell_recalls)
    upper_bounds = 1 - _compute_lower_bounds(sample, 1 - cell_recalls)
    return 100 * np.column_stack([lower_bounds, upper_bounds])


def compute_balanced_accuracy_interval(sample: GroupedSample, is_correct: np.ndarray) -> tuple[float, float]:
    """Return the interval, in percent, of the mean recall over the classes of `sample`.

    This is a normal interval after adding about two correct and two incorrect groups, as Agresti and Coull do for a
    single proportion. Without them, a class with no errors would have zero variance. They are fractional copies of
    the real groups, distributed in proportion to each group's squared weight.
    """
    if sample.class_count == 1:
        low, high = compute_recall_intervals(sample, is_correct)[0]
        return low, high

    cell_recalls = sample.average_by_cell(is_correct)
    recalls = sample.sum_by_class(sample.cell_weights * cell_recalls).clip(0, 1)
    bounds = [recalls.mean(), *_compute_adjusted_interval(sample, cell_recalls, Z_SCORE**2 / 2)]
    # If errors are scattered within the groups, entire added groups move the center too far toward 50%. So also span
    # the interval in which they are scaled by the fraction of the variance that is between groups.
    if within_variance := sample.cell_weights @ (cell_recalls * (1 - cell_recalls)):
        between_fraction = max(1 - within_variance / (recalls @ (1 - recalls)), 0)
        bounds += _compute_adjusted_interval(sample, cell_recalls, between_fraction * Z_SCORE**2 / 2)
    return 100 * max(min(bounds), 0), 100 * min(max(bounds), 1)


def _compute_adjusted_interval(sample: GroupedSample, cell_recalls: np.ndarray, added_count: float) -> list[float]:
    """Return the normal interval of the mean recall after adding `added_count` correct and incorrect groups each."""
    pseudo_counts = added_count * sample.group_weights**2 / (sample.group_weights**2).sum()
    outcomes = np.stack([cell_recalls, np.ones_like(cell_recalls), np.zeros_like(cell_recalls)])
    frequencies = np.stack([np.ones_like(pseudo_counts), pseudo_counts, pseudo_counts])
    cell_frequencies = frequencies[:, sample.cell_groups]
    class_totals = sample.sum_by_class(sample.cell_weights * cell_frequencies.sum(0))
    weights = sample.cell_weights / class_totals[sample.cell_classes]
    recalls = sample.sum_by_class(weights * (cell_frequencies * outcomes).sum(0))

    # One group gives no variance estimate. The pooled variance of all single-group classes is an upper bound.
    cell_centers = recalls[sample.cell_classes]
    if sample.is_sole_cell.any():
        cell_centers[sample.is_sole_cell] = cell_centers[sample.is_sole_cell].mean()
    half_width = Z_SCORE * np.sqrt(sample.estimate_variance(outcomes - cell_centers, weights, frequencies))
    return [recalls.mean() - half_width, recalls.mean() + half_width]


def _compute_lower_bounds(sample: GroupedSample, cell_recalls: np.ndarray) -> np.ndarray:
    """Return the lower bound of each class's recall, from 0 to 1.

    It is the `TAIL_PROBABILITY` quantile of a mixture of two beta distributions: that of the recall with one more
    incorrect group, and that with one more correct group. For k of n independent images, these are Beta(k, n − k + 1)
    and Beta(k + 1, n − k), and their equal mixture gives the mid-p bound.
    """
    from scipy.special import betainc  # lazy, because only the last epoch needs it

    mixture_weights = np.where(sample.sum_by_class(sample.cell_sizes > 1) > 0, GROUPED_WEIGHT, MID_P_WEIGHT)
    parameters = [mixture_weights, *_fit_beta(sample, cell_recalls, 0), *_fit_beta(sample, cell_recalls, 1)]
    # Many classes have identical counts, so solve once per unique set of parameters.
    (mixture_weights, *shapes), inverse = np.unique(parameters, axis=1, return_inverse=True)
    low, high = np.zeros(len(mixture_weights)), np.ones(len(mixture_weights))
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        pessimistic, optimistic = betainc(*shapes[:2], middle), betainc(*shapes[2:], middle)
        is_too_low = mixture_weights * pessimistic + (1 - mixture_weights) * optimistic < TAIL_PROBABILITY
        low, high = np.where(is_too_low, middle, low), np.where(is_too_low, high, middle)
    return low[inverse.ravel()]


def _fit_beta(sample: GroupedSample, cell_recalls: np.ndarray, added_recall: float) -> np.ndarray:
    """Return the beta parameters (2, C) that match each class's recall and its variance after adding one group.

    That group has `added_recall`, and the size of the group of an average image.
    """
    classes = sample.cell_classes
    relative_sizes = sample.sum_by_class(sample.cell_weights**2)
    weights, added_weights = sample.cell_weights / (1 + relative_sizes[classes]), relative_sizes / (1 + relative_sizes)
    means = sample.sum_by_class(weights * cell_recalls) + added_weights * added_recall

    # The divisors remove the bias of deviations from an estimated mean, as in `GroupedSample.estimate_variance`.
    squared_weights = sample.sum_by_class(weights**2) + added_weights**2
    cell_variances = (weights * (cell_recalls - means[classes])) ** 2 / (1 - 2 * weights + squared_weights[classes])
    added_variances = (added_weights * (added_recall - means)) ** 2 / (1 - 2 * added_weights + squared_weights)
    variances = sample.sum_by_class(cell_variances) + added_variances

    epsilon = np.finfo(float).eps  # a recall of 0 or 1 has no variance, and a beta parameter must be positive
    effective_sizes = np.clip(means * (1 - means) / variances.clip(min=epsilon**2), 1, sample.class_sizes)
    return (np.stack([means, 1 - means]) * (effective_sizes + 1)).clip(min=epsilon)
