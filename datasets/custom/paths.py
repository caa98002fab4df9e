"""Resolves the paths in config keys, and the paths, file names and ids in lists."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from ...utils.errors import InputError
from ...utils.files import expand_user
from ...utils.text import format_list
from ..images.decoding import iter_image_paths
from .manifest import Entry
from .split_names import SPLIT_PATTERNS
from .tables import is_image_name

# ruff: noqa: PTH113, PTH118 (os.path is several times faster than Path, and a list may have a million rows)


def resolve_key_path(value: str, key: str, base_directory: Path) -> Path:
    """Resolve the value of `data.<key>` against `base_directory`, or else the working directory."""
    for path in (base_directory / expand_user(value), expand_user(value)):
        if path.exists():
            return path
    raise FileNotFoundError(f"data.{key} is {value}, but there is no {base_directory / expand_user(value)}.")


def resolve_image_paths(entries: Sequence[Entry], directory: Path, is_included: Callable[[str], bool]) -> None:
    """Make the paths of one split absolute. Names that are no paths in `directory` are searched for below it."""
    base, unresolved = str(directory.absolute()), []
    for entry in entries:
        name = entry.path.replace("\\", "/").removeprefix("./")
        # Exports write paths relative to their image directory with a leading slash.
        if os.path.isfile(path := os.path.join(base, name)) or os.path.isfile(path := f"{base}/{name.lstrip('/')}"):
            entry.path = path
        else:
            unresolved.append((entry, unicodedata.normalize("NFC", f"/{name.lstrip('/')}")))
    if not unresolved:
        return
    paths_by_stem = defaultdict(list)
    for path in filter(is_included, iter_image_paths(base)):
        normalized = unicodedata.normalize("NFC", path.replace(os.sep, "/"))
        paths_by_stem[normalized.rpartition("/")[2].rpartition(".")[0]].append((path, normalized))

    candidates = []
    for _, name in unresolved:
        file_name = name.rpartition("/")[2]
        if is_image_name(name):
            matches = [path for path, other in paths_by_stem[file_name.rpartition(".")[0]] if other.endswith(name)]
            if len(unresolved) < len(entries):  # a file in rejected/ or masks/ must not replace a missing one
                matches = [path for path in matches if path.count(os.sep) == base.count(os.sep) + name.count("/")]
        else:
            matches = [path for path, other in paths_by_stem[file_name] if other.rpartition(".")[0].endswith(name)]
        candidates.append(matches)
    if any(len(matches) > 1 for matches in candidates):  # train_images/ and test_images/ may have the same file names
        pattern = re.compile(rf"(?i)(?<![a-z])({SPLIT_PATTERNS[entries[0].split]})[^/]*/")
        in_split = [[path for path in matches if pattern.search(path, len(base))] for matches in candidates]
        candidates = in_split if any(in_split) else candidates

    for (entry, name), matches in zip(unresolved, candidates, strict=True):
        if len(matches) > 1:
            raise InputError(
                f"{entry.location} names {entry.path}, which could be any of {format_list(sorted(matches), 3)}. "
                "Select the directory with data.images, or list the full path."
            )
        if not matches and any(map(is_image_name, name.split()[:-1])):
            raise InputError(f"{entry.location} has several labels, but multi-label data is not supported.")
        if not matches:
            raise InputError(
                f"{entry.location} names the image {entry.path[:400]}, which does not exist among the {entry.split} "
                f"images in {base}. Correct it, or set data.images to the directory that the paths are relative to."
            )
        entry.path = matches[0]
