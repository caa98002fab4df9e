"""Property tests of the assignment of groups of related images to splits and folds."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from longtail.datasets.splitting.assignment import assign_folds, compute_ranks, sample_groups
from longtail.datasets.splitting.near_duplicates import find_components

fast_settings = settings(max_examples=60)
seeds = st.integers(0, 2**32 - 1)
# The sizes of the groups of each class.
classes = st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=15), min_size=1, max_size=5)
# A label and a group for each image, so that a group may span classes.
labels_and_groups = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 25)), min_size=1, max_size=80)


def make_labels_and_groups(classes):
    labels = np.repeat(np.arange(len(classes)), [sum(sizes) for sizes in classes])
    sizes = np.concatenate(classes)
    return labels, np.repeat(np.arange(len(sizes), dtype=np.uint64), sizes)


def sample_test_mask(labels, group_ids, seed, excluded=None):
    target_counts = [max(1, round(size / 5)) for size in np.bincount(labels)]
    is_excluded = np.zeros(len(labels), dtype=bool) if excluded is None else excluded
    return sample_groups(labels, group_ids, compute_ranks(group_ids, seed), target_counts, is_excluded)


def are_groups_intact(group_ids, assignment):
    return len(set(zip(group_ids.tolist(), assignment.tolist(), strict=True))) == len(set(group_ids.tolist()))


@pytest.mark.slow
@fast_settings
@given(classes, seeds)
def test_test_split_is_20_percent_of_each_class_up_to_group_size(classes, seed):
    labels, group_ids = make_labels_and_groups(classes)
    is_test = sample_test_mask(labels, group_ids, seed)
    assert are_groups_intact(group_ids, is_test)
    for label, sizes in enumerate(classes):
        count = is_test[labels == label].sum()
        assert (count > 0) == (len(sizes) > 1) and count < sum(sizes)
        assert abs(count - sum(sizes) / 5) <= max(sizes)


@pytest.mark.slow
@fast_settings
@given(labels_and_groups, seeds, st.sets(st.integers(0, 79), max_size=9))
def test_test_split_respects_multi_class_groups_and_excluded_images(images, seed, excluded):
    labels, group_ids = np.array(images).T
    excluded = np.isin(np.arange(len(labels)), list(excluded))
    is_test = sample_test_mask(labels, group_ids, seed, excluded)
    assert are_groups_intact(group_ids, is_test) and not is_test[excluded].any()
    assert set(labels[~is_test]) == set(labels)
    np.testing.assert_array_equal(sample_test_mask(labels[::-1], group_ids[::-1], seed, excluded[::-1])[::-1], is_test)


@pytest.mark.slow
@fast_settings
@given(st.lists(st.integers(2, 60), min_size=2, max_size=4), seeds)
def test_added_image_moves_at_most_one_image_per_boundary(sizes, seed):
    labels, group_ids = make_labels_and_groups([[1] * size for size in sizes])
    extended = np.r_[labels, 0], np.r_[group_ids, np.uint64(1000)]
    assert (sample_test_mask(*extended, seed)[:-1] != sample_test_mask(labels, group_ids, seed)).sum() <= 1
    assert (assign_folds(*extended, 3, seed)[:-1] != assign_folds(labels, group_ids, 3, seed)).sum() <= 2


@pytest.mark.slow
@fast_settings
@given(classes, st.integers(2, 7), seeds)
def test_folds_keep_groups_intact_and_are_stratified(classes, folds, seed):
    labels, group_ids = make_labels_and_groups(classes)
    assume(len(set(group_ids)) >= folds)
    assigned = assign_folds(labels, group_ids, folds, seed)
    assert are_groups_intact(group_ids, assigned) and set(assigned) == set(range(folds))
    for label, sizes in enumerate(classes):
        counts = np.bincount(assigned[labels == label], minlength=folds)
        assert len(sizes) == 1 or counts.max() < sum(sizes)
        assert abs(counts - sum(sizes) / folds).max() <= 2 * max(sizes)


@pytest.mark.slow
@fast_settings
@given(st.lists(st.integers(1, 40), min_size=7, max_size=12), st.integers(2, 7), seeds)
def test_unrelated_images_fill_the_folds_evenly(sizes, folds, seed):
    labels, group_ids = make_labels_and_groups([[1] * size for size in sizes])
    assigned = assign_folds(labels, group_ids, folds, seed)
    assert all(np.ptp(np.bincount(assigned[labels == label], minlength=folds)) <= 1 for label in range(len(sizes)))


@pytest.mark.slow
@fast_settings
@given(labels_and_groups, st.integers(2, 5), seeds)
def test_folds_respect_multi_class_groups(images, folds, seed):
    labels, group_ids = np.array(images).T
    assume(len(set(group_ids)) >= folds)
    assigned = assign_folds(labels, group_ids, folds, seed)
    assert are_groups_intact(group_ids, assigned) and set(assigned) == set(range(folds))


def test_multi_class_groups_fill_folds_about_evenly():
    rng = np.random.RandomState(0)
    labels, group_ids = rng.choice(6, 3000, p=[0.6, 0.2, 0.1, 0.05, 0.04, 0.01]), rng.randint(0, 200, 3000)
    assigned = assign_folds(labels, group_ids, 5, 0)
    fractions = np.array([np.bincount(assigned[labels == label]) / (labels == label).sum() for label in range(6)])
    assert abs(fractions - 0.2).max() < 0.08


@pytest.mark.slow
@fast_settings
@given(st.lists(st.tuples(st.integers(0, 39), st.integers(0, 39)), min_size=1, max_size=50))
def test_each_component_is_labeled_with_smallest_node(pairs):
    expected = np.arange(40)
    for pair in pairs:
        low, high = sorted(expected[list(pair)])
        expected[expected == high] = low
    np.testing.assert_array_equal(find_components(40, np.array(pairs).T), expected)
