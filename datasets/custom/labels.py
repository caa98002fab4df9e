"""Normalizes labels, and recognizes those that are no class names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from ...utils.errors import InputError
from ...utils.text import format_list

# An empty cell, and what people, pandas, R, databases and spreadsheets write for one.
MISSING_VALUE = re.compile(
    r"|(?i:-?nan|#?n/a|n\.a\.?|null|undefined|[<(\[](na|null|none|blank|missing)[>)\]])"
    r"|NA|NaT|None|\\N|\?+|--+|[.–—]|#[A-Z/0]+[!?]"
)
# A JSON array or object, a printed tuple or NumPy array, or several integers.
_LABEL_COLLECTION = re.compile(r"[\[{].+,.+[\]}]|[\[(]('.+',? '.+'|[\d.]+(,? +[\d.]+)+)[\])]|\d+([ |;]\d+)+")


def normalize_label(label: str) -> str:
    """Convert +3, 3.0 and 3.0e+00 to 3, and normalize Unicode and whitespace."""
    number = label.replace("−", "-")
    if re.fullmatch(r"[+-]?\d{1,15}(\.\d+)?([eE]\+\d\d)?", number) and not re.fullmatch("[0-9]+", number):
        return str(int(float(number))) if float(number).is_integer() else label
    return unicodedata.normalize("NFC", " ".join(label.replace("\0", " ").split()))


def find_missing_labels(labels: Collection[str], training_labels: Collection[str], strict: bool) -> set[str]:
    """Return the markers of a missing label. -1 and - are among them, except beside +1 or -2, and +."""
    if not strict:
        return {""}
    missing = {label for label in labels if MISSING_VALUE.fullmatch(label)}
    if set(training_labels) - missing != {"-1", "1"} and "-2" not in training_labels:
        missing.add("-1")
    return missing if "+" in training_labels else missing | {"-"}


def find_multi_labels(labels: Collection[str]) -> set[str]:
    """Return the labels that combine several classes: arrays, and other labels joined by a separator."""
    combined = {label for label in labels if _LABEL_COLLECTION.fullmatch(label)}
    for separator in "|;,+& ":
        parts = {label: {part.strip() for part in label.split(separator)} for label in labels if separator in label}
        vocabulary = set().union(*parts.values())
        # Some classes may occur only in combinations. These then vary in length and outnumber their parts.
        is_combinatorial = len(parts) > 2 * len(vocabulary) and len(set(map(len, parts.values()))) > 1
        joined = {label for label in parts if is_combinatorial or all(part in labels for part in parts[label])}
        # Among many classes, `orange juice` occurs beside `orange` and `juice` by chance.
        if separator != " " or len(joined) > 0.1 * len(labels):
            combined |= joined
    return combined


def validate_class_spellings(class_names: Iterable[str], root: Path) -> None:
    """Raise InputError for class names such as `Fox` and `fox`. Single letters may differ by case."""
    spellings = defaultdict(list)
    for name in class_names:
        key = re.sub(r"(?<=[^\W\d_])[_-](?=[^\W\d_])", " ", unicodedata.normalize("NFKC", name))
        key = " ".join(key.split()).removesuffix(".")
        key = (key.lstrip("0") or "0") if key.isdecimal() else key
        spellings[key.casefold() if len(key) > 1 else key].append(name)
    if conflicts := [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]:
        raise InputError(
            f"{root} has classes that differ only in spelling: {format_list(conflicts)}. "
            "Use one name per class, or clearly different names for different classes."
        )
