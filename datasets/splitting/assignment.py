"""Assigns whole groups of images to a test split, a holdout or folds, stratified by class.

Groups are visited in an order that their own keys determine, so adding an image reassigns hardly any other.
"""

from collections.abc import Sequence

import numpy as np


def compute_ranks(group_ids: np.ndarray, seed: int) -> np.ndarray:
    """Return a pseudorandom number that depends only on the group ID and `seed` (the finalizer of SplitMix64)."""
    ranks = group_ids.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        ranks = (ranks ^ (ranks >> np.uint64(shift))) * np.uint64(factor)
    return ranks ^ (ranks >> np.uint64(31))


def sample_groups(
    labels: np.ndarray, group_ids: np.ndarray, ranks: np.ndarray, target_counts: Sequence[int], is_excluded: np.ndarray
) -> np.ndarray:
    """Return a mask of about `target_counts[j]` images of each class j, in groups without an excluded image.

    Every class keeps an unselected image. A class with a positive target gets at least one group, if that is possible.
    """
    max_counts = np.bincount(labels, minlength=len(target_counts)) - 1
    mask = ~np.isin(group_ids, group_ids[is_excluded])
    mask[mask.copy()] = _select_groups(labels[mask], group_ids[mask], ranks[mask], target_counts, max_counts, True)
    return mask


def count_groups_per_class(labels: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    class_count = labels.max() + 1
    return np.bincount(np.unique(np.unique(group_ids, return_inverse=True)[1] * class_count + labels) % class_count)


def assign_folds(labels: np.ndarray, group_ids: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each image's fold. No fold is empty, so `fold_count` must not exceed the number of groups."""
    ranks, sizes = compute_ranks(group_ids, seed), np.bincount(labels)
    max_counts = sizes - (count_groups_per_class(labels, group_ids) > 1)  # no fold may contain an entire class
    # Each class has its own rounding offset, since otherwise all small classes would fill the same folds.
    offsets = np.arange(len(sizes)) * 0.6180339887 % 1
    folds = np.full(len(labels), fold_count - 1)
    for fold in range(fold_count - 1):
        rest = np.flatnonzero(folds == fold_count - 1)
        assigned_counts = sizes - np.bincount(labels[rest], minlength=len(sizes))
        targets = (((fold + 1) * sizes / fold_count + offsets).astype(int) - assigned_counts).tolist()
        folds[rest[_select_groups(labels[rest], group_ids[rest], ranks[rest], targets, max_counts, False)]] = fold
    first = np.unique(group_ids, return_index=True)[1]
    for empty_fold in np.setdiff1d(np.arange(fold_count), folds):
        donors = first[folds[first] == np.bincount(folds[first]).argmax()]
        folds[group_ids == group_ids[donors[ranks[donors].argmin()]]] = empty_fold
    return folds


def _select_groups(
    labels: np.ndarray,
    group_ids: np.ndarray,
    ranks: np.ndarray,
    targets: Sequence[int],
    max_counts: np.ndarray,
    covers_classes: bool,
) -> np.ndarray:
    """Greedily select each group that brings its classes closer to `targets`, and none of them beyond `max_counts`."""
    order = np.argsort(ranks, kind="stable")
    _, first, groups = np.unique(group_ids[order], return_index=True, return_inverse=True)
    # Groups that contain a rare class come first, because larger classes can compensate for their other images.
    min_class_sizes = np.full(len(first), max_counts.max(initial=0))
    np.minimum.at(min_class_sizes, groups, max_counts[labels[order]])
    positions = np.empty(len(labels), dtype=np.int64)  # of each image's group in the visiting order
    positions[order] = np.argsort(np.lexsort((first, np.frexp(min_class_sizes)[1])))[groups]
    # A cell is the intersection of a group and a class.
    cell_ids, cell_sizes = np.unique(positions * len(targets) + labels, return_counts=True)
    cell_positions, cell_labels = np.divmod(cell_ids, len(targets))
    bounds = np.searchsorted(cell_positions, np.arange(len(first) + 1)).tolist()
    cells = list(zip(cell_labels.tolist(), cell_sizes.tolist(), strict=True))
    counts, is_selected = [0] * len(targets), np.zeros(len(first), dtype=bool)

    def select_group(position: int) -> None:
        group = cells[bounds[position] : bounds[position + 1]]
        if all(counts[label] + size <= max_counts[label] for label, size in group):
            is_selected[position] = True
            for label, size in group:
                counts[label] += size

    def compute_gains(position: int) -> list[float]:
        """Return the decrease in each class's squared error, relative to its target."""
        group = cells[bounds[position] : bounds[position + 1]]
        return [size * (2 * (targets[label] - counts[label]) - size) / max(targets[label], 1) for label, size in group]

    for position in range(len(first)):
        if min(compute_gains(position)) > 0:
            select_group(position)
    # A multi-class group may overshoot one class's target, and still reduce the total error.
    for position in np.flatnonzero(~is_selected & (np.diff(bounds) > 1))[::-1].tolist():
        if sum(compute_gains(position)) > 0:
            select_group(position)
    if covers_classes:  # an empty class gets its smallest group
        missing = np.flatnonzero(((np.array(counts) == 0) & (np.array(targets) > 0))[cell_labels])
        for cell in missing[np.argsort(np.bincount(positions)[cell_positions[missing]], kind="stable")]:
            if not counts[cell_labels[cell]]:
                select_group(cell_positions[cell])
    return is_selected[positions]
