"""The manifest: the path, label, split and groups of every image, whichever source they come from."""

import fnmatch
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from ..images.decoding import get_natural_sort_key

Levels = tuple[str, ...]  # directory names; level 1 is at index 0


@dataclass(slots=True)
class Entry:
    path: str
    label: str
    split: str
    groups: tuple[str, ...] = ()
    list_path: Path | None = None  # None if a directory name is the label
    location: str = ""  # in the list, such as "line 3"
    levels: Levels = ()


@dataclass
class Manifest:
    entries: list[Entry] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)  # by split: its directory, list or rows
    declared_classes: list[str] = field(default_factory=list)  # the class directories, including empty ones
    class_level: int | None = None  # None if the training labels are from a list
    label_source: str = ""
    group_sources: list[str] = field(default_factory=list)
    input_directories: list[Path] = field(default_factory=list)
    unused_columns: dict[str, list[str]] = field(default_factory=dict)  # by the path of each list that was read
    notes: list[str] = field(default_factory=list)

    def get_entries(self, split: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.split == split]

    def get_training_classes(self) -> set[str]:
        return {entry.label for entry in self.get_entries("train")}.union(self.declared_classes)

    def sort_entries(self) -> None:
        """Sort by label and natural path order, so that a run is independent of the order of rows and files."""
        self.entries.sort(key=attrgetter("path"))
        paths = [entry.path for entry in self.entries]
        chunks = ("\0".join(paths[start : start + 1000]) for start in range(0, len(paths), 1000))  # fewer regex calls
        keys = [key for chunk in chunks for key in get_natural_sort_key(chunk)[0].split("\0")]
        self.entries = [self.entries[index] for index in sorted(range(len(keys)), key=keys.__getitem__)]
        self.entries.sort(key=attrgetter("label"))


def assign_levels(entries: Sequence[Entry], base_directory: Path | None = None) -> None:
    """Set each entry's `levels` below `base_directory`, by default the deepest directory that contains all entries."""
    directories = [entry.path.rpartition(os.sep)[0] for entry in entries]
    # macOS may store an accented letter as two code points.
    components = {path: Path(unicodedata.normalize("NFC", path)).parts for path in set(directories)}
    base = base_directory.parts if base_directory else os.path.commonprefix(list(components.values()))  # noqa: RUF071
    levels = {path: parts[len(base) :] for path, parts in components.items()}
    for entry, directory in zip(entries, directories, strict=True):
        entry.levels = levels[directory]


def build_path_filter(patterns: Sequence[str], base_directory: Path) -> Callable[[str], bool]:
    """Return a predicate that is false if a glob matches components below `base_directory`, and no `!glob` does."""
    if not patterns:
        return lambda path: True
    prefix = f"{base_directory.absolute()}{os.sep}"
    regexes: tuple[list[str], list[str]] = ["$^"], ["$^"]
    for pattern in patterns:
        glob = pattern.removeprefix("!").removeprefix(prefix).removeprefix("./").strip("/").replace("**/", "**")
        pieces = (fnmatch.translate(piece)[:-2].replace(".*", "[^/]*") for piece in glob.split("**"))
        regexes[pattern.startswith("!")].append(f"/{'.*'.join(pieces)}/")
    regex = re.compile(f"(?s)(?!.*(?:{'|'.join(regexes[1])})).*(?:{'|'.join(regexes[0])})")
    return lambda path: not regex.match(f"//{path.removeprefix(prefix)}/".replace("\\", "/"))
