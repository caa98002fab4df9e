"""Per-image predictions, and the file that stores them. This module does not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from .errors import UserError
from .files import write_atomically

PREDICTIONS_FILE = "predictions.safetensors"
SPLITS = ("test", "val")

# Limits on images × classes per split. Above them, only the TOP_K probabilities of each image are kept.
MAX_PROBABILITIES_IN_MEMORY = 2**26  # 268 MB, enough for ImageNet's 50,000 images and 1,000 classes
MAX_PROBABILITIES_IN_FILE = 5_000_000  # 20 MB
TOP_K = 5


@dataclass(frozen=True)
class Predictions:
    """The predictions for N images and C classes. The field names are also the keys in `PREDICTIONS_FILE`.

    A classifier without probabilities leaves the four probability fields None.
    """

    labels: np.ndarray  # (N,) true classes
    predicted: np.ndarray  # (N,) predicted classes
    probabilities: np.ndarray | None = None  # (N, C), rows sum to 1; None above the size limits
    label_probabilities: np.ndarray | None = None  # (N,) probability of the true class
    top_classes: np.ndarray | None = None  # (N, TOP_K) in order of descending probability
    top_probabilities: np.ndarray | None = None  # (N, TOP_K)
    group_ids: np.ndarray | None = None  # (N,) equal for related images; None if all images are independent
    overlaps_train: np.ndarray | None = None  # (N,) whether it is related to a training image; None if no image is

    @property
    def confidences(self) -> np.ndarray | None:
        """The maximum probability of each image, of shape (N,)."""
        return None if self.top_probabilities is None else self.top_probabilities[:, 0]

    def with_groups(self, group_ids: np.ndarray | None, overlaps_train: np.ndarray | None) -> Self:
        """Return a copy with these fields of the predicted `Split`. The groups are renumbered from 0."""
        if group_ids is not None:
            unique_ids, group_indices = np.unique(group_ids, return_inverse=True)
            group_ids = group_indices if len(unique_ids) < len(group_ids) else None
        has_overlap = overlaps_train is not None and overlaps_train.any()
        return replace(self, group_ids=group_ids, overlaps_train=overlaps_train if has_overlap else None)

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the fields that are not None, by name."""
        return {name: array for name, array in vars(self).items() if array is not None}

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts` along the image axis. A field is None if it is None in any part."""
        names = set.intersection(*(set(part.get_arrays()) for part in parts))
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})


def should_keep_probabilities(image_count: int, class_count: int, max_values: int) -> bool:
    """Return whether to keep the full probability matrix. With few classes, the top k would be about as large."""
    return image_count * class_count <= max_values or class_count <= 2 * TOP_K


def write_predictions(directory: Path, predictions_by_split: Mapping[str, Predictions]) -> None:
    tensors: dict[str, np.ndarray] = {}
    for split, predictions in predictions_by_split.items():
        if predictions.probabilities is not None:
            image_count, class_count = predictions.probabilities.shape
            if not should_keep_probabilities(image_count, class_count, MAX_PROBABILITIES_IN_FILE):
                predictions = replace(predictions, probabilities=None)
        for name, array in predictions.get_arrays().items():
            tensors[f"{split}_{name}"] = np.ascontiguousarray(array)
    write_atomically(directory / PREDICTIONS_FILE, save(tensors))


def read_predictions(directory: str | Path) -> dict[str, Predictions]:
    """Return the predictions of a run or refit by split (`test`, optionally `val`), or {} if it has no such file."""
    path = Path(directory, PREDICTIONS_FILE)
    try:
        arrays_by_split: dict[str, dict[str, np.ndarray]] = {}
        for key, array in load_file(path).items():
            split, _, name = key.partition("_")
            arrays_by_split.setdefault(split, {})[name] = array
        return {split: Predictions(**arrays_by_split[split]) for split in SPLITS if split in arrays_by_split}
    except FileNotFoundError:
        return {}
    except (SafetensorError, OSError, TypeError) as error:
        raise UserError(f"{path} is corrupt ({error}).") from error
