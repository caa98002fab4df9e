"""Selects the training, validation and test images of a run."""

from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import numpy as np

from ...utils.errors import InputError
from ...utils.text import format_list
from ..images.image_files import detect_data_in_alpha
from ..options import DataOptions
from ..splits import Split, Splits
from ..subsets import compute_reverse_ranks, count_holdout_images, count_test_images, draw_subset
from . import summary
from .assignment import assign_folds, compute_ranks, count_groups_per_class, sample_groups
from .relations import attach_group_ids, find_relations
from .scan import scan_splits
from .seen import SeenImages


class SplitRules(NamedTuple):
    """The rules that a stored run may predate. The defaults are those of a new run."""

    verifies_copies: bool = True  # find rotated and cropped copies, and treat verified copies like exact ones
    skips_single_group_classes: bool = True  # under cross-validation
    detects_data_in_alpha: bool = True


@dataclass
class SplitResult:
    """The splits of a run, each sorted by class."""

    train: Split
    test: Split
    val: Split | None
    train_indices: np.ndarray  # among the images that the subset was drawn from
    messages: list[str] = field(default_factory=list)
    overlaps: list[summary.Overlap] = field(default_factory=list)
    folds: np.ndarray | None = None  # as in `Data`


@dataclass(frozen=True)
class Splitter:
    source: Splits
    imbalance: str
    factor: float
    seed: int
    holdout: float
    options: DataOptions
    seen: SeenImages
    rules: SplitRules

    def split_by_position(self) -> SplitResult:
        """Split without reading any image, as for published datasets."""
        train, predefined = self.source.train, self._get_predefined_splits()
        if (test := predefined.get("test")) is None:
            counts = np.array(list(map(count_test_images, self._count_images(train.labels))))
            is_test = self._rank_by_position(train.labels) < counts[train.labels]
            train, test = train.sort_by_class(~is_test), train.sort_by_class(is_test)
        counts = np.array(
            [count_holdout_images(n, self.holdout, self.options.strict) for n in self._count_images(train.labels)]
        )
        is_val = self._rank_by_position(train.labels) < counts[train.labels]
        selected = self._draw_subset(train.labels, is_val)
        val = train.sort_by_class(is_val) if self.holdout else predefined.get("val")
        return SplitResult(train.take(selected), test, val, selected)

    def split_by_content(self) -> SplitResult:
        """Keep related images in one split, and score no image in `seen`."""
        predefined = self._get_predefined_splits()
        return self._filter_predefined_splits(predefined) if predefined else self._sample_splits()

    def _sample_splits(self) -> SplitResult:
        (pool,) = self._scan_splits([self.source.train])
        relations = find_relations([pool], self.rules.verifies_copies)
        labels, group_ids = pool.labels, relations.group_ids
        (pool,) = attach_group_ids([pool], group_ids)
        _, is_seen = self.seen.match_images([pool], self.rules.verifies_copies)
        ranks = compute_ranks(group_ids, self.seed)
        test_counts = [0 if self.options.folds else count_test_images(size) for size in self._count_images(labels)]
        is_test = sample_groups(labels, group_ids, ranks, test_counts, is_seen)
        if not (is_test.any() or self.options.folds):
            self._reject_empty_split("test", labels, is_seen)

        rest = np.flatnonzero(~is_test)
        # The holdout comes from the other end of the order, so a change in the test split does not shift it.
        is_val = self._sample_holdout(labels[rest], group_ids[rest], ~ranks[rest], is_seen[rest])
        selected = self._draw_subset(labels[rest], is_val)
        train, val = pool.take(rest[selected]), pool.take(rest[is_val]).sort_by_class() if self.holdout else None
        messages = summary.describe_groups(relations, self.source.grouped_by, is_seen)
        messages += summary.describe_partial_scan([pool])
        if not self.options.folds:
            return SplitResult(train, pool.sort_by_class(is_test), val, selected, messages)
        folds = self._assign_folds(train.labels, group_ids[rest[selected]], is_seen[rest[selected]])
        return SplitResult(train, train.take(np.flatnonzero(folds >= 0)), val, selected, messages, folds=folds)

    def _filter_predefined_splits(self, predefined: dict[str, Split]) -> SplitResult:
        train = self.source.train
        # Without a holdout the subset is known in advance, and the other images need not be read.
        drawn = np.arange(len(train)) if self.holdout else self._draw_subset(train.labels, np.zeros(len(train), bool))
        scanned = self._scan_splits([train.take(drawn), *predefined.values()])
        relations = find_relations(scanned, self.rules.verifies_copies)
        splits = dict(zip(["train", *predefined], attach_group_ids(scanned, relations.group_ids), strict=True))
        train, size, copy_ids = splits["train"], len(drawn), relations.copy_ids
        # If all images are one placeholder, as in a test of a source, none can leak.
        drops_copies = self.options.duplicates == "drop" and bool(copy_ids.any())
        is_dropped = np.isin(copy_ids[:size], copy_ids[size:]) & drops_copies
        is_seen_copy, is_seen = self.seen.match_images(scanned, self.rules.verifies_copies)

        selected, messages = np.arange(size), []
        if self.holdout:
            # Ranks by content are stable when images are added. An imbalanced subset uses the shuffle's end last.
            is_by_content = train.paths is not None and self.imbalance == "none"
            group_ids = relations.group_ids[:size]
            ranks = compute_ranks(group_ids, self.seed) if is_by_content else self._rank_by_position(train.labels)
            is_val = self._sample_holdout(train.labels, group_ids, ranks, is_seen[:size] | is_dropped)
            selected = self._draw_subset(train.labels, is_val)
            messages += summary.describe_groups(relations, self.source.grouped_by, is_seen[:size])
        overlaps = summary.find_overlaps(splits, selected, relations, drops_copies)
        messages += summary.describe_overlaps(overlaps, self.source.grouped_by)
        if labels := np.setdiff1d(train.labels[selected], train.labels[selected[~is_dropped[selected]]]).tolist():
            raise InputError(
                "Every training image of these classes is also a test or validation image: "
                f"{format_list([self.source.class_names[label] for label in labels])}. Add other training images, "
                "or set data.duplicates=keep to test on training images."
            )
        selected = selected[~is_dropped[selected]]

        for name in predefined:
            is_leaked = np.isin(copy_ids[size : (size := size + len(splits[name]))], copy_ids[is_seen_copy])
            if drops_copies and is_leaked.all():
                raise InputError(
                    f"The weights that this run learns from were trained on all its {name} images. "
                    "Test on other images, or set data.duplicates=keep to score them anyway."
                )
            if drops_copies and is_leaked.any():
                messages.append(f"Left out {is_leaked.sum():,} {name} images that a parent run was trained on.")
                splits[name] = splits[name].sort_by_class(~is_leaked)
        val = train.sort_by_class(is_val) if self.holdout else splits.get("val")
        messages += summary.describe_partial_scan(scanned)
        return SplitResult(train.take(selected), splits["test"], val, drawn[selected], messages, overlaps)

    def _sample_holdout(
        self, labels: np.ndarray, group_ids: np.ndarray, ranks: np.ndarray, is_excluded: np.ndarray
    ) -> np.ndarray:
        if not self.holdout:
            return np.zeros(len(labels), dtype=bool)
        sizes = self._count_images(labels)
        counts = [count_holdout_images(size, self.holdout) for size in sizes]
        if names := [name for label, name in enumerate(self.source.class_names) if counts[label] == sizes[label]]:
            raise InputError(
                f"These classes have no training images: {format_list(names)}. "
                f"Choose a milder holdout ({self.holdout:g}), or a fraction such as 0.1."
            )
        if not (is_val := sample_groups(labels, group_ids, ranks, counts, is_excluded)).any():
            self._reject_empty_split("validate", labels, is_excluded)
        return is_val

    def _assign_folds(self, labels: np.ndarray, group_ids: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
        """Return at most one fold per group. A group that must train every fold's model gets the fold -1."""
        is_single_group = count_groups_per_class(labels, group_ids)[labels] == 1
        is_scored = ~np.isin(group_ids, group_ids[is_seen | (is_single_group & self.rules.skips_single_group_classes)])
        fold_count = min(self.options.folds, len(np.unique(group_ids[is_scored])))
        if fold_count < 2 or is_single_group.all():
            self._reject_empty_split("test", labels, is_seen)
        folds = np.full(len(labels), -1)
        folds[is_scored] = assign_folds(labels[is_scored], group_ids[is_scored], fold_count, self.seed)
        return folds

    def _reject_empty_split(self, purpose: str, labels: np.ndarray, is_seen: np.ndarray) -> NoReturn:
        cause, hint = "The images of each class are all related to each other", "Add images of other subjects."
        if np.bincount(labels).max() == 1:
            cause, hint = "Every class has a single image", "Check the labels."
        elif is_seen.any():
            cause = "The weights that this run learns from were trained on its images"
            hint = "Add new images, or train the parent run with the same data keys as this one."
        elif self.source.grouped_by:
            hint = f"They are grouped by {self.source.grouped_by}. If that is wrong, set data.group_column=none."
        raise InputError(f"{cause}, which leaves none to {purpose} on. {hint}")

    def _scan_splits(self, splits: list[Split]) -> list[Split]:
        paths = splits[0].paths
        ignores_alpha = self.rules.detects_data_in_alpha and paths is not None and detect_data_in_alpha(paths)
        return scan_splits(splits, self.options.preprocessing._replace(ignores_alpha=ignores_alpha), finds_levels=True)

    def _get_predefined_splits(self) -> dict[str, Split]:
        """Return the source's splits by name. Without a test split, its validation split is the test split."""
        splits = [split.sort_by_class() for split in (self.source.test, self.source.val) if split is not None]
        return dict(zip(("test", "val"), splits, strict=False))

    def _count_images(self, labels: np.ndarray) -> list[int]:
        return np.bincount(labels, minlength=len(self.source.class_names)).tolist()

    def _rank_by_position(self, labels: np.ndarray) -> np.ndarray:
        return compute_reverse_ranks(labels, len(self.source.class_names), self.seed)

    def _draw_subset(self, labels: np.ndarray, is_val: np.ndarray) -> np.ndarray:
        return draw_subset(labels, len(self.source.class_names), self.imbalance, self.factor, self.seed, is_val)
