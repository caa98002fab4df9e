"""Finds the list of each split, and adds the rows of a list to a manifest."""

import re
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path

from ...utils.errors import InputError
from ...utils.text import escape_csv, format_list
from ..images.decoding import scan_directory
from ..options import DataOptions
from . import columns
from .json_tables import JSON_SUFFIXES, parse_json_table
from .labels import find_missing_labels
from .manifest import Entry, Manifest, assign_levels, build_path_filter
from .paths import resolve_image_paths, resolve_key_path
from .split_names import SPLIT_PATTERNS, parse_split_name
from .tables import Table, normalize_name, parse_table, read_text

TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
_ANY_STEM = "(?!readme|license).*"
_TRAINING_STEM = re.compile(r"(?i)(.*[^a-z])?(training|train|trainval)([^a-z].*)?")


def find_lists(root: Path, options: DataOptions) -> dict[str, Path]:
    """Return the list of each split. Their paths differ in the split's name, in the file name or its directory's."""
    if not root.exists():
        raise FileNotFoundError(f"There is no {root}. Set data.root to a list, or to the directory with train.txt.")
    if options.named_list_only and not root.is_dir():
        return {"train": root}
    path = _find_training_list(root) if root.is_dir() else root
    lists, directory = {"train": path}, path.absolute().parent
    suffixes = JSON_SUFFIXES if path.suffix.lower() in JSON_SUFFIXES else TEXT_SUFFIXES
    match = _TRAINING_STEM.fullmatch(path.stem)
    prefix, alias, suffix = map(re.escape, match.groups("") if match else (path.stem, "", ""))
    for split in ("val", "test"):
        # A trainval list includes the rows of val.txt.
        if getattr(options, split) or (alias.lower() == "trainval" and (split == "val" or not options.strict)):
            continue
        stem = f"{prefix}({SPLIT_PATTERNS[split]})" if match else prefix
        searches = [([path.parent], stem + suffix), ([path.parent], stem)] if match else []  # train_100 may use test
        if options.strict and parse_split_name(directory.name) == "train":
            siblings = _find_split_directories(directory.parent, split, re.split("(?i)train", directory.name)[0])
            searches += [(siblings, stem + suffix), (siblings, _ANY_STEM)]
        if sibling := next(filter(None, (_match_list(*search, suffixes, split) for search in searches)), None):
            lists[split] = sibling
    return lists


def _find_training_list(root: Path) -> Path:
    searches = [([root], f"(.*[^a-z])?({alias})([^a-z].*)?") for alias in (SPLIT_PATTERNS["train"], "trainval")]
    for directories, stem in [*searches, (_find_split_directories(root, "train"), _ANY_STEM)]:
        for suffixes in (TEXT_SUFFIXES, JSON_SUFFIXES):
            if path := _match_list(directories, stem, suffixes, "train"):
                return path
    raise FileNotFoundError(f"{root} has no train.txt, train.csv or list in train/. Set data.root to the list itself.")


def _find_split_directories(parent: Path, split: str, prefix: str = "") -> list[Path]:
    entries = (entry for entry in scan_directory(parent) if entry.is_dir() and entry.name.startswith(prefix))
    return [Path(entry) for entry in entries if parse_split_name(entry.name) == split]


def _match_list(directories: Sequence[Path], stem_pattern: str, suffixes: Sequence[str], split: str) -> Path | None:
    pattern = re.compile(f"(?i){stem_pattern}({'|'.join(map(re.escape, suffixes))})")
    paths = [Path(entry) for path in directories for entry in scan_directory(path) if pattern.fullmatch(entry.name)]
    if len(paths) > 1:
        key = "root" if split == "train" else split
        raise InputError(f"There are several {split} lists: {format_list(sorted(paths))}. Select one with data.{key}.")
    return paths[0] if paths else None


def add_list(manifest: Manifest, path: Path, split: str, options: DataOptions) -> None:
    """Add the rows to `split`, or to the splits that a training list marks. An unlabeled split is skipped."""
    try:
        directory = resolve_key_path(options.images, "images", path.parent) if options.images else path.parent
        if not directory.is_dir():
            raise InputError(f"data.images is {directory}, which is not a directory.")
        manifest.input_directories += [path.parent, directory]
        if parse_split_name(path.absolute().parent.name):  # the other splits are beside it
            manifest.input_directories.append(path.absolute().parent.parent)
        is_included = build_path_filter(options.exclude, directory)
        rows, split_columns = _read_entries(manifest, path, split, options)
        labels = {row.label for row in rows}
        classes = manifest.get_training_classes() or {row.label for row in rows if row.split == "train"} or labels
        missing_labels = find_missing_labels(labels, classes, options.strict)
        for name in dict.fromkeys(row.split for row in rows):
            entries = [row for row in rows if row.split == name and is_included(row.path)]
            origin = f"the rows of {path} that the column {split_columns} marks as {name}" if split_columns else path
            if not entries or (name != "train" and all(entry.label in missing_labels for entry in entries)):
                manifest.notes.append(f"Skipped the {name} split: {origin} has no labels.")
                continue
            resolve_image_paths(entries, directory, is_included)
            assign_levels(entries)
            manifest.entries += entries
            manifest.origins[name] = str(origin)
    except (InputError, FileNotFoundError) as error:
        raise InputError(f"{path}: {error}") from error


def _read_table(manifest: Manifest, path: Path, options: DataOptions) -> Table:
    text, encoding = read_text(path, options.encoding, options.strict)
    if options.encoding == "auto" and not encoding.lower().startswith(("utf", "ascii")):
        manifest.notes.append(f"Decoded {path} as {encoding}; data.encoding selects another encoding.")
    path_names = list(map(normalize_name, columns.get_column_names(options.path_column, columns.PATH_COLUMNS)))
    label_names = list(map(normalize_name, columns.get_column_names(options.label_column, columns.LABEL_COLUMNS)))
    if path.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*(\{\s*"|\[\s*[{\[])', text):
        return parse_json_table(text, path_names)
    return parse_table(text, path_names, label_names, options.strict)


def _read_entries(manifest: Manifest, path: Path, split: str, options: DataOptions) -> tuple[list[Entry], str]:
    """Return one entry per row, with its path as listed, and the names of the split columns."""
    table = _read_table(manifest, path, options)
    if not table.locations:
        raise InputError("it lists no images. Each row needs the path of an image and its label.")
    path_index = columns.select_path_column(table, options.path_column)
    classes = manifest.get_training_classes()
    label_indices = columns.select_label_columns(table, options.label_column, path_index, classes)
    labels, used = columns.read_labels(table, label_indices), [path_index, *label_indices]
    split_column = options.split_column if split == "train" and options.strict else "none"
    split_indices = columns.select_split_columns(table, split_column, used)
    splits = columns.read_splits(table, split_indices) if split_indices else [split] * len(labels)
    # An unlabeled test list may lack the group column too.
    group_indices = columns.select_group_columns(table, options.group_column if any(labels) else "none", used)
    groups = columns.read_groups(table, group_indices)
    entries = list(map(Entry, table.columns[path_index], labels, splits, groups, repeat(path), table.locations))
    if split_indices and table.names[:3] == ["path", "class", "split"]:
        _adapt_split_file(manifest, table, entries)

    used += split_indices + group_indices
    unused = {name: table.columns[index] for index, name in enumerate(table.names) if name and index not in used}
    manifest.unused_columns[str(path)] = list(unused)
    if split == "train":
        manifest.label_source = f"column {format_list([table.names[index] for index in label_indices])}"
        manifest.group_sources = [table.names[index] for index in group_indices]
        names = format_list([name for name, cells in unused.items() if 3 <= len(set(cells)) <= len(cells) / 2], 5)
        if names and options.group_column == "auto" and not group_indices + split_indices:
            manifest.notes.append(f"Unused columns: {names}. If one identifies related images, set data.group_column.")
    return entries, format_list([table.names[index] for index in split_indices])


def _adapt_split_file(manifest: Manifest, table: Table, entries: list[Entry]) -> None:
    """Undo the conventions of a run's split.csv: escaped formulas, and the split `test` for cross-validated images."""
    folds = table.columns[table.names.index("fold")] if "fold" in table.names else []
    if any(folds):
        manifest.notes.append("The columns split and fold of a cross-validated run are ignored and assigned again.")
        for entry, fold in zip(entries, folds, strict=True):
            if (entry.split == "test") != bool(fold):
                raise InputError(
                    f"{entry.location} has the split {entry.split} and the fold {fold!r}, but cross-validation cannot "
                    "keep an edited split. Delete the column fold to use the splits, or set data.split_column=none."
                )
            entry.split = "train"
    for entry in entries:
        entry.label = entry.label[1:] if escape_csv(entry.label[1:]) == entry.label else entry.label
