"""Groups the images that are copies, near duplicates, or members of one declared group. Each relation is transitive."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..splits import Split
from .fingerprints import Fingerprints, compute_key
from .near_duplicates import find_components, find_near_duplicates


class Relations(NamedTuple):
    """One ID per image for each relation. Each relation includes the preceding ones."""

    copy_ids: np.ndarray  # the same file or pixels, or a verified copy
    near_duplicate_ids: np.ndarray
    group_ids: np.ndarray  # uint64 keys that depend neither on file names nor on other groups


def find_relations(splits: Sequence[Split], verifies_copies: bool = True) -> Relations:
    """Return the relations among the images of scanned `splits`. Without `verifies_copies`, copies must be exact."""
    fingerprints, labels = concatenate_fingerprints(splits)
    count, indices = len(labels), np.arange(len(labels))
    exact_pairs = np.hstack(
        [_find_equal_key_pairs(indices, keys) for keys in (fingerprints.file_keys, fingerprints.pixel_keys)]
    )
    # Ordering the distinct images by key makes the search independent of file names.
    searched = np.flatnonzero(fingerprints.has_thumbnail)
    searched = searched[np.unique(fingerprints.pixel_keys[searched], return_index=True)[1]]
    pairs, is_copy = find_near_duplicates(fingerprints.thumbnails[searched], labels[searched], verifies_copies)
    copy_ids = find_components(count, np.hstack([exact_pairs, searched[pairs[:, is_copy & verifies_copies]]]))
    near_pairs = np.hstack([exact_pairs, searched[pairs]])

    groups = [names for split in splits for names in ([()] * len(split) if split.groups is None else split.groups)]
    members = np.array([index for index, names in enumerate(groups) for _ in names], dtype=int)
    key_by_name = {name: compute_key(name.encode(errors="replace")) for name in set().union(*groups)}
    name_keys = np.array([key_by_name[name] for names in groups for name in names], dtype=np.uint64)
    components = find_components(count, np.hstack([near_pairs, _find_equal_key_pairs(members, name_keys)]))
    # A declared group takes its key from its name, so that it stays in its split when it gains an image.
    keys = np.full(count, np.iinfo(np.uint64).max, dtype=np.uint64)
    is_undeclared = ~np.isin(components, components[members])
    np.minimum.at(keys, components[is_undeclared], fingerprints.file_keys[is_undeclared])
    np.minimum.at(keys, components[members], name_keys)
    return Relations(copy_ids, find_components(count, near_pairs), keys[components])


def attach_group_ids(splits: Sequence[Split], group_ids: np.ndarray) -> list[Split]:
    """Distribute `group_ids`, which has one entry per image of all `splits`."""
    parts = np.split(group_ids, np.cumsum([len(split) for split in splits])[:-1])
    return [replace(split, group_ids=part) for split, part in zip(splits, parts, strict=True)]


def concatenate_fingerprints(splits: Sequence[Split]) -> tuple[Fingerprints, np.ndarray]:
    """Return the fingerprints and the labels of all images of scanned `splits`."""
    parts = [split.fingerprints for split in splits if split.fingerprints]
    labels = np.concatenate([split.labels for split in splits])
    return parts[0] if len(parts) == 1 else Fingerprints.concatenate(parts), labels


def _find_equal_key_pairs(indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return pairs (2, N) of each index and the first index with the same key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([indices, indices[first[inverse]]])
