import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.stats import binom

from longtail.metrics.intervals import compute_balanced_accuracy_interval, compute_recall_intervals
from longtail.metrics.sample import GroupedSample


def build_independent_sample(correct_counts, support):
    """Return the sample and the outcomes of `support[j]` independent images of class j."""
    labels = np.repeat(np.arange(len(support)), support)
    return GroupedSample(labels), np.arange(len(labels)) < (np.cumsum(support) - support + correct_counts)[labels]


@pytest.mark.parametrize(("correct_count", "support"), [(0, 1), (1, 1), (1, 3), (0, 20), (37, 100), (999, 1000)])
def test_recall_interval_solves_the_mid_p_equations(correct_count, support):
    def compute_upper_tail(p):
        return binom.sf(correct_count, support, p) + binom.pmf(correct_count, support, p) / 2

    low = brentq(lambda p: compute_upper_tail(p) - 0.025, 0, 1) if correct_count else 0
    high = brentq(lambda p: compute_upper_tail(p) - 0.975, 0, 1) if correct_count < support else 1
    (interval,) = compute_recall_intervals(*build_independent_sample([correct_count], [support]))
    assert interval == pytest.approx([100 * low, 100 * high], abs=1e-6)


@pytest.mark.parametrize(("support", "max_coverage"), [(1, 1), (3, 1), (10, 1), (30, 0.97), (100, 0.97), (300, 0.97)])
def test_recall_interval_coverage(support, max_coverage):
    rng = np.random.default_rng(0)
    true_recalls = rng.uniform(0.02, 0.98, 10_000)
    intervals = compute_recall_intervals(*build_independent_sample(np.arange(support + 1), [support] * (support + 1)))
    low, high = intervals[rng.binomial(support, true_recalls)].T / 100
    assert 0.93 <= np.mean((low <= true_recalls) & (true_recalls <= high)) <= max_coverage


@pytest.mark.slow
@pytest.mark.parametrize(
    ("support", "max_coverage"),
    [
        ([200] * 10, 0.97),
        ([20] * 100, 0.97),
        ([1000, 600, 360, 215, 129, 77, 46, 27, 16, 10], 0.97),
        ([500, 40], 0.97),
        ([3] * 500, 0.97),
        ([1] * 300, 1),
        ([500, 1], 1),
        ([200] * 19 + [3], 1),
    ],
)
def test_balanced_accuracy_interval_coverage(support, max_coverage):
    rng, support = np.random.default_rng(0), np.array(support)
    true_recalls = np.linspace(0.95, 0.3, len(support))
    labels = np.repeat(np.arange(len(support)), support)
    sample, trials = GroupedSample(labels), rng.random((1000, len(labels))) < true_recalls[labels]
    intervals = [compute_balanced_accuracy_interval(sample, is_correct) for is_correct in trials]
    assert 0.93 <= np.mean([low <= 100 * true_recalls.mean() <= high for low, high in intervals]) <= max_coverage


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 8), st.booleans()), min_size=1, max_size=60), st.booleans())
def test_intervals_contain_the_estimate_and_have_positive_width(images, is_grouped):
    labels, group_ids, is_correct = np.array(images).T
    sample = GroupedSample(labels, group_ids if is_grouped else None)
    recalls = np.array([100 * is_correct[labels == label].mean() for label in np.unique(labels)])
    low, high = compute_balanced_accuracy_interval(sample, is_correct)
    assert 0 <= low <= recalls.mean() + 1e-6 and recalls.mean() - 1e-6 <= high <= 100 and high - low > 1
    lower_bounds, upper_bounds = compute_recall_intervals(sample, is_correct).T
    assert (lower_bounds <= recalls).all() and (recalls <= upper_bounds).all() and all(upper_bounds - lower_bounds > 1)


@pytest.mark.parametrize(
    ("correct_counts", "support", "expected"),
    [
        ([90, 30], [100, 60], (62.7777541, 76.6542099)),
        ([40, 3, 1, 0], [50, 3, 1, 1], (32.3663949, 100.0)),
        ([5, 5], [5, 5], (66.4332506, 100.0)),
    ],
)
def test_balanced_accuracy_interval_of_independent_images_is_stable(correct_counts, support, expected):
    actual = compute_balanced_accuracy_interval(*build_independent_sample(correct_counts, support))
    assert actual == pytest.approx(expected, abs=1e-6)


def test_repeated_images_do_not_narrow_the_balanced_accuracy_interval():
    rng = np.random.default_rng(0)
    labels, is_correct = np.repeat([0, 1, 2], [30, 8, 1]), rng.random(39) < 0.7
    repeated_sample = GroupedSample(labels.repeat(10), np.arange(39).repeat(10))
    expected = compute_balanced_accuracy_interval(GroupedSample(labels), is_correct)
    assert compute_balanced_accuracy_interval(repeated_sample, is_correct.repeat(10)) == pytest.approx(expected)


def test_interval_of_many_multiclass_groups_matches_the_cluster_bootstrap():
    rng = np.random.default_rng(0)
    group_ids = np.repeat(np.arange(1000), rng.integers(1, 12, 1000))
    labels = rng.choice(3, len(group_ids), p=[0.6, 0.3, 0.1])
    is_correct = rng.random(len(labels)) < rng.beta(1, 0.5, 1000)[group_ids]
    support, correct_counts = np.zeros((2, 1000, 3))
    np.add.at(support, (group_ids, labels), 1)
    np.add.at(correct_counts, (group_ids, labels), is_correct)
    frequencies = rng.multinomial(1000, np.full(1000, 0.001), 2000)
    recalls = 100 * (frequencies @ correct_counts) / (frequencies @ support)

    sample = GroupedSample(labels, group_ids)
    expected = np.percentile(recalls.mean(1), [2.5, 97.5])
    assert compute_balanced_accuracy_interval(sample, is_correct) == pytest.approx(expected, abs=0.25)
    expected = np.percentile(recalls, [2.5, 97.5], axis=0).T
    assert compute_recall_intervals(sample, is_correct) == pytest.approx(expected, abs=0.4)


@pytest.mark.parametrize("group_count", [3, 10, 20, 50])
def test_exact_recall_coverage_with_perfect_correlation(group_count):
    counts = np.arange(group_count + 1)  # class k has k correct groups
    labels, is_correct = counts.repeat(group_count), (counts[:-1] < counts[:, None]).ravel()
    sample = GroupedSample(labels.repeat(10), np.arange(len(labels)).repeat(10))
    low, high = compute_recall_intervals(sample, is_correct.repeat(10)).T / 100
    true_recalls = np.linspace(0.01, 0.99, 500)[:, None]
    coverages = (binom.pmf(counts, group_count, true_recalls) * (low <= true_recalls) * (true_recalls <= high)).sum(1)
    assert coverages.min() >= 0.93
