"""Builds the data of one run from a source: the splits, the imbalanced subset, the holdout, and their digests."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.errors import InputError
from ..utils.files import expand_user
from ..utils.text import format_list
from .custom.labels import validate_class_spellings
from .images.decoding import PreprocessingConfig
from .images.image_files import ImageFiles, can_fit_in_memory
from .images.read_errors import ReadErrorCollector
from .options import DataOptions
from .sources import SOURCES, Statistics
from .splits import Split, Splits
from .splitting.relations import attach_group_ids, find_relations
from .splitting.seen import SeenImages
from .splitting.splitter import SplitResult, SplitRules, Splitter
from .splitting.summary import Overlap
from .subsets import hash_subset

STATISTICS_SAMPLE_SIZE = 1000  # images, if the training split is streamed from disk


@dataclass(frozen=True, eq=False)
class Data:
    """The images of a run. Every split is sorted by class, and keeps the source's order within a class."""

    train: Split
    test: Split
    val: Split | None
    class_names: list[str]
    class_counts: list[int]
    subset_hash: str
    default_statistics: Statistics | None = None
    preprocessing: PreprocessingConfig = field(default_factory=PreprocessingConfig)
    summary: str = ""  # one line: the origin of the test images, and the images that were grouped or excluded
    overlaps: Sequence[Overlap] = ()
    # Under cross-validation, the fold of each training image, or -1 if it is never scored. `test` then contains the
    # training images that have a fold, so an image may be scored only by the model that excluded its fold.
    folds: np.ndarray | None = None
    source_summary: dict[str, object] = field(default_factory=dict)  # what was read, as `--dry-run` shows it
    grouped_by: str = ""  # as in `Splits`
    is_split_by_content: bool = False  # False if the source provides the test split, or it was sampled by position

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "test": self.test} | ({} if self.val is None else {"val": self.val})

    @cached_property
    def digest(self) -> str:
        """A hash of the class names, images and labels in use, independent of their paths."""
        digest = hashlib.sha256(json.dumps(self.class_names).encode())
        for split in self.splits.values():
            digest.update(str(split.images.shape).encode())
            digest.update(self._get_image_fingerprint(split))
            if self.preprocessing.crop and split.fingerprints:  # training also sees the pixels outside the central crop
                digest.update(split.fingerprints.pixel_keys.astype("<u8").tobytes())
            digest.update(split.labels.astype("<i8").tobytes())
        if self.folds is not None:
            digest.update(self.folds.astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def digests(self) -> dict[str, str]:
        """`digest`, and for streamed images a hash of the file keys, which cover every byte of an uncompressed file."""
        file_keys = [
            split.fingerprints.file_keys.astype("<u8").tobytes()
            for split in self.splits.values()
            if isinstance(split.images, ImageFiles) and split.fingerprints
        ]
        if not file_keys:
            return {"data": self.digest}
        return {"data": self.digest, "image files": hashlib.sha256(b"".join(file_keys)).hexdigest()[:16]}

    def matches(self, stored_digests: Mapping[str, str]) -> bool:
        """Return whether this is the data of a run that recorded `stored_digests`."""
        return all(stored_digests.get(key, digest) == digest for key, digest in self.digests.items())

    def compute_statistics(self) -> Statistics:
        """Return the mean and standard deviation of each channel, on a scale of 0 to 1."""
        if self.default_statistics:
            return self.default_statistics
        images = self.train.images
        if isinstance(images, ImageFiles):
            images = images.take(slice(None, None, math.ceil(len(images) / STATISTICS_SAMPLE_SIZE))).decode()
        return _compute_channel_statistics(images)

    def _get_image_fingerprint(self, split: Split) -> bytes | memoryview:
        if not isinstance(split.images, ImageFiles):
            return split.images.data
        if self.is_split_by_content and split.fingerprints:  # the file keys are at hand, so no file is opened again
            return split.fingerprints.file_keys.astype("<u8").tobytes() + self.preprocessing.fingerprint
        return split.images.fingerprint


def load_data(
    name: str,
    root: str | Path = "data",
    imbalance: str | None = None,
    factor: float = 100,
    subset_seed: int = 0,
    holdout: float = 0,
    size: int | None = None,
    *,
    seen: SeenImages | None = None,
    rules: SplitRules = SplitRules(),  # noqa: B008
    **keys: Any,
) -> Data:
    """Read the source `name`, split it and sample its subset. The arguments are the keys of a config's `data` section.

    `DataOptions` lists the other `keys`. No image in `seen` becomes a test or validation image.
    """
    if name not in SOURCES:
        raise InputError(f"Unknown data source {name!r}; choose from {', '.join(SOURCES)}.")
    source, root, options = SOURCES[name], expand_user(root), DataOptions(**keys)
    source_splits = source.read_splits(root, size, options)
    class_names = source_splits.class_names
    if len(class_names) < 2:
        raise InputError(f"Classification needs at least two classes, but {root} has only: {format_list(class_names)}.")
    _count_classes(source_splits.train.labels, class_names, f"Add images for them to {root}, or remove these classes.")
    if holdout and source_splits.val is not None and source_splits.test is not None:
        raise InputError(f"{root} has a validation split of its own, so it needs no holdout. Set holdout to 0.")

    imbalance = imbalance or source.imbalance
    splitter = Splitter(source_splits, imbalance, factor, subset_seed, holdout, options, seen or SeenImages(), rules)
    is_by_position = source.public or not options.strict
    if is_by_position:
        result = splitter.split_by_position()
    else:
        validate_class_spellings(class_names, root)
        result = splitter.split_by_content()
    causes = [f"factor ({factor:g})"] if imbalance != "none" else []
    causes += [f"holdout ({holdout:g})"] if holdout else []
    class_counts = _count_classes(result.train.labels, class_names, f"Choose a milder {' or '.join(causes)}.")

    train, test, val = prepare_splits(
        result.train, result.test, result.val, result.folds, finds_groups=not (is_by_position or rules.verifies_copies)
    )
    return Data(
        train=train,
        test=test,
        val=val,
        class_names=class_names,
        class_counts=class_counts,
        subset_hash=hash_subset(result.train_indices),
        default_statistics=source.statistics,
        preprocessing=train.preprocessing,
        summary=_summarize_splits(source_splits, result, name if source.public else str(root), holdout),
        overlaps=result.overlaps,
        folds=result.folds,
        source_summary=source_splits.source_summary,
        grouped_by=source_splits.grouped_by,
        is_split_by_content=not is_by_position and source_splits.test is None and source_splits.val is None,
    )


def prepare_splits(
    train: Split, test: Split | None, val: Split | None, folds: np.ndarray | None, finds_groups: bool
) -> tuple[Split, Split, Split | None]:
    """Apply `decode_or_verify` to a run's splits, and set `overlaps_train`. With `folds`, `test` is taken from `train`.

    With `finds_groups`, the group IDs are computed here, because the splits were made without them or by other rules.
    """
    candidates = {"train": train, "test": test if folds is None else None, "val": val}
    names, splits = zip(*((name, split) for name, split in candidates.items() if split is not None), strict=True)
    grouped = attach_group_ids(splits, find_relations(splits).group_ids) if finds_groups else splits
    train, *scored_splits = decode_or_verify(grouped)
    scored = {name: _mark_overlap(split, train) for name, split in zip(names[1:], scored_splits, strict=True)}
    return train, scored["test"] if folds is None else train.take(np.flatnonzero(folds >= 0)), scored.get("val")


def decode_or_verify(splits: Sequence[Split]) -> Sequence[Split]:
    """Decode the image files if all of them fit in memory. Otherwise verify them, and leave them on disk."""
    files = [split.images for split in splits if isinstance(split.images, ImageFiles)]
    if not files:
        return splits
    fits_in_memory, errors, prepared = can_fit_in_memory(files), ReadErrorCollector(), []
    for images, split in zip(files, splits, strict=True):
        with errors:
            if not fits_in_memory and split.fingerprints is None:  # `scan_splits` has verified the others
                images.check(len(images) / sum(map(len, files)))
            prepared.append(replace(split, images=images.decode()) if fits_in_memory else split)
    errors.raise_if_any()
    return prepared


def _mark_overlap(split: Split, train: Split) -> Split:
    if split.group_ids is None or train.group_ids is None:
        return split
    mask = np.isin(split.group_ids, train.group_ids)
    return replace(split, overlaps_train=mask if mask.any() else None)


def _summarize_splits(source_splits: Splits, result: SplitResult, source_name: str, holdout: float) -> str:
    origins = [
        source_splits.origins.get(name, f"the {name} split of {source_name}")
        for name, split in {"test": source_splits.test, "val": source_splits.val}.items()
        if split is not None
    ]
    train_origin = source_splits.origins.get("train", source_name)
    sampled_splits = {}
    if result.folds is not None:
        sentence = _summarize_folds(source_splits.class_names, result.train.labels, result.folds, train_origin)
    elif origins:
        sentence = f"Testing on {len(result.test):,} images: {origins[0]}."
    else:
        sentence = f"Testing on {len(result.test):,} images: 20% of each class in {train_origin}."
        sampled_splits["test"] = result.test
    if result.val is not None:
        sentence += f" Validating on {len(result.val):,}: {'a holdout' if holdout else origins[1]}."
        if holdout:
            sampled_splits["validation"] = result.val

    messages = [sentence, *result.messages, *source_splits.notes]
    if result.train.preprocessing.ignores_alpha:
        messages.append("The alpha band of these images holds data, not transparency, so only their colors are read.")
    for name, split in sampled_splits.items():
        if missing_labels := np.setdiff1d(np.arange(len(source_splits.class_names)), split.labels).tolist():
            missing_classes = format_list([source_splits.class_names[label] for label in missing_labels])
            messages.append(f"These classes are too small for a {name} image: {missing_classes}.")
    return " ".join(messages)


def _summarize_folds(class_names: list[str], labels: np.ndarray, folds: np.ndarray, origin: str) -> str:
    sentence = (
        f"Testing on {np.sum(folds >= 0):,} images: {origin}, cross-validated in {folds.max() + 1} folds. "
        "The saved model is trained on all of them."
    )
    pair_labels, pair_folds = np.unique(np.stack([labels, folds]), axis=1)
    single_fold_labels = pair_labels[(np.bincount(pair_labels)[pair_labels] == 1) & (pair_folds >= 0)]
    if unscored_labels := np.setdiff1d(labels, labels[folds >= 0]).tolist():
        names = format_list([class_names[label] for label in unscored_labels])
        sentence += f" These classes have no independent image to test on, and are left out of the scores: {names}."
    if single_fold_labels.size:
        names = format_list([class_names[label] for label in single_fold_labels])
        sentence += f" These classes lie in one fold, whose model has never seen them, so they score near 0: {names}."
    return sentence


def _count_classes(labels: np.ndarray, class_names: list[str], recovery_hint: str) -> list[int]:
    counts = np.bincount(labels, minlength=len(class_names))
    if empty_classes := [class_names[label] for label in np.flatnonzero(counts == 0)]:
        raise InputError(f"These classes have no training images: {format_list(empty_classes)}. {recovery_hint}")
    return counts.tolist()


def _compute_channel_statistics(images: np.ndarray) -> Statistics:
    """Use histograms, which are independent of the images' order and need no floating-point copy of them."""
    pixels = images.reshape(-1, 3)
    histograms = np.zeros((3, 256), dtype=np.int64)
    for chunk in np.array_split(pixels, len(pixels) // 2**18 + 1):
        histograms += [np.bincount(channel, minlength=256) for channel in chunk.T]
    frequencies, levels = histograms / len(pixels), np.arange(256) / 255
    mean = (frequencies * levels).sum(axis=1)
    std = np.sqrt((frequencies * (levels - mean[:, None]) ** 2).sum(axis=1))
    # The lower bound prevents a result by zero for a constant channel.
    return tuple(mean.tolist()), tuple(np.maximum(std, 1 / 255).tolist())
