"""Checks the paired test against SciPy where that applies, and in simulations with a known true difference."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr

from longtail.metrics.paired_test import apply_holm_correction, compare_outcomes
from longtail.metrics.sample import GroupedSample

TRIAL_COUNT = 2000
RESIDUAL_STD = 0.6
# The number of test images in each class.
BALANCED = [60] * 5
SKEWED = [150, 60, 30, 10, 5]
TINY = [20, 5, 2, 1, 1]


def simulate_trials(class_sizes, seed_counts, seed_std, image_std, gain):
    """Return the percentage of trials whose interval contains the true difference, and the percentage with p < 0.05.

    An image is classified correctly if a sum of normal terms is positive, so the true accuracy is a normal CDF.
    """
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    class_margins = np.linspace(1.5, -0.5, len(class_sizes))
    total_std = np.sqrt(1 + image_std**2 + seed_std**2 + RESIDUAL_STD**2)
    true_difference = 100 * (ndtr((class_margins + gain) / total_std) - ndtr(class_margins / total_std)).mean()

    def sample_outcomes(margins, seed_count):
        image_effects = rng.normal(0, image_std, len(labels))  # specific to the method
        noise = rng.normal(0, seed_std, (seed_count, 1)) + rng.normal(0, RESIDUAL_STD, (seed_count, len(labels)))
        return margins + image_effects + noise > 0

    differences, sample = [], GroupedSample(labels)
    for _ in range(TRIAL_COUNT):
        margins = class_margins[labels] + rng.normal(size=len(labels))  # each trial has new test images
        candidate = sample_outcomes(margins + gain, seed_counts[0])
        reference = sample_outcomes(margins, seed_counts[1])
        differences.append(compare_outcomes(candidate, reference, sample, same_seeds=seed_counts[0] == seed_counts[1]))
    _, low, high, p_values = np.array(differences).T
    return 100 * np.mean((low <= true_difference) & (true_difference <= high)), 100 * np.mean(p_values < 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_sizes", "seed_counts", "seed_std", "image_std"),
    [(SKEWED, (3, 3), 0.05, 0.5), (SKEWED, (5, 5), 0.3, 0.3), (BALANCED, (3, 5), 0.1, 0.5)],
)
def test_interval_has_nominal_coverage(class_sizes, seed_counts, seed_std, image_std):
    coverage, _ = simulate_trials(class_sizes, seed_counts, seed_std, image_std, gain=0.3)
    assert 93 <= coverage <= 97


@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_sizes", "seed_counts", "seed_std", "image_std"),
    [(BALANCED, (3, 3), 0, 0), (BALANCED, (3, 3), 0.2, 0.5), (BALANCED, (2, 2), 0.3, 0.5), (TINY, (3, 3), 0.3, 0.5)],
)
def test_false_positive_rate_is_at_most_six_percent(class_sizes, seed_counts, seed_std, image_std):
    _, false_positive_rate = simulate_trials(class_sizes, seed_counts, seed_std, image_std, gain=0)
    assert false_positive_rate <= 6


@pytest.mark.parametrize("same_seeds", [True, False])
def test_equals_t_test_if_only_seeds_vary(same_seeds):
    # Each seed is correct on a disjoint range of images, so there is no image effect.
    correct_counts = np.array([[10, 14, 11, 19], [9, 8, 12, 10]])
    starts = 20 * np.arange(8).reshape(2, 4, 1)
    candidate, reference = (np.arange(200) >= starts) & (np.arange(200) < starts + correct_counts[..., None])
    actual = compare_outcomes(candidate, reference, GroupedSample(np.zeros(200, int)), same_seeds)
    accuracies = correct_counts / 2
    expected = stats.ttest_rel(*accuracies) if same_seeds else stats.ttest_ind(*accuracies, equal_var=False)
    assert (actual.low, actual.high, actual.p_value) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )


def test_equals_z_test_if_only_images_vary():
    candidate, reference = np.random.default_rng(0).random((2, 1, 1000)) < [[[0.7]], [[0.65]]]
    actual = compare_outcomes(
        candidate.repeat(3, 0), reference.repeat(3, 0), GroupedSample(np.zeros(1000, int)), same_seeds=True
    )
    expected = stats.ttest_rel(100.0 * candidate[0], 100.0 * reference[0]).confidence_interval()
    assert (actual.low, actual.high) == pytest.approx(expected, abs=0.01)


def test_identical_outcomes_give_nonzero_interval_width():
    is_correct = np.ones((3, 4), bool)
    difference = compare_outcomes(is_correct, is_correct, GroupedSample(np.array([0, 0, 0, 1])), same_seeds=True)
    assert difference.p_value == 1 and difference.high > 10


def test_holm_correction():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
