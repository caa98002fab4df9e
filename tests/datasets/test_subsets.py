"""Tests of subsets and holdouts, against known values and a reference implementation of the papers' procedure."""

import hashlib
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longtail.datasets.subsets import (
    compute_reverse_ranks,
    compute_subset_counts,
    count_holdout_images,
    draw_subset,
    hash_subset,
)

fast_settings = settings(derandomize=True, max_examples=50, deadline=None)
class_sizes = st.lists(st.integers(1, 40), min_size=2, max_size=8)


def make_shuffled_labels(sizes):
    return np.random.RandomState(1).permutation(np.repeat(np.arange(len(sizes)), sizes))


def shuffle_like_reference(labels, seed):
    rng, classes = np.random.RandomState(seed), []
    for label in np.unique(labels):
        indices = np.where(labels == label)[0]
        rng.shuffle(indices)
        classes.append(indices.tolist())
    return classes


@pytest.mark.parametrize(
    ("imbalance", "factor", "cifar10", "cifar100"),
    [
        ("exp", 200, 11203, 9502),
        ("exp", 100, 12406, 10847),
        ("exp", 50, 13996, 12608),
        ("exp", 20, 17023, 15907),
        ("exp", 10, 20431, 19573),
        ("step", 100, 25250, 25250),
        ("step", 10, 27500, 27500),
        ("exp", 1, 50000, 50000),
        ("none", 100, 50000, 50000),
    ],
)
def test_subset_sizes_match_papers(imbalance, factor, cifar10, cifar100):
    for factor_or_inverse in (factor, 1 / factor):
        assert sum(compute_subset_counts(5000, 10, imbalance, factor_or_inverse)) == cifar10
        assert sum(compute_subset_counts(500, 100, imbalance, factor_or_inverse)) == cifar100


def test_class_counts_match_known_values():
    assert compute_subset_counts(5000, 10, "exp", 100) == [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]
    assert compute_subset_counts(50, 5, "step", 2.5) == [50, 50, 20, 20, 20]


@pytest.mark.parametrize(
    ("classes", "imbalance", "factor", "expected"),
    [
        (10, "exp", 200, "a914f1a37196e5ab"),
        (10, "exp", 100, "e1e05ffa1e637d93"),
        (10, "exp", 50, "e5efe6f77b544d26"),
        (10, "exp", 20, "3c9ec63394eb5ac5"),
        (10, "exp", 10, "d8809d677a874cda"),
        (10, "step", 100, "4333c2f10e6311e3"),
        (10, "step", 10, "648f2881fd461d31"),
        (100, "exp", 200, "6a0ab36f523bcd45"),
        (100, "exp", 100, "82ee4efff55d0e5c"),
        (100, "exp", 50, "2d08b7b61f749c6f"),
        (100, "exp", 20, "560050de0b16dfe2"),
        (100, "exp", 10, "b3b306c8824fe4de"),
        (100, "step", 100, "132b154fb45010b6"),
        (100, "step", 10, "0ac6bf06fcfaefff"),
    ],
)
def test_subset_hashes_match_reference_code(classes, imbalance, factor, expected):
    """The hashes are from Cao et al.'s code, run on the labels 0, 1, ..., C − 1, 0, 1, ... instead of CIFAR's."""
    indices = draw_subset(np.arange(50000) % classes, classes, imbalance, factor, 0, np.zeros(50000, bool))
    assert hash_subset(indices) == expected


def test_hash_uses_sorted_int64_indices():
    assert hash_subset(np.array([7, 2], dtype=np.int32)) == hashlib.sha256(struct.pack("<2q", 2, 7)).hexdigest()[:16]


@pytest.mark.slow
@fast_settings
@given(class_sizes, st.sampled_from(["exp", "step", "none"]), st.floats(1, 50), st.integers(0, 9), st.integers(0, 5))
def test_subset_is_prefix_and_holdout_is_suffix_of_each_shuffle(sizes, imbalance, factor, seed, holdout):
    labels = make_shuffled_labels(sizes)
    is_held_out = compute_reverse_ranks(labels, len(sizes), seed) < holdout
    indices = draw_subset(labels, len(sizes), imbalance, factor, seed, is_held_out)
    expected_indices, expected_held_out = [], []
    counts = compute_subset_counts(max(sizes), len(sizes), imbalance, factor)
    for shuffle, count in zip(shuffle_like_reference(labels, seed), counts, strict=True):
        end = shuffle[::-1][:holdout]
        expected_held_out += sorted(end)
        expected_indices += sorted(set(shuffle[:count]) - set(end))
    assert indices.tolist() == expected_indices
    assert np.flatnonzero(is_held_out).tolist() == sorted(expected_held_out)


@pytest.mark.parametrize(
    ("size", "holdout", "count"), [(100, 0.29, 29), (19, 0.1, 1), (9, 0.1, 1), (1, 0.1, 0), (50, 1.0, 1)]
)
def test_holdout_count(size, holdout, count):
    assert count_holdout_images(size, holdout) == count


@pytest.mark.parametrize("holdout", [-1, -0.5, 2.5, float("nan"), float("inf")])
def test_invalid_holdout_raises(holdout):
    with pytest.raises(ValueError, match="holdout must be"):
        count_holdout_images(100, holdout)


@pytest.mark.parametrize("factor", [0, -3, float("nan"), float("inf")])
def test_invalid_factor_raises(factor):
    with pytest.raises(ValueError, match="positive number"):
        compute_subset_counts(100, 3, "exp", factor)
