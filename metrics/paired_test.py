"""Tests whether two methods differ, accounting for the variance from both the seeds and the sampled test images.

A method's outcomes form a matrix of seeds by images. Its mean varies with the seeds, with the images, and with residual
noise that is specific to one seed on one image. The variance between seeds measures the first and the last component.
The image component is estimated separately, between groups of related images, and added. docs/reproduce.md lists the
assumptions.
"""

from typing import NamedTuple

import numpy as np

from .sample import GroupedSample

_ZERO_VARIANCE = 1e-12
# Two methods often differ on few groups, so the differences have heavy tails. With an exponent of 1, the false positive
# rate reaches 6% if every class has two groups.
_GROUP_DEGREES_EXPONENT = 0.8


class Difference(NamedTuple):
    """A difference of balanced accuracy in percentage points, with its 95% interval and two-sided p-value."""

    mean: float
    low: float
    high: float
    p_value: float


def compare_outcomes(
    candidate: np.ndarray, reference: np.ndarray, sample: GroupedSample, same_seeds: bool
) -> Difference:
    """Compare two boolean (seeds, images) matrices that are true where an image was classified correctly.

    Each needs at least two seeds. With `same_seeds`, row i of both has the same seed, and the rows are paired too.
    """
    from scipy.special import stdtr, stdtrit  # slow to import, and many reports compare nothing

    image_weights = 100 / (sample.class_count * sample.class_sizes[sample.image_classes])
    # The difference is the sum of these matrices' means.
    if same_seeds:
        matrices = [candidate.astype(float) - reference]
    else:
        matrices = [candidate.astype(float), -reference.astype(float)]
    seed_means = [matrix @ image_weights for matrix in matrices]
    image_means = [matrix.mean(0) for matrix in matrices]
    seed_counts = np.array([len(matrix) for matrix in matrices])
    mean = sum(means.mean() for means in seed_means)

    seed_variances = np.array([means.var(ddof=1) for means in seed_means]) / seed_counts
    # The residual is part of both the variance between seeds and that between images, and must count only once.
    residual_variance = sum(
        _compute_sampling_variance(sample, matrix - means) / (len(matrix) * (len(matrix) - 1))
        for matrix, means in zip(matrices, image_means, strict=True)
    )
    sampling_variance = _compute_sampling_variance(sample, np.sum(image_means, axis=0, keepdims=True))
    image_variance = max(sampling_variance - residual_variance, 0)
    # If all seeds tie by chance, the residual still shows how much they could differ.
    seed_variance = seed_variances.sum() if seed_variances.sum() > _ZERO_VARIANCE else residual_variance
    # If almost no outcome differs, use the variance that one flipped outcome would cause.
    min_variance = image_weights.max() ** 2 / seed_counts.max() ** 2
    variance = max(seed_variance + image_variance, min_variance)

    degrees_of_freedom = _compute_degrees_of_freedom(seed_variances, seed_counts, seed_variance / variance)
    if sample.is_grouped:  # there may be few groups, so their variance is uncertain too
        group_term = (
            1 - seed_variance / variance
        ) ** 2 / sample.compute_degrees_of_freedom() ** _GROUP_DEGREES_EXPONENT
        degrees_of_freedom = 1 / (1 / degrees_of_freedom + group_term)
    standard_error = np.sqrt(variance)
    half_width = stdtrit(degrees_of_freedom, 0.975) * standard_error
    p_value = 2 * stdtr(degrees_of_freedom, -abs(mean) / standard_error)
    low, high = max(mean - half_width, -100), min(mean + half_width, 100)
    return Difference(float(mean), float(low), float(high), float(p_value))


def _compute_degrees_of_freedom(seed_variances: np.ndarray, seed_counts: np.ndarray, seed_fraction: float) -> float:
    """Return few degrees of freedom if the seeds cause most of the variance, and many if the images do.

    Satterthwaite's formula divides by the square of `seed_fraction`. Its false positive rate is up to 8% with three
    seeds and 13% with two. The smaller exponents used here keep the rate below 6%.
    """
    min_degrees = seed_counts.min() - 1
    seed_degrees = min_degrees
    if min_degrees > 1 and seed_variances.sum() > _ZERO_VARIANCE:
        # Welch's formula. With paired seeds there is one variance, and it equals `min_degrees`.
        seed_degrees = seed_variances.sum() ** 2 / (seed_variances**2 / (seed_counts - 1)).sum()
    exponent = min(0.4 * min_degrees, 1)
    return float(seed_degrees / max(seed_fraction, 1e-6) ** exponent)


def _compute_sampling_variance(sample: GroupedSample, rows: np.ndarray) -> float:
    """Return the sampling variance of each row's class-balanced mean in percent, summed over `rows`."""
    deviations = []
    for row in rows:
        cell_means = sample.average_by_cell(row)
        class_means = sample.sum_by_class(sample.cell_weights * cell_means)
        # A class with one group has no variance. Its squared distance from the overall mean is conservative.
        centers = np.where(sample.is_sole_cell, class_means.mean(), class_means[sample.cell_classes])
        deviations.append(cell_means - centers)
    frequencies = np.ones((1, sample.group_count))
    return 100**2 * sample.estimate_variance(np.array(deviations)[:, None], sample.cell_weights, frequencies)


def apply_holm_correction(p_values: list[float]) -> list[float]:
    """Adjust `p_values` so that a threshold on them controls the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()
