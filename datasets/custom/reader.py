"""Builds the manifest of a `folder` or `list` source, validates it, and converts it to `Splits`."""

import os
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...utils.errors import InputError
from ...utils.text import format_list
from ..images.decoding import scan_directory
from ..images.image_files import ImageFiles
from ..options import DataOptions
from ..splits import Splits, build_splits
from .directories import add_directory, find_annotation_list, find_directories
from .json_tables import JSON_SUFFIXES
from .levels import assign_groups, assign_splits
from .lists import TEXT_SUFFIXES, add_list, find_lists
from .manifest import Manifest
from .paths import resolve_key_path
from .split_names import has_evaluation_hint
from .validation import validate_manifest

MAX_COMPARED_LISTS = 5  # each may cost a scan of all images
_LIST_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES)


def read_directories(root: Path, size: int, options: DataOptions = DataOptions()) -> Splits:  # noqa: B008
    """Read `root`, which contains the class directories, or train/ and the directories of the other splits."""
    configured = _resolve_configured_splits(root, options)
    discovered, unused_names = find_directories(root, configured.values(), options)
    manifest = Manifest(input_directories=[root])
    add_directory(manifest, discovered.pop("train"), "train", options, configured.values())
    if options.strict and options.class_level == "auto":
        _reject_contradicting_lists(manifest, Path(manifest.origins["train"]))
    _add_evaluation_splits(manifest, discovered, configured, unused_names, options)
    return _build_source_splits(manifest, size, options)


def read_lists(root: Path, size: int, options: DataOptions = DataOptions()) -> Splits:  # noqa: B008
    """Read `root`, which is a list or a directory with lists."""
    discovered = find_lists(root, options)
    path, manifest = discovered.pop("train"), Manifest()
    configured = _resolve_configured_splits(path.parent, options)
    add_list(manifest, path, "train", options)
    if "train" not in manifest.origins:
        if not (options.named_list_only and manifest.origins):
            raise InputError(f"{path} has no train rows. Check data.exclude, or set data.split_column=none.")
        split = "test" if "test" in manifest.origins else "val"
        manifest.origins = dict.fromkeys(["train", "test"], manifest.origins[split])
        manifest.entries = [replace(e, split=name) for e in manifest.get_entries(split) for name in manifest.origins]
    if split := next((split for split in configured if split in manifest.origins), ""):
        raise InputError(f"{path} marks rows as {split}, and data.{split} is set too. Use only one of the two.")
    discovered = {split: path for split, path in discovered.items() if split not in manifest.origins}
    _add_evaluation_splits(manifest, discovered, configured, [], options)
    return _build_source_splits(manifest, size, options)


def _reject_contradicting_lists(manifest: Manifest, directory: Path) -> None:
    """Reject class directories such as part1/ and part2/, most of which a list beside them divides by its labels."""
    files = (entry for entry in scan_directory(directory) if entry.name.lower().endswith(_LIST_SUFFIXES))
    # Reading a list may scan all images again, so skip files that are too small to list them.
    names = [entry.name for entry in files if entry.is_file() and entry.stat().st_size >= len(manifest.entries)]
    classes = {entry.path: entry.label for entry in manifest.entries} if names else {}
    for name in sorted(names)[:MAX_COMPARED_LISTS]:
        listed = Manifest()
        with suppress(InputError, OSError):  # the file is no list of these images
            add_list(listed, directory / name, "train", DataOptions(split_column="none"))
        pair_counts = Counter((classes[entry.path], entry.label) for entry in listed.entries if entry.path in classes)
        majority_counts = {class_name: count for (class_name, _), count in reversed(pair_counts.most_common())}
        labels = {label for _, label in pair_counts}
        # Nearly distinct values are captions or identifiers, and a few deviations are corrections.
        if sum(majority_counts.values()) < 0.8 * pair_counts.total() and len(labels) <= pair_counts.total() / 2:
            raise InputError(
                f"The directories in {directory} and the {listed.label_source} of {name} could both be the classes. "
                f"Set data.class_level={manifest.class_level}, or data.name=list data.root={directory / name}."
            )


def _resolve_configured_splits(base_directory: Path, options: DataOptions) -> dict[str, Path]:
    values = {"val": options.val, "test": options.test}
    return {split: resolve_key_path(value, split, base_directory) for split, value in values.items() if value}


def _add_evaluation_splits(
    manifest: Manifest,
    discovered: dict[str, Path],
    configured: dict[str, Path],
    unused: list[str],
    options: DataOptions,
) -> None:
    for split, path in (discovered | configured).items():
        if not path.is_dir():
            add_list(manifest, path, split, options)
        elif list_path := find_annotation_list(path):
            layout = DataOptions(images="images", path_column="1", label_column="2", exclude=options.exclude)
            add_list(manifest, list_path, split, layout)
        else:
            add_directory(manifest, path, split, options)
        if split in configured and split not in manifest.origins:
            raise InputError(f"data.{split} is {path}, but its images have no labels.")
    unused += [path.name for split, path in discovered.items() if split in configured]
    used_lists = {Path(path).absolute() for path in manifest.unused_columns}
    for entry in scan_directory(manifest.input_directories[0].absolute()):
        is_list = entry.name.lower().endswith((*_LIST_SUFFIXES, ".xls", ".xlsx"))
        if is_list and has_evaluation_hint(Path(entry).stem) and Path(entry) not in used_lists:
            unused.append(entry.name)
    if unused and not options.named_list_only:
        manifest.notes.append(f"Not used: {format_list(sorted(unused), 5)} (data.test or data.val can name a split).")


def _build_source_splits(manifest: Manifest, size: int, options: DataOptions) -> Splits:
    if options.strict and len(manifest.origins) == 1 and options.split_column != "none":
        assign_splits(manifest)
    validate_manifest(manifest, options)
    manifest.sort_entries()
    with nullcontext() if options.strict else suppress(InputError):
        assign_groups(manifest, options.group_level, options.group_column == "auto" and not manifest.group_sources)
    entries = {split: manifest.get_entries(split) for split in manifest.origins}
    images = {s: (ImageFiles([e.path for e in rows], size), [e.label for e in rows]) for s, rows in entries.items()}
    splits = build_splits(images, manifest.declared_classes)
    for split, rows in entries.items():
        groups = np.fromiter((entry.groups for entry in rows), object, len(rows))
        splits = replace(splits, **{split: replace(getattr(splits, split), groups=groups)})
    summary, grouped_by = _summarize_manifest(manifest, splits.class_names), " or ".join(manifest.group_sources)
    return replace(
        splits, origins=manifest.origins, grouped_by=grouped_by, notes=manifest.notes, source_summary=summary
    )


def _summarize_manifest(manifest: Manifest, class_names: list[str]) -> dict[str, Any]:
    """`unused_files` is a function, because only `--dry-run` needs the additional scan."""
    class_counts = Counter(entry.label for entry in manifest.entries)
    split_counts = Counter(entry.split for entry in manifest.entries)
    group_names = {name for entry in manifest.entries for name in entry.groups}
    used_paths = [*(entry.path for entry in manifest.entries), *manifest.unused_columns]
    return {
        "classes": {name: class_counts[name] for name in class_names},
        "classes_from": manifest.label_source,
        "splits": {
            split: {"images": split_counts[split], "from": origin} for split, origin in manifest.origins.items()
        },
        "groups": {"count": len(group_names), "from": manifest.group_sources},
        "unused_columns": {path: names for path, names in manifest.unused_columns.items() if names},
        "unused_files": partial(_list_unused_files, manifest.input_directories, used_paths),
    }


def _list_unused_files(directories: list[Path], used_paths: list[str]) -> list[str]:
    """Return the other files below `directories`. A subdirectory without any used file stands for its content."""
    used, roots = set(map(os.path.abspath, used_paths)), {Path(os.path.normpath(x.absolute())) for x in directories}
    ancestors = {path for name in set(map(os.path.dirname, used)) for path in (Path(name), *Path(name).parents)}
    scanned = roots | {path for path in ancestors if not roots.isdisjoint(path.parents)}
    used.update(map(str, scanned))
    entries = (entry for path in scanned for entry in scan_directory(path) if entry.path not in used)
    return sorted(entry.path + os.sep * entry.is_dir() for entry in entries)
