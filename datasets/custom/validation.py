"""Validates a manifest. Where its structure has two interpretations, the error names the key that selects each."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from PIL import Image

from ...utils.errors import InputError
from ..images.decoding import load_image
from ..options import DataOptions
from .labels import find_missing_labels, find_multi_labels
from .levels import are_identifiers, format_levels, get_level_names
from .manifest import Entry, Manifest, build_path_filter
from .split_names import parse_split_name

MAX_STRAY_FRACTION = 0.01
MIN_NESTED_FRACTION = 0.9  # of the images, for a level to be a candidate for the classes
MIN_PAIR_COUNT = 3  # for a token in file names to be recurring
MAX_SIBLING_COUNT = 8  # more files with the same digits in their paths are not versions of one image
MAX_SIBLING_SETS = 2000
MAX_DECODED_TOKENS = 4

_NON_DIGITS = bytes(range(256)).translate(None, b"0123456789")
_DIGIT, _TOKEN = re.compile(r"\d"), re.compile(r"[\W_]?[^\W\d_]+")
_ANNOTATION_TOKEN = re.compile(r"(?i)[\W_]?(mask|seg|segmentation|gt|truth|label|annotation|depth|superpixel|trimap)s?")


def validate_manifest(manifest: Manifest, options: DataOptions) -> None:
    """Raise InputError for an invalid or ambiguous manifest, and merge its repeated rows."""
    if listed := [entry for entry in manifest.entries if entry.list_path]:
        _validate_labels(listed, manifest.get_training_classes(), options.strict)
        _merge_repeated_rows(manifest, options.strict)
    if options.class_level != "auto" and not manifest.class_level and not options.named_list_only:
        raise InputError("data.class_level selects a directory level, but the labels are in a list. Remove the key.")
    if options.strict:
        _reject_annotation_images(manifest, options.exclude)
    if options.strict and manifest.class_level and options.class_level == "auto":
        _reject_spurious_classes(manifest)
        if options.group_level == "auto":
            _reject_ambiguous_class_level(manifest)


def _validate_labels(entries: Sequence[Entry], classes: set[str], strict: bool) -> None:
    labels = {entry.label for entry in entries}
    missing = find_missing_labels(labels, classes, strict)
    counts = Counter(entry.label for entry in entries if entry.split == "train" and entry.label not in missing)
    # A rare name among numbers is a typo or a comment, and would change the order of the classes.
    names = [label for label in counts if not label.removeprefix("-").isdecimal()]
    is_rare = sum(counts[name] for name in names) <= max(1, MAX_STRAY_FRACTION * counts.total())
    stray = names if is_rare and len(counts) - len(names) >= 2 else []
    combined = find_multi_labels(labels) if strict else set()
    problems = (
        dict.fromkeys(stray, "has a non-integer label among integers")
        | dict.fromkeys(combined, "has several labels, but multi-label data is not supported")
        | dict.fromkeys(missing, "lacks a path or a label")
    )
    for entry in entries:
        if entry.label in problems:
            raise InputError(
                f"{entry.list_path}: {entry.location} {problems[entry.label]}: {entry.path} has the label "
                f"{entry.label[:200]!r}. Correct or remove the row. If that is one class, rename it."
            )


def _merge_repeated_rows(manifest: Manifest, strict: bool) -> None:
    """Reject a list that gives one file two labels. In an undivided manifest, keep one entry per file."""
    first_entries: dict[tuple[object, ...], Entry] = {}
    for entry in manifest.entries:
        key = (entry.list_path, os.path.normpath(entry.path)) if strict else (entry.label, entry.path)
        if (first := first_entries.setdefault(key, entry)).label != entry.label:
            raise InputError(
                f"{entry.list_path}: {entry.path} has the label {first.label!r} on {first.location} and "
                f"{entry.label!r} on {entry.location}, but multi-label data is not supported. Remove one of the rows."
            )
        if first is not entry and len(manifest.origins) == 1:
            first.groups = tuple(dict.fromkeys(first.groups + entry.groups))
    if len(manifest.origins) == 1:
        manifest.entries = list(first_entries.values())


def _reject_annotation_images(manifest: Manifest, patterns: Sequence[str]) -> None:
    """Reject files that differ from a sibling by a recurring token in their path, and are masks by name or content."""
    is_unconfirmed = build_path_filter([x[1:] for x in patterns if x.startswith("!")], manifest.input_directories[0])
    pairs_by_token: dict[str, dict[str, tuple[Entry, Entry]]] = defaultdict(dict)
    for token, mask, image in chain(_iter_pairs_by_number(manifest.entries), _iter_pairs_by_stem(manifest.entries)):
        pairs_by_token[token].setdefault(mask.path, (mask, image))
    for rank, token in enumerate(sorted(pairs_by_token, key=lambda token: (-len(pairs_by_token[token]), token))):
        pairs = [pair for path, pair in pairs_by_token[token].items() if is_unconfirmed(path)]
        if len(pairs) < MIN_PAIR_COUNT:
            continue
        sample = pairs[:: len(pairs) // MIN_PAIR_COUNT]
        has_mask_content = (_is_piecewise_constant(a.path) and not _is_piecewise_constant(b.path) for a, b in sample)
        if _ANNOTATION_TOKEN.fullmatch(token) or (rank < MAX_DECODED_TOKENS and all(has_mask_content)):
            mask, image = pairs[0]
            suffix = Path(mask.path).suffix.removeprefix(token)
            wildcard = "" if all(entry.path.endswith(token + suffix) for entry, _ in pairs) else "*"
            names = {name for first, second in pairs for name in first.levels if name not in second.levels}
            directories = {name for name in names if token in _TOKEN.findall(f"/{name}")}
            glob = f"*{token}*" if directories else f"*{token}{wildcard}{suffix}"
            glob = min(directories) if len(directories) == 1 else glob.removeprefix("*/")
            raise InputError(
                f"{mask.path} seems to be a mask or annotation of {image.path}, and other files pair up likewise. "
                f"Set \"data.exclude=['{glob}']\" to skip them, or \"data.exclude=['!{glob}']\" to train on them."
            )


def _iter_pairs_by_stem(entries: Sequence[Entry]) -> Iterator[tuple[str, Entry, Entry]]:
    """Pair images of one class where the first path extends the second one's stem, by the token that follows it."""
    entries_by_stem, base = {entry.path.rpartition(".")[0]: entry for entry in entries}, "\0"
    for stem in sorted(entries_by_stem):
        if not (stem.startswith(base) and os.sep not in stem[len(base) :] and (token := _TOKEN.match(stem, len(base)))):
            base = stem
        elif entries_by_stem[stem].label == entries_by_stem[base].label:
            yield token[0], entries_by_stem[stem], entries_by_stem[base]


def _iter_pairs_by_number(entries: Sequence[Entry]) -> Iterator[tuple[str, Entry, Entry]]:
    """Pair images of one class with the same numbers in their paths, by each token that only the first path has."""
    keys = []
    for entry in entries:
        digits, start = entry.path.encode(errors="replace").translate(None, _NON_DIGITS), entry.path.rfind(os.sep)
        first_token = "" if _DIGIT.search(entry.path, start) else "".join(_TOKEN.findall(entry.path, start)[:1])
        keys.append((entry.split, entry.label, digits, first_token))
    siblings, counts = defaultdict(list), Counter(keys)
    for key, entry in zip(keys, entries, strict=True):
        if 1 < counts[key] <= MAX_SIBLING_COUNT:
            siblings[key].append(entry)
    sibling_sets = [siblings[key] for key in sorted(siblings)]
    for members in sibling_sets[:: len(sibling_sets) // MAX_SIBLING_SETS + 1]:
        tokens = [set(_TOKEN.findall("/".join(["", *entry.levels, Path(entry.path).name]))) for entry in members]
        for token in set.union(*tokens) - set.intersection(*tokens):
            has_token = [token in entry_tokens for entry_tokens in tokens]
            yield token, members[has_token.index(True)], members[has_token.index(False)]


def _is_piecewise_constant(path: str) -> bool:
    """Return whether 8 colors cover 90% of the image, which holds for masks even after JPEG compression."""
    with suppress(InputError, OSError):  # decoding reports corrupt files later, all at once
        if isinstance(image := load_image(path, 32).content, Image.Image):
            colors = image.resize((32, 32), Image.Resampling.NEAREST).getcolors(32 * 32) or []
            return sum(sorted(count for count, _ in colors)[-8:]) >= 0.9 * 32 * 32
    return False


def _reject_ambiguous_class_level(manifest: Manifest) -> None:
    """Reject a deeper level that divides the classes and contains nearly all images, unless it has identifiers."""
    counts = Counter(entry.levels for entry in manifest.get_entries("train"))
    depth = max(map(len, counts))
    for level in range(2, depth + 1):
        nested = [levels for levels in counts if len(levels) >= level]
        if sum(counts[levels] for levels in nested) < MIN_NESTED_FRACTION * counts.total():
            return
        is_dividing = len({levels[:level] for levels in nested}) > len({levels[: level - 1] for levels in nested})
        if not is_dividing or all(map(parse_split_name, get_level_names(nested, level))):
            continue
        if not are_identifiers(nested, level):
            raise InputError(
                f"Two directory levels of {manifest.origins['train']} could be the classes. Set "
                f"{format_levels(counts, [1, level], 'class_level')}. To select level 1 and the groups of related "
                f"images at once, set {format_levels(counts, range(level, depth + 1), 'group_level')}."
            )
        if not are_identifiers(nested, 1):
            return  # classes above groups, which may have any subdirectories


def _reject_spurious_classes(manifest: Manifest) -> None:
    """Reject a class directory that contains other classes, or that is named for masks and differs by having them."""
    classes, entries = manifest.get_training_classes(), manifest.get_entries("train")
    samples = {entry.levels: entry for entry in entries}  # one image per directory
    globs_by_class, content = defaultdict(set), "other classes"
    for levels, entry in samples.items():
        if stop := next((i for i, name in enumerate(levels) if name in classes and name != entry.label), 0):
            globs_by_class[entry.label].add("/".join(levels[: stop + (levels[:stop] in samples)]))
    if len(globs_by_class) in (0, len(classes)):  # in all classes, such names are a level of their own
        suspects = {label for label in classes if any(map(_ANNOTATION_TOKEN.fullmatch, _TOKEN.findall(label)))}
        has_photos = suspects and not _are_masks([entry for entry in entries if entry.label not in suspects])
        masks = [label for label in suspects if has_photos and _are_masks([e for e in entries if e.label == label])]
        globs_by_class, content = defaultdict(set, {label: {label} for label in masks}), "masks"
    if globs_by_class:
        raise InputError(
            f"{min(globs_by_class)}/ in {manifest.origins['train']} contains {content}. To skip them, set "
            f'"data.exclude={sorted(set().union(*globs_by_class.values()))}". '
            f"If they belong to that class, set data.class_level={manifest.class_level}."
        )


def _are_masks(entries: Sequence[Entry]) -> bool:
    paths = sorted(entry.path for entry in entries)
    return bool(paths) and all(map(_is_piecewise_constant, paths[:: len(paths) // MIN_PAIR_COUNT or 1]))
