"""Finds the directory of each split, and adds the images of its class directories to a manifest."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

from ...utils.errors import InputError
from ...utils.text import format_list
from ..images.decoding import iter_image_paths, scan_directory
from ..options import DataOptions
from .manifest import Entry, Manifest, assign_levels, build_path_filter
from .split_names import SPLIT_BY_ALIAS, SPLIT_PATTERNS, has_evaluation_hint, has_training_hint, parse_split_name
from .tables import is_image_name

MAX_NON_SPLIT_DIRECTORIES = 2  # beside more, directories such as toy_train and blood_test are classes
_UNLABELED_NAMES = {"images", "imgs", "unknown", "unlabeled", "unlabelled"}  # as in Tiny ImageNet's test/images/


def find_directories(root: Path, reserved: Collection[Path], options: DataOptions) -> tuple[dict[str, Path], list[str]]:
    """Return the directory of each split, and the names of other directories with images. Skip those in `reserved`."""
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a directory. Set data.root to the parent of the class directories.")
    is_included = build_path_filter(options.exclude, root)
    names = [path.name for path in _list_subdirectories(root, reserved) if is_included(path.name)]
    splits = {name: split for name in names if (split := SPLIT_BY_ALIAS.get(name.lower()))}
    if options.strict and "train" not in splits.values():
        splits = _match_affixed_splits(root, names, bool(reserved)) or splits
        if not splits and options.class_level == "auto":
            _reject_split_like_classes(root, names)
    directories = {split: root / name for name, split in splits.items()}
    if duplicated := [split for name, split in splits.items() if directories[split].name != name]:
        matches = format_list([name for name in splits if splits[name] == duplicated[0]])
        raise InputError(f"{root} has several {duplicated[0]} directories: {matches}. Remove one with data.exclude.")
    if splits and "train" not in directories:
        raise InputError(f"{root} has {min(splits)}/ but no train/. Put the training classes in train/.")
    # Among vehicles, `train` is a class.
    if not splits or (len(splits) == 1 < len(names) and not _list_subdirectories(directories["train"])):
        return {"train": root}, []
    unused = [name for name in names if name not in splits and any(iter_image_paths(root / name))]
    if len(splits) == 1 and unused and not reserved:
        raise InputError(
            f"{root} has no val/ or test/, but images in: {format_list(unused)}. Set data.test to that directory, "
            f"or set data.root={directories['train']} to sample a test split."
        )
    return directories, unused


def _match_affixed_splits(root: Path, names: list[str], has_reserved: bool) -> dict[str, str]:
    """Return the split of names such as seg_train and seg_test, unless they are classes such as toy_train."""
    splits = {name: split for name in names if (split := parse_split_name(name))}
    training_name = next((name for name in splits if splits[name] == "train"), None)
    if training_name is None or (set(splits.values()) == {"train"} and not has_reserved):
        return {}
    has_equal_affixes = len({re.sub("|".join(SPLIT_PATTERNS.values()), "", name.lower()) for name in names}) == 1
    has_classes = len(names) <= len(splits) + MAX_NON_SPLIT_DIRECTORIES and _has_only_directories(root / training_name)
    return splits if has_equal_affixes or has_classes else {}


def _reject_split_like_classes(root: Path, names: list[str]) -> None:
    training = [name for name in names if has_training_hint(name) and _has_only_directories(root / name)]
    evaluation = [name for name in names if has_evaluation_hint(name) and name not in training]
    if training and evaluation and len(names) <= len(training) + len(evaluation) + MAX_NON_SPLIT_DIRECTORIES:
        raise InputError(
            f"The directories {training[0]} and {evaluation[0]} in {root} look like splits. If they are, set "
            f"data.root={root / training[0]} data.test={root / evaluation[0]}. If they are classes, data.class_level=1."
        )


def add_directory(
    manifest: Manifest, directory: Path, split: str, options: DataOptions, reserved: Collection[Path] = ()
) -> None:
    """Add the images below `directory`, labeled by their directory at the class level. Skip an unlabeled split."""
    classes, base = manifest.get_training_classes(), directory.absolute()
    is_included = build_path_filter(options.exclude, manifest.input_directories[0])
    manifest.input_directories.append(directory)
    # Extracting an archive often doubles a directory, as in seg_train/seg_train/CLASS.
    is_doubled = _list_subdirectories(base) == [base / directory.name] and directory.name not in classes
    if is_doubled and not _list_images(base) and _list_subdirectories(base / directory.name):
        base /= directory.name
    paths = {path.name: list(iter_image_paths(path)) for path in _list_subdirectories(base, reserved)}
    all_paths = [*_list_images(base), *(path for members in paths.values() for path in members)]
    entries = [Entry(path, "", split) for path in filter(is_included, all_paths)]
    if not entries:
        raise InputError(f"{base} holds no images. They belong in one directory per class, as in {base}/CLASS/1.jpg.")
    assign_levels(entries, base)
    level = 1 if options.class_level == "auto" else int(options.class_level)
    if options.class_level == "auto" and options.group_level == 1:
        level = 2
    for entry in entries:
        entry.label = entry.levels[level - 1] if len(entry.levels) >= level else ""
    labels = {entry.label for entry in entries}
    if (
        classes
        and labels.isdisjoint(classes)
        and {x.lower() for x in labels} <= {"", base.name.lower(), *_UNLABELED_NAMES}
    ):
        manifest.notes.append(f"Skipped the {split} split: {directory} has no labels.")
        return
    if "" in labels:
        raise InputError(
            f"{min(entry.path for entry in entries if not entry.label)} has no class directory at level {level} below "
            f"{base}. Move it, or remove it with data.exclude. For labels in a list, set data.name=list data.root=LIST."
        )
    manifest.entries += entries
    manifest.origins[split] = str(directory)
    if split == "train":
        empty_names = [name for name in paths if level == 1 and not paths[name] and is_included(str(base / name))]
        manifest.declared_classes = [unicodedata.normalize("NFC", name) for name in empty_names]
        manifest.class_level, manifest.label_source = level, f"directory level {level}"


def find_annotation_list(directory: Path) -> Path | None:
    """Return the list that labels `directory`/images/, such as Tiny ImageNet's val/val_annotations.txt."""
    path = directory / f"{directory.name}_annotations.txt"
    return path if path.is_file() and _list_subdirectories(directory) == [directory / "images"] else None


def _has_only_directories(directory: Path) -> bool:
    return bool(_list_subdirectories(directory)) and not _list_images(directory)


def _list_images(directory: Path) -> list[str]:
    return [entry.path for entry in scan_directory(directory) if is_image_name(entry.name) and not entry.is_dir()]


def _list_subdirectories(directory: Path, reserved: Collection[Path] = ()) -> list[Path]:
    paths = sorted(directory / entry.name for entry in scan_directory(directory) if entry.is_dir())
    return [path for path in paths if not any(map(path.samefile, reserved))]
