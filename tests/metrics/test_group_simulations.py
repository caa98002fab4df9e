"""Simulates test sets of correlated images, and measures the coverage, width and false positive rate.

An image is classified correctly if a standard normal variable is below the quantile of its class's true recall. Each
component of that variable has the given correlation within a group.
"""

import numpy as np
import pytest
from scipy.special import ndtri

from longtail.metrics.intervals import compute_balanced_accuracy_interval, compute_recall_intervals
from longtail.metrics.paired_test import compare_outcomes
from longtail.metrics.sample import GroupedSample

pytestmark = pytest.mark.slow

TRIAL_COUNT = 1000
SEED_COUNT = 3
# The number of groups in each class. In `MIXED`, each of 20 groups has images of any of 5 classes instead.
FEW = (5, 5, 5, 5)
MANY = (50, 50, 50, 50)
LONG_TAILED = (40, 20, 10, 5, 2, 1)
MIXED = ()
UNEQUAL = 0  # as a group size: uniform from 1 to 20


def build_test_set(group_counts, group_size, rng):
    """Return the label and the group of each image."""
    group_count = sum(group_counts) or 20
    sizes = rng.integers(1, 21, group_count) if group_size == UNEQUAL else group_size
    group_ids = np.arange(group_count).repeat(sizes)
    if group_counts == MIXED:
        return rng.permutation(len(group_ids)) % 5, group_ids
    return np.arange(len(group_counts)).repeat(group_counts)[group_ids], group_ids


def sample_noise(shape, group_ids, correlation, rng):
    group_effects = rng.normal(size=(*shape, group_ids.max() + 1))[..., group_ids]
    return np.sqrt(correlation) * group_effects + np.sqrt(1 - correlation) * rng.normal(size=group_effects.shape)


def simulate_intervals(group_counts, group_size, correlation, accuracy, trial_count=TRIAL_COUNT):
    """Return the coverage of balanced accuracy, that of the recalls, and the former interval's relative width.

    The width is relative to that of a normal interval with the true standard error.
    """
    rng = np.random.default_rng(0)
    labels, group_ids = build_test_set(group_counts, group_size, rng)
    sample = GroupedSample(labels, group_ids)
    true_recalls = 1 - (1 - accuracy) * np.linspace(0.5, 1.5, sample.class_count)
    trials = sample_noise([trial_count], group_ids, correlation, rng) < ndtri(true_recalls)[labels]

    low, high = np.array([compute_balanced_accuracy_interval(sample, is_correct) for is_correct in trials]).T / 100
    standard_error = np.std(trials @ (1 / np.bincount(labels)[labels])) / sample.class_count
    # One call computes the recalls of all trials, if each trial has separate labels.
    trial_labels = labels + sample.class_count * np.arange(trial_count)[:, None]
    trial_sample = GroupedSample(trial_labels.ravel(), np.tile(group_ids, trial_count))
    recall_low, recall_high = compute_recall_intervals(trial_sample, trials.ravel()).T.reshape(2, trial_count, -1) / 100
    return (
        np.mean((low <= accuracy) & (accuracy <= high)),
        np.mean((recall_low <= true_recalls) & (true_recalls <= recall_high)),
        np.mean(high - low) / (2 * 1.96 * standard_error),
    )


def simulate_comparisons(
    group_counts, group_size, correlation, accuracy, seed_fraction, gain=0, trial_count=TRIAL_COUNT
):
    """Return the fraction of trials with p < 0.05. With `gain=0`, the two methods have equal accuracy.

    The images cause 30% of the variance, the seeds `seed_fraction`, and the methods the rest.
    """
    rng = np.random.default_rng(0)
    labels, group_ids = build_test_set(group_counts, group_size, rng)
    sample = GroupedSample(labels, group_ids)
    thresholds = ndtri([accuracy + gain, accuracy])[:, None, None]
    variances = {(1, 1): 0.3, (2, 1): 0.7 - seed_fraction, (2, SEED_COUNT): seed_fraction}
    p_values = []
    for _ in range(trial_count):
        noise = sum(
            np.sqrt(value) * sample_noise(shape, group_ids, correlation, rng) for shape, value in variances.items()
        )
        p_values.append(compare_outcomes(*(noise < thresholds), sample, same_seeds=True).p_value)
    return np.mean(np.array(p_values) < 0.05)


@pytest.mark.parametrize(
    ("group_counts", "group_size", "correlation", "accuracy", "max_width"),
    [
        (LONG_TAILED, 1, 0, 0.6, 1.2),
        (MANY, 3, 0.1, 0.6, 1.1),
        ((25,) * 4, 10, 0, 0.85, 1.7),
        (FEW, 3, 0.9, 0.95, 1.8),
        (FEW, 10, 0.5, 0.6, 1.2),
        (LONG_TAILED, 10, 0.9, 0.6, 1.2),
        (MIXED, UNEQUAL, 0.9, 0.6, 1.2),
    ],
)
def test_intervals_cover_the_true_value_and_are_narrow(group_counts, group_size, correlation, accuracy, max_width):
    coverage, recall_coverage, width = simulate_intervals(group_counts, group_size, correlation, accuracy)
    assert min(coverage, recall_coverage) >= 0.93 and width <= max_width


@pytest.mark.parametrize(
    ("group_counts", "group_size", "correlation", "accuracy"),
    [(LONG_TAILED, 1, 0, 0.6), (FEW, 3, 0.1, 0.95), (FEW, 10, 0.9, 0.6), (MIXED, UNEQUAL, 0.9, 0.6)],
)
def test_equal_methods_rarely_differ(group_counts, group_size, correlation, accuracy):
    assert simulate_comparisons(group_counts, group_size, correlation, accuracy, seed_fraction=0.1) <= 0.06


def test_a_real_difference_is_detected():
    assert simulate_comparisons(MANY, 10, 0.5, 0.6, seed_fraction=0.1, gain=0.1, trial_count=100) >= 0.8
