"""The fingerprints of the images that a network's weights were trained on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..images.image_files import ImageFiles
from ..splits import Split
from .fingerprints import THUMBNAIL_SIZE, compute_array_keys, compute_key
from .near_duplicates import match_references
from .relations import concatenate_fingerprints
from .scan import scan_splits


@dataclass(frozen=True, eq=False)
class SeenImages:
    """Instances with the same images are equal, so they can be part of a cache key."""

    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # file keys and pixel keys, sorted
    thumbnail_keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # pixel keys, sorted
    thumbnails: np.ndarray = field(default_factory=lambda: np.empty((0, THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8))

    @classmethod
    def from_split(cls, split: Split) -> "SeenImages":
        """Arrays without fingerprints, such as CIFAR's, are recorded by their pixel keys alone."""
        if split.fingerprints is None and split.paths is not None:
            files = ImageFiles(split.paths, split.images.shape[1])
            (split,) = scan_splits([Split(files, split.labels)], files.preprocessing)
        if (rows := split.fingerprints) is None:
            return cls(np.unique(compute_array_keys(np.asarray(split.images))))
        decoded = rows[rows.has_thumbnail]
        return cls.union([cls(np.r_[rows.file_keys, rows.pixel_keys], decoded.pixel_keys, decoded.thumbnails)])

    @classmethod
    def union(cls, parts: Iterable["SeenImages"]) -> "SeenImages":
        arrays = ((part.keys, part.thumbnail_keys, part.thumbnails) for part in [cls(), *parts])
        keys, thumbnail_keys, thumbnails = map(np.concatenate, zip(*arrays, strict=True))
        thumbnail_keys, first = np.unique(thumbnail_keys, return_index=True)
        return cls(np.unique(keys), thumbnail_keys, thumbnails[first])

    def __hash__(self) -> int:
        return self._key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SeenImages) and self._key == other._key

    def match_images(self, splits: Sequence[Split], verifies_copies: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the images of scanned `splits` that have a copy, and a copy or near duplicate, in this set.

        Matches within `splits` are left to `find_relations`, so that a run on its parent's data gets the same splits.
        """
        rows, labels = concatenate_fingerprints(splits)
        is_exact = np.isin(rows.file_keys, self.keys) | np.isin(rows.pixel_keys, self.keys)
        references = self.thumbnails[~np.isin(self.thumbnail_keys, rows.pixel_keys)]
        is_copy, is_near = match_references(rows.thumbnails, labels, references, verifies_copies)
        return is_exact | (is_copy & verifies_copies), is_exact | is_near

    @cached_property
    def _key(self) -> int:
        return compute_key(self.keys.tobytes())
