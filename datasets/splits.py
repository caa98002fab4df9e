"""The return type of a data source: labeled images in up to three splits, and the class names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..utils.errors import InputError
from ..utils.text import format_list
from .images.decoding import PreprocessingConfig
from .images.image_files import ImageFiles
from .splitting.fingerprints import Fingerprints


@dataclass(frozen=True, eq=False)
class Split:
    """uint8 images of shape (N, H, W, 3), in memory or on disk, and their int64 labels of shape (N,).

    `paths`, `groups`, `fingerprints`, `group_ids` and `overlaps_train` have one entry per image, or are None.
    """

    images: np.ndarray | ImageFiles
    labels: np.ndarray
    paths: np.ndarray | None = None  # absolute paths, retained after the files are decoded
    groups: np.ndarray | None = None  # tuples of user-defined group names, such as a patient ID
    fingerprints: Fingerprints | None = None
    group_ids: np.ndarray | None = None  # integers, equal for related images
    overlaps_train: np.ndarray | None = None  # bool: this test or val image is related to a training image
    preprocessing: PreprocessingConfig = field(default_factory=PreprocessingConfig)  # how the files were decoded

    def __post_init__(self) -> None:
        if isinstance(self.images, ImageFiles):
            object.__setattr__(self, "preprocessing", self.images.preprocessing)
            if self.paths is None:
                object.__setattr__(self, "paths", self.images.paths)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray) -> "Split":
        """Return the subset at `indices`. Images in memory are returned as one contiguous, writable array."""
        images = self.images
        if isinstance(images, ImageFiles):
            images = images.take(indices)
        elif not (images.flags.c_contiguous and images.flags.writeable and np.array_equal(indices, range(len(self)))):
            images = np.ascontiguousarray(images[indices])
        return Split(
            images,
            self.labels[indices],
            paths=None if self.paths is None else self.paths[indices],
            groups=None if self.groups is None else self.groups[indices],
            fingerprints=self.fingerprints and self.fingerprints[indices],
            group_ids=None if self.group_ids is None else self.group_ids[indices],
            overlaps_train=None if self.overlaps_train is None else self.overlaps_train[indices],
            preprocessing=self.preprocessing,
        )

    def sort_by_class(self, mask: np.ndarray | None = None) -> "Split":
        """Return all images, or those selected by the boolean `mask`, stably sorted by label."""
        order = np.argsort(self.labels, kind="stable")
        return self.take(order if mask is None else order[mask[order]])


@dataclass(frozen=True, eq=False)
class Splits:
    """A full dataset, before any subset is drawn. Label j is the class `class_names[j]`."""

    class_names: list[str]
    train: Split
    val: Split | None = None
    test: Split | None = None
    origins: Mapping[str, str] = field(default_factory=dict)  # by split name: its source directory, list or rows
    grouped_by: str = ""  # what `Split.groups` contains, such as "patient_id"
    notes: Sequence[str] = ()  # messages about files that were found but not used
    source_summary: dict[str, object] = field(default_factory=dict)  # what was read, as `--dry-run` shows it


def build_splits(
    labeled_images: Mapping[str, tuple[np.ndarray | ImageFiles, Sequence[str]]], declared_classes: Iterable[str] = ()
) -> Splits:
    """Build `Splits` from a mapping of "train", and optionally "val" and "test", to (images, class name per image).

    The classes are those of the training images plus `declared_classes`. They are sorted by name, or numerically if
    all are non-negative integers, so that the directories 2 and 10 get the same labels as the numbers in an array.
    """
    class_names = sorted({*labeled_images["train"][1], *declared_classes})
    if all(re.fullmatch("[0-9]{1,18}", name) for name in class_names):
        class_names.sort(key=int)
    label_by_name = {name: label for label, name in enumerate(class_names)}
    splits = {}
    for split_name, (images, image_classes) in labeled_images.items():
        if unknown_classes := sorted(set(image_classes) - label_by_name.keys()):
            raise InputError(
                f"The {split_name} split has classes with no training images: {format_list(unknown_classes)}. "
                f"Add training images for them, or remove them from {split_name}."
            )
        splits[split_name] = Split(images, np.array([label_by_name[name] for name in image_classes], dtype=np.int64))
    return Splits(class_names, splits["train"], splits.get("val"), splits.get("test"))
