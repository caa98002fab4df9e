"""Derives splits and groups from the directory levels and file names in a manifest."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from ...utils.errors import InputError
from ...utils.text import format_list
from ..images.decoding import get_natural_sort_key
from .columns import ID_TERMS, MIN_SITE_COUNT, SUBJECT_TERMS
from .manifest import Entry, Levels, Manifest
from .split_names import SPLIT_BY_ALIAS, parse_split_name

MIN_GROUP_COUNT = 3  # fewer directories are conditions, such as day/ and night/
MIN_RESTART_COUNT = 3  # this many classes must number their groups from the start, to rule out chance

_GROUP_DIRECTORY = re.compile(rf"(?i)({SUBJECT_TERMS}|{ID_TERMS}|sub|pt?)[ _-]?\d")
# Names with a digit that can be classes: a short number, an index before a name, a WordNet id, or class3.
_CLASS_TERMS = "c|cls|class|label|cat|category|sp|species|taxon|grade|stage|type|character"
_NUMBERED_CLASS = re.compile(rf"(?i)\d{{1,5}}|\d+[ ._-]+[a-z]{{3}}.*|n\d{{8}}|({_CLASS_TERMS})[ _-]?\d+")
_TEXT_TOKEN = re.compile(r"(?<![^\W_])[A-Za-z][a-z]{2,}(?![^\W_])")
_TRANSFORMS = "aug|augmented|rot|rotated?|crop|cropped|[hv]?flip|flipped|zoom|shear|var|variant"
_FILE_NAME_PATTERNS = {  # the captures, or else the text before the match, name a group
    "patient": r"(?<![a-z])(patient|subject|subj|sub|participant|person|lesion|case)[ _-]?(?:id[ _-]?)?0*(\d+)",
    # An augmented variant appends a hash or the name of a transform to the stem of its source image.
    "source": rf"[ ._-](?:rf\.|(?<=\d.)(?=\d*[a-f])[0-9a-f]{{8,}}\.|(?:{_TRANSFORMS})(?![a-z]))",
}


def are_identifiers(directories: Iterable[Levels], level: int) -> bool:
    """Return whether most names at `level` are identifiers such as burst7 or 2024-05-01, which are no classes."""
    names = get_level_names(directories, level)
    phrases = {tuple(_TEXT_TOKEN.findall(name)) for name in names if _TEXT_TOKEN.match(name)}
    if len(phrases) > max(2, len(names) / 2):  # identifiers share their text tokens, unlike `Audi TT Coupe 2012`
        return False
    return 2 * sum(bool(re.search(r"\d", name)) and not _NUMBERED_CLASS.fullmatch(name) for name in names) > len(names)


def get_level_names(directories: Iterable[Levels], level: int) -> list[str]:
    return sorted({levels[level - 1] for levels in directories if len(levels) >= level})


def format_levels(directories: Collection[Levels], levels: Iterable[int], key: str) -> str:
    return " or ".join(f"data.{key}={x} ({format_list(get_level_names(directories, x), 3)})" for x in levels)


def assign_splits(manifest: Manifest) -> None:
    """Divide an undivided manifest if one level of its paths names splits, as in fox/test/ or test_images/."""
    pairs, origin = {(entry.levels, entry.label) for entry in manifest.entries}, manifest.origins["train"]
    directories = {levels for levels, _ in pairs}
    for level in range(1, max(map(len, directories)) + 1):
        by_name = {name: split for name in get_level_names(directories, level) if (split := parse_split_name(name))}
        splits = {levels: by_name.get("".join(levels[level - 1 : level]), "") for levels in directories}
        # Unlike splits, directories such as toy_train/ and blood_test/ share no class, or are among other directories.
        marked = {(label, splits[levels]) for levels, label in pairs if splits[levels]}
        is_complete = all(splits.values()) or all(name.lower() in SPLIT_BY_ALIAS for name in by_name)
        if is_complete and len(marked) > len(dict(marked)) and "train" in by_name.values():
            if path := min((entry.path for entry in manifest.entries if not splits[entry.levels]), default=""):
                raise InputError(
                    f"The images of {origin} are in subdirectories for the splits, but {path} is in none of them. "
                    "Move it into one, or set data.split_column=none to sample the splits."
                )
            for entry in manifest.entries:
                entry.split = splits[entry.levels]
            manifest.origins = {split: f"the {split} subdirectories of {origin}" for split in by_name.values()}
            return


def assign_groups(manifest: Manifest, group_level: int | str, use_paths: bool) -> None:
    """Add the groups of `group_level`. With `use_paths`, also infer groups from directories and file names."""
    entries, candidates = manifest.entries, {}
    if use_paths or group_level != "auto":
        candidates["subdirectory"] = _group_by_directory(manifest, group_level)
    if use_paths:
        file_names = [entry.path.rpartition(os.sep)[2].lower() for entry in entries]
        for source, pattern in _FILE_NAME_PATTERNS.items():
            candidates[f"{source} in the file's name"] = _group_by_file_name(entries, file_names, re.compile(pattern))
    for source, names in candidates.items():
        if any(names):
            manifest.group_sources.append(source)
            for entry, name in zip(entries, names, strict=True):
                entry.groups += (name,) if name else ()


def _group_by_directory(manifest: Manifest, level: int | str) -> list[str]:
    entries, train, class_level = manifest.entries, manifest.get_entries("train"), manifest.class_level or 1
    starts = {split: _find_subdirectory_starts(manifest.get_entries(split), class_level) for split in manifest.origins}
    parents = {(entry.label, entry.levels[: class_level - 1]) for entry in train}
    if level == "auto" and len(parents) > len(dict(parents)):  # the classes repeat below an upper level
        names = get_level_names(starts["train"], 1)
        if len(names) < (MIN_GROUP_COUNT if re.search(r"\d", "".join(names)) else MIN_SITE_COUNT):
            # A few directories, such as color/ and grayscale/, may contain versions of the same images.
            return ["/".join([*entry.levels[class_level - 1 :], Path(entry.path).stem]) for entry in entries]
        level = 1
    depth = _select_group_depth(train, starts["train"]) if level == "auto" else 0
    if level == "auto" and not depth:
        return []
    if isinstance(level, int) and (level == manifest.class_level or level > max(map(len, starts["train"]))):
        raise InputError(f"data.group_level={level} is the class level, or is deeper than every image.")
    names = []
    for entry in entries:
        start = starts[entry.split][entry.levels]
        stop = level if isinstance(level, int) else start + depth
        names.append("/".join(entry.levels[start if level == "auto" or start < stop else 0 : stop]))
    is_above_classes = isinstance(level, int) and level < class_level
    return names if is_above_classes else _disambiguate_groups(entries, names, "/", ["train"])


def _select_group_depth(entries: Sequence[Entry], starts: dict[Levels, int]) -> int:
    """Return the smallest depth below the class directories that divides some class, or 0."""
    nested = {(entry.label, entry.levels) for entry in entries if len(entry.levels) > starts[entry.levels]}
    loose_counts = Counter(entry.label for entry in entries if len(entry.levels) <= starts[entry.levels])
    for depth in range(1, max(map(len, starts)) + 1):
        units = {(label, levels[starts[levels] :][:depth]) for label, levels in nested}
        is_divided = any(count + loose_counts[label] > 1 for label, count in Counter(x for x, _ in units).items())
        if is_divided and len({unit for _, unit in units}) + loose_counts.total() >= MIN_GROUP_COUNT:
            # Names above identifiers may be groups (people above videos) or subclasses (subtypes above slides).
            level = min(starts[levels] for _, levels in nested) + depth
            deeper = [x for x in range(level + 1, max(map(len, starts)) + 1) if are_identifiers(starts, x)]
            if deeper and not re.search(r"\d", "".join(get_level_names(starts, level))):
                keys = format_levels(starts, [level, deeper[0]], "group_level")
                raise InputError(f"Two directory levels could be the groups of related images. Set {keys}.")
            return depth
    return 0


def _group_by_file_name(entries: Sequence[Entry], file_names: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    matches = map(pattern.search, file_names)
    names = ["".join(match.groups()) or match.string[: match.start()] if match else "" for match in matches]
    if not any(names):
        return []
    if not pattern.groups:  # the source image itself, if it is present
        sources = set(names)
        stems = (file_name.rpartition(".")[0] for file_name in file_names)
        names = [name or (stem if stem in sources else "") for name, stem in zip(names, stems, strict=True)]
    counts = Counter((entry.label, name) for entry, name in zip(entries, names, strict=True) if name)
    # Otherwise the name only counts the files, or denotes the class.
    is_grouping = max(counts.values()) > 1 and len(counts) > len({label for label, _ in counts})
    if not is_grouping or len({name for _, name in counts}) < MIN_GROUP_COUNT:
        return []
    return _disambiguate_groups(entries, [name and f":{name}" for name in names], "", ["train", "val", "test"])


def _disambiguate_groups(entries: Sequence[Entry], names: list[str], separator: str, splits: list[str]) -> list[str]:
    """Prefix the class if each class numbers its groups from the start. Otherwise a group may span classes."""
    names_by_class = defaultdict(set)
    for entry, name in zip(entries, names, strict=True):
        if name and entry.split in splits:
            names_by_class[entry.label].add(name)
    ranks = {name: i for i, name in enumerate(sorted(set().union(*names_by_class.values()), key=get_natural_sort_key))}
    small_classes = [members for members in names_by_class.values() if len(members) <= len(ranks) / 2]
    restart_count = sum(max(map(ranks.__getitem__, members)) < 1.25 * len(members) for members in small_classes)
    if restart_count < max(MIN_RESTART_COUNT, 0.8 * len(small_classes)):
        return names
    return [name and f"{entry.label}{separator}{name}" for entry, name in zip(entries, names, strict=True)]


def _find_subdirectory_starts(entries: Sequence[Entry], class_level: int) -> dict[Levels, int]:
    """Return for each directory the index of its first level below the class directory."""
    pairs = {(entry.levels, entry.label) for entry in entries}
    starts, classes = {levels: class_level for levels, _ in pairs}, {label for _, label in pairs}
    if not entries[0].list_path:
        return starts
    for level in range(1, max(map(len, starts)) + 1):  # the labels may be numbers for the directories of one level
        prefixes = {(levels[:level], label) for levels, label in pairs}
        if len(prefixes) == len(classes) == len(dict(prefixes)):
            return dict.fromkeys(starts, level)
    for levels in starts:  # a list may have corrected an image's label, so the name of any class counts
        indices = [i + (x in classes) for i, x in enumerate(levels) if x in classes or _GROUP_DIRECTORY.match(x)]
        starts[levels] = indices[0] if indices else len(levels)
    return starts
