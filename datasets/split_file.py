"""split.csv: the path, class, split, fold and group of each image of a run.

It is the authority for a stored run. Restoring a run's data from it involves neither the readers nor the splitting
heuristics, so a change to those does not change the run.
"""

import csv
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..storage.run_directory import encode_csv
from ..utils.files import write_atomically
from ..utils.text import escape_csv
from .data import Data, prepare_splits
from .images.decoding import PreprocessingConfig, get_natural_sort_key
from .images.image_files import ImageFiles
from .splits import Split, build_splits
from .splitting.scan import scan_splits
from .subsets import hash_subset

NO_FOLD = -1


class SplitRow(NamedTuple):
    """Under cross-validation an image with a fold has the split `test`, although the saved model trains on it too."""

    path: str
    class_name: str
    split: str
    fold: int = NO_FOLD
    group_id: int | None = None  # equal for related images, and None if the run did not record its groups


def list_split_rows(data: Data) -> list[SplitRow]:
    """Return one row per image, or [] if the source has no image files."""
    if data.train.paths is None:
        return []
    splits = {name: data.splits[name] for name in ("train", "val", "test") if name in data.splits}
    folds = {name: np.full(len(split), NO_FOLD) for name, split in splits.items()}
    if data.folds is not None:
        folds["train"], folds["test"] = data.folds, data.folds[data.folds != NO_FOLD]
    # Numbering the groups in the order of their IDs keeps that order, which seeded resampling may depend on.
    all_group_ids = [split.group_ids for split in splits.values() if split.group_ids is not None]
    distinct_ids = np.unique(np.concatenate(all_group_ids or [np.empty(0)]))
    rows = []
    for name, split in splits.items():
        assert split.paths is not None
        numbers = (
            [None] * len(split) if split.group_ids is None else distinct_ids.searchsorted(split.group_ids).tolist()
        )
        rows += [
            SplitRow(path, data.class_names[label], name, fold, number)
            for path, label, fold, number in zip(split.paths, split.labels, folds[name].tolist(), numbers, strict=True)
            if name != "train" or fold == NO_FOLD
        ]
    return rows


def write_split_file(path: Path, rows: list[SplitRow]) -> None:
    """Write the columns `fold` and `group` only if some row has a value in them."""
    columns: dict[str, list[object]] = {
        "path": [escape_csv(row.path) for row in rows],
        "class": [escape_csv(row.class_name) for row in rows],
        "split": [row.split for row in rows],
        "fold": [None if row.fold == NO_FOLD else row.fold for row in rows],
        "group": [row.group_id for row in rows],
    }
    columns = {name: values for name, values in columns.items() if any(value is not None for value in values)}
    write_atomically(path, encode_csv([list(columns), *zip(*columns.values(), strict=True)]))


def read_split_file(path: Path) -> list[SplitRow]:
    text = path.read_bytes().decode("utf-8-sig", "surrogateescape")
    return [
        SplitRow(
            _unescape_csv(row["path"]),
            _unescape_csv(row["class"]),
            row["split"],
            int(row.get("fold") or NO_FOLD),
            int(row["group"]) if row.get("group") else None,
        )
        for row in csv.DictReader(io.StringIO(text, newline=""), restval="")
    ]


def has_group_column(path: Path) -> bool:
    with path.open("rb") as file:
        return b"group" in file.readline()


def relocate_rows(rows: list[SplitRow], root: Path, is_same_root: bool) -> Iterator[list[SplitRow]]:
    """Yield `rows` with the paths that they would have under `root`, for each reading in which all files exist.

    The original root is some ancestor of the paths. It was not necessarily stored as an absolute path.
    """
    if is_same_root and all(Path(row.path).exists() for row in rows):
        yield rows
    directory = root.absolute() if root.is_dir() else root.absolute().parent
    common_path = Path(os.path.commonpath([row.path for row in rows]))
    for old_directory in (common_path, *common_path.parents):
        if is_same_root and old_directory == directory:
            continue
        if all((directory / os.path.relpath(row.path, old_directory)).exists() for row in rows):
            yield [row._replace(path=str(directory / os.path.relpath(row.path, old_directory))) for row in rows]


def restore_data(
    rows: list[SplitRow],
    size: int,
    preprocessing: PreprocessingConfig,
    stored_digests: Mapping[str, str],
    origin: Path,
    declared_groups: Mapping[str, tuple[str, ...]],
) -> Data | None:
    """Load the images of `rows`. Return None if they are not those of a run that recorded `stored_digests`.

    If `rows` lack group IDs, those are computed from the images and from `declared_groups`, by normalized path.
    """
    rows_by_split: dict[str, list[SplitRow]] = {"train": []}
    for row in rows:
        rows_by_split.setdefault("train" if row.fold != NO_FOLD else row.split, []).append(row)
    named_images = {
        name: (ImageFiles([row.path for row in split_rows], size), [row.class_name for row in split_rows])
        for name, split_rows in rows_by_split.items()
    }
    source_splits = build_splits(named_images)
    has_group_ids = all(row.group_id is not None for row in rows)
    splits: dict[str, Split] = {}
    for name, split_rows in rows_by_split.items():
        groups = np.fromiter((declared_groups.get(os.path.normpath(row.path), ()) for row in split_rows), object)
        group_ids = np.array([row.group_id for row in split_rows]) if has_group_ids else None
        splits[name] = replace(getattr(source_splits, name), groups=groups, group_ids=group_ids)
    folds = None
    if any(row.fold != NO_FOLD for row in rows):  # the file lists images without a fold first, so restore the order
        train, train_rows = splits["train"], rows_by_split["train"]
        order = sorted(range(len(train)), key=lambda i: (train.labels[i], get_natural_sort_key(train_rows[i].path)))
        splits["train"], folds = train.take(np.array(order)), np.array([train_rows[i].fold for i in order])

    splits = dict(zip(splits, scan_splits(list(splits.values()), preprocessing), strict=True))
    train, test, val = prepare_splits(splits["train"], splits.get("test"), splits.get("val"), folds, not has_group_ids)
    data = Data(
        train=train,
        test=test,
        val=val,
        class_names=source_splits.class_names,
        class_counts=np.bincount(train.labels).tolist(),
        subset_hash=hash_subset(np.arange(len(train))),
        preprocessing=preprocessing,
        summary=f"Testing on {len(test):,} images: the test split in {origin}.",
        folds=folds,
    )
    # The file does not say how the split was made, which affects the digest of streamed images.
    candidates = data, replace(data, is_split_by_content=True)
    return next((candidate for candidate in candidates if candidate.matches(stored_digests)), None)


def is_valid_split_of(stored: Data, current: Data, allows_unread_files: bool) -> bool:
    """Return whether `stored` has the labelled files of `current`, and respects the source's splits and groups.

    With `allows_unread_files`, `stored` may have further files, which exist but which the reader now skips.
    """
    stored_rows, current_rows = ({row.path: row for row in list_split_rows(data)} for data in (stored, current))
    excluded_copies = {overlap.training_image for overlap in current.overlaps}
    if not current_rows.keys() <= stored_rows.keys():
        return False
    if not (allows_unread_files or stored_rows.keys() <= current_rows.keys() | excluded_copies):
        return False
    if any(row.class_name != stored_rows[path].class_name for path, row in current_rows.items()):
        return False
    if not current.is_split_by_content:
        return all((row.split == "test") == (stored_rows[path].split == "test") for path, row in current_rows.items())
    partition_by_group: dict[str, tuple[str, int]] = {}
    for split in current.splits.values():
        if split.paths is not None and split.groups is not None:
            for path, groups in zip(split.paths, split.groups, strict=True):
                partition = stored_rows[path].split, stored_rows[path].fold
                if any(partition_by_group.setdefault(group, partition) != partition for group in groups):
                    return False
    return True


def _unescape_csv(field: str) -> str:
    return field[1:] if field.startswith("'") and escape_csv(field[1:]) == field else field
