"""Describes which images were grouped or excluded, and where predefined splits overlap."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...utils.text import format_list
from ..splits import Split
from .relations import Relations

_OVERLAP_MESSAGES = {
    "copy, left out": "Left out {} training images that are copies of test or validation images ({}).",
    "copy": "Kept {} training images that are copies of test or validation images ({}).",
    "near-identical": "Kept {} test or validation images that are near duplicates of training images ({}).",
    "same group": "Kept {} test or validation images that share their {group} with training images ({}).",
}


class Overlap(NamedTuple):
    """A row of overlap.csv: an image of a predefined test or validation split that is related to a training image."""

    image: str
    split: str
    relation: str
    training_image: str


def find_overlaps(
    splits: Mapping[str, Split], selected: np.ndarray, relations: Relations, drops: bool
) -> list[Overlap]:
    """Return the copies of each scored image among the `selected` training images, or else one related image."""
    split_names = np.repeat(list(splits), list(map(len, splits.values())))
    names = [f"{name}[{i}]" if s.paths is None else s.paths[i] for name, s in splits.items() for i in range(len(s))]
    scored = np.flatnonzero(split_names != "train")
    copies, originals = _match_ids(relations.copy_ids, selected, scored)
    matches = {"copy, left out" if drops else "copy": (originals, copies)}
    if drops:
        selected = np.setdiff1d(selected, copies)
    else:
        scored = scored[~np.isin(relations.copy_ids[scored], relations.copy_ids[copies])]
    for relation, ids in {"near-identical": relations.near_duplicate_ids, "same group": relations.group_ids}.items():
        matches[relation] = _match_ids(ids, scored, selected)
        scored = np.setdiff1d(scored, matches[relation][0])
    return [
        Overlap(names[index], str(split_names[index]), relation, names[train_index])
        for relation, pairs in matches.items()
        for index, train_index in zip(*pairs, strict=True)
    ]


def describe_overlaps(overlaps: Sequence[Overlap], grouped_by: str) -> list[str]:
    messages = []
    for relation, template in _OVERLAP_MESSAGES.items():
        rows = [row for row in overlaps if row.relation == relation]
        if names := [row.training_image if relation.startswith("copy") else row.image for row in rows]:
            messages.append(template.format(f"{len(names):,}", format_list(names, 3), group=grouped_by or "group"))
    return messages


def describe_groups(relations: Relations, grouped_by: str, is_seen: np.ndarray) -> list[str]:
    """Describe the groups among the first `len(is_seen)` images, and the images that a parent run was trained on."""
    sizes = [np.unique(ids[: len(is_seen)], return_counts=True)[1] for ids in relations]
    counts, group_sizes = [len(is_seen), *map(len, sizes)], sizes[-1][sizes[-1] > 1]
    names = "copies", "near duplicates", f"the same {grouped_by}"
    messages = []
    if causes := ", ".join(name for index, name in enumerate(names) if counts[index + 1] < counts[index]):
        messages.append(
            f"Kept {group_sizes.sum():,} related images together, in {len(group_sizes):,} groups ({causes})."
        )
    if is_seen.any():
        messages.append(f"Kept {is_seen.sum():,} images that a parent run was trained on out of the scores.")
    return messages


def describe_partial_scan(splits: Sequence[Split]) -> list[str]:
    is_scanned = np.concatenate([split.fingerprints.has_thumbnail for split in splits if split.fingerprints])
    message = (
        f"This large dataset was checked only in part: all {len(is_scanned):,} files for exact copies, "
        f"but only {is_scanned.sum():,} images, of the rarest classes, for near duplicates."
    )
    return [] if is_scanned.all() else [message]


def _match_ids(ids: np.ndarray, queries: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in `queries` that share their ID with an index in `targets`, and one such index for each."""
    values, first = np.unique(ids[targets], return_index=True)
    matches = queries[np.isin(ids[queries], values)]
    return matches, targets[first[np.searchsorted(values, ids[matches])]]
