"""The `npz` source: one file in MedMNIST's layout, with train_images, train_labels, and test_* or val_* or both."""

import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from ..utils.errors import InputError
from ..utils.text import format_list
from .splits import Splits, build_splits

MAX_BYTES = 32 * 2**30


def read_npz(root: Path) -> Splits:
    """Read the file `root`. The class names are the distinct training labels, in ascending order."""
    if not root.is_file():
        raise FileNotFoundError(f"{root} is not a file. Set data.root to an .npz file.")
    if not zipfile.is_zipfile(root):
        raise InputError(f"{root} is not an .npz file, or is truncated. Write it with numpy.savez.")
    try:
        with zipfile.ZipFile(root) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"the arrays exceed {MAX_BYTES // 2**30} GiB. Use image files, which can be streamed.")
        with root.open("rb") as stream, NpzFile(stream, allow_pickle=False) as file:
            evaluation_splits = [name for name in ("val", "test") if {f"{name}_images", f"{name}_labels"} & set(file)]
            splits = {name: _read_split(file, name) for name in ["train", *(evaluation_splits or ["test"])]}
            unused_arrays = sorted(set(file) - {f"{name}_{part}" for name in splits for part in ("images", "labels")})
    except (ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{root}: {error}") from error
    sizes = {name: images.shape[1:3] for name, (images, _) in splits.items()}
    if len(set(sizes.values())) > 1:
        raise InputError(f"{root}: the images of the splits differ in size: {sizes}. Resize them to the same size.")
    source_splits = build_splits(splits)
    class_counts = Counter(label for _, labels in splits.values() for label in labels)
    summary: dict[str, object] = {
        "classes": {name: class_counts[name] for name in source_splits.class_names},
        "classes_from": "array train_labels",
        "splits": {name: {"images": len(labels), "from": f"{name}_images"} for name, (_, labels) in splits.items()},
        "unused_arrays": unused_arrays,
    }
    return replace(source_splits, source_summary=summary)


def _read_split(file: NpzFile, name: str) -> tuple[np.ndarray, list[str]]:
    images = _read_images(file, f"{name}_images")
    # -1 is a class only in a dataset labeled -1 and +1. Otherwise it means "unlabeled".
    is_signed = set(np.unique(_read_array(file, "train_labels")).tolist()) == {-1, 1}
    labels = _read_labels(file, f"{name}_labels", min_label=-1 if is_signed else 0)
    if len(images) != len(labels):
        raise InputError(f"{name}_images has {len(images)} images, but {name}_labels has {len(labels)} labels.")
    return images, labels


def _read_images(file: NpzFile, key: str) -> np.ndarray:
    images = _read_array(file, key)
    if images.dtype != np.uint8:
        raise InputError(f"{key} is {images.dtype}. Scale the images to 0..255 and save them as uint8.")
    if not (images.ndim == 3 or (images.ndim == 4 and images.shape[3] in (1, 3))):
        raise InputError(f"{key} has shape {images.shape}. Save it as (N, H, W) or (N, H, W, 3), channels last.")
    if images.size == 0:
        raise InputError(f"{key} is empty, with shape {images.shape}. Every split in the file must contain images.")
    if images.ndim == 3:
        images = images[..., None]
    return np.broadcast_to(images, (*images.shape[:3], 3))


def _read_labels(file: NpzFile, key: str, min_label: int) -> list[str]:
    labels = _read_array(file, key)
    if labels.ndim == 0 or labels.shape[1:] not in ((), (1,)):
        raise InputError(
            f"{key} has shape {labels.shape}. Save one label per image, as (N,) or (N, 1); "
            "multi-label data is not supported."
        )
    labels = labels.ravel()
    if labels.dtype.kind == "U":
        return labels.tolist()
    if labels.dtype.kind not in "biuf":
        raise InputError(f"{key} is {labels.dtype}. Save the labels as integers.")
    is_invalid = ~np.isfinite(labels) | (labels < min_label) | (labels != np.floor(labels))
    if is_invalid.any():
        index = is_invalid.argmax()
        raise InputError(f"{key}[{index}] is {labels[index]}. Labels must be non-negative integers.")
    return [str(int(label)) for label in labels.tolist()]


def _read_array(file: NpzFile, key: str) -> np.ndarray:
    if key not in file:
        raise InputError(f"there is no array {key}. The file has: {format_list(list(file)) or 'no arrays'}.")
    try:
        return np.asarray(file[key])
    except Exception as error:  # zipfile, zlib and NumPy each raise different exception types for corrupt data.
        if "allow_pickle" in str(error):
            raise InputError(
                f"{key} contains Python objects, which are never unpickled. Save it with a numeric or string dtype."
            ) from error
        raise InputError(f"{key} is corrupt ({error}). Save the file again.") from error
