"""Selects the columns of a table that contain the path, label, split and groups of each image, and reads them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import compress

from ...utils.errors import InputError
from ...utils.text import format_list
from .labels import MISSING_VALUE, normalize_label
from .split_names import SPLIT_BY_ALIAS, has_evaluation_hint, has_training_hint
from .tables import Table, normalize_name

# The normalized names that `auto` matches, in order of preference.
PATH_COLUMNS = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagename", "image", "imageid", "id")
LABEL_COLUMNS = ("label", "labels", "classname", "class", "category", "target", "classid", "categoryid", "dx")
SUBJECT_TERMS = "patient|subject|subj|participant|lesion|case|burst|group"
# These name a group only with an id, since `animal` may contain a species.
ID_TERMS = "person|individual|animal|donor|user|study|exam|scan|series|slide|specimen|video|sequence|seq"
MIN_SITE_COUNT = 5  # fewer values are conditions, such as indoor and outdoor, and cannot give a 20% test split
MAX_SPLIT_VALUES = 10  # a column with more values contains notes or names, in which "test" may occur by chance

_ID = "(id|uid|uuid|instanceuid|no|nr|num|nbr|number|code|key|hash)"
_SUBJECT_COLUMN = re.compile(rf"(id)?({SUBJECT_TERMS})(s|name|{_ID})?|.*(patient|subject|lesion){_ID}|pid")
_ID_COLUMN = re.compile(f"({ID_TERMS}){_ID}")
_SITE_COLUMN = re.compile(f"(location|site|camera|cam|station|trap|deployment){{1,2}}(name|{_ID})?")
_LABEL_HINT = re.compile("label|class|categor|diagnos|disease|finding|species|grade")
_SPLIT_BY_VALUE = SPLIT_BY_ALIAS | {"dev": "val", "trainval": "train"}
_HOLDOUT_VALUES = {"eval", "evaluation", "holdout", "heldout"}  # test, or val if test also occurs
_FLAG_COLUMN = re.compile(rf"(is|in|for)?({'|'.join([*SPLIT_BY_ALIAS, *_HOLDOUT_VALUES])})(image|img|set|data|split)?")
_ONE_HOT_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
_FLAG_VALUES = _ONE_HOT_VALUES | {"t": True, "y": True, "x": True, "f": False, "n": False}

Selection = str | tuple[str, ...]  # the value of a key such as data.label_column


def get_column_names(selection: Selection, defaults: Sequence[str] = ()) -> Sequence[str]:
    if selection == "auto":
        return defaults
    return [selection] if isinstance(selection, str) else selection


def select_path_column(table: Table, selection: str) -> int:
    if selection != "auto":
        return table.get_index(selection, "path_column")
    if not (indices := _match_first_name(table, PATH_COLUMNS) if table.has_header else [0]):
        raise InputError(f"its columns are: {format_list(table.names)}. Select the paths with data.path_column=NAME.")
    return indices[0]


def select_label_columns(table: Table, selection: Selection, path_index: int, classes: Collection[str]) -> list[int]:
    """Return one column, or several one-hot columns. A list with known training `classes` may have none."""
    if selection != "auto":
        names = get_column_names(selection)
        if classes and set(map(normalize_name, names)).isdisjoint(map(normalize_name, table.names)):
            return []
        return [table.get_index(name, "label_column") for name in names]
    if indices := _match_first_name(table, LABEL_COLUMNS) if table.has_header else [1]:
        return indices
    names_by_index = {index: name for index, name in enumerate(table.names) if index != path_index and name}
    binary = [index for index in names_by_index if _is_mostly_binary(table.columns[index])]
    if classes:
        indices = [index for index in binary if normalize_label(table.names[index]) in classes]
    # Beside a column such as `diagnosis`, binary columns are other attributes. Among vehicles, `train` is a class.
    elif not any(_LABEL_HINT.search(normalize_name(name)) for i, name in names_by_index.items() if i not in binary):
        indices = [i for i in binary if normalize_name(table.names[i]) == "train" or not _is_split_column(table, i)]
    if len(indices) < 2 and not classes:
        raise InputError(f"its columns are: {format_list(table.names)}. Select the labels with data.label_column=NAME.")
    return indices if len(indices) > 1 else []


def select_split_columns(table: Table, selection: str, used: Collection[int]) -> list[int]:
    if selection == "auto":
        return [index for index in range(len(table.names)) if index not in used and _is_split_column(table, index)]
    return [] if selection == "none" else [table.get_index(selection, "split_column")]


def select_group_columns(table: Table, selection: Selection, used: Collection[int]) -> list[int]:
    if selection != "auto":
        return [] if selection == "none" else [table.get_index(n, "group_column") for n in get_column_names(selection)]

    def match_columns(pattern: re.Pattern[str], min_count: int) -> list[int]:
        indices = [i for i, name in enumerate(table.names) if i not in used and pattern.fullmatch(normalize_name(name))]
        return [i for i in indices if len(set(table.columns[i])) >= min_count and not _is_split_column(table, i)]

    # Beside a patient or lesion, a site or location is anatomical.
    indices = match_columns(_SUBJECT_COLUMN, 2) or match_columns(_SITE_COLUMN, MIN_SITE_COUNT)
    return sorted(indices + match_columns(_ID_COLUMN, 2))


def read_labels(table: Table, indices: list[int]) -> list[str]:
    """Return the label of each row, which is empty if the row has none."""
    if len(indices) == 1:
        labels = {cell: normalize_label(cell) for cell in set(table.columns[indices[0]])}
        return [labels[cell] for cell in table.columns[indices[0]]]
    names, row_labels = [table.names[index] for index in indices], []
    for location, *cells in zip(table.locations, *(table.columns[index] for index in indices), strict=True):
        flags = [_ONE_HOT_VALUES.get(_normalize_flag(cell)) for cell in cells]
        if None in flags or flags.count(True) > 1:
            raise InputError(
                f"{location} must have a 1 in exactly one of the label columns {format_list(names)}, and 0 in the "
                "others; multi-label data is not supported. Select other columns with data.label_column=[NAME,...]."
            )
        row_labels.append(normalize_label(names[flags.index(True)]) if True in flags else "")
    return row_labels


def read_splits(table: Table, indices: list[int]) -> list[str]:
    """Return the split of each row. Boolean columns count as one column, and all columns must agree."""
    flags = {table.names[index]: table.columns[index] for index in indices if _is_flag_column(table, index)}
    columns = {table.names[index]: table.columns[index] for index in indices if table.names[index] not in flags}
    if flags:
        values = [_FLAG_COLUMN.sub(r"\2", normalize_name(name), count=1) for name in flags]
        default = "test" if "train" in map(SPLIT_BY_ALIAS.get, values) else "train"
        rows = ([_FLAG_VALUES[_normalize_flag(cell)] for cell in row] for row in zip(*flags.values(), strict=True))
        columns[", ".join(flags)] = [" and ".join(compress(values, row)) or default for row in rows]
    splits, *others = (_parse_split_column(name, cells, table.locations) for name, cells in columns.items())
    if any(other != splits for other in others):
        raise InputError(f"several columns mark splits: {', '.join(columns)}. Select one with data.split_column=NAME.")
    return splits


def read_groups(table: Table, indices: list[int]) -> list[tuple[str, ...]]:
    """Return the group names of each row. A missing value assigns no group."""
    groups: list[tuple[str, ...]] = [()] * len(table.locations)
    for index in indices:
        cells, prefix = table.columns[index], normalize_name(table.names[index])
        values = [cell for cell in set(cells) if not MISSING_VALUE.fullmatch(cell)]
        names = {value: (f"{prefix}={normalize_label(value).casefold()}",) for value in values}
        groups = [row_groups + names.get(cell, ()) for row_groups, cell in zip(groups, cells, strict=True)]
    return groups


def _match_first_name(table: Table, names: Sequence[str]) -> list[int]:
    present = {normalize_name(name): name for name in table.names}
    return next(([table.get_index(present[name], "")] for name in names if name in present), [])


@lru_cache(maxsize=1024)
def _normalize_flag(cell: str) -> str:
    """Convert to lower case. Spreadsheets write 0 and 1 also as 1.0, 1,0 and 0E-01."""
    return re.sub(r"^(?:(0)[.,0]*e[+-]\d+|([01]),0+)$", r"\1\2", normalize_label(cell).lower())


def _is_mostly_binary(cells: Sequence[str]) -> bool:
    """Tolerate invalid cells, so that `read_labels` reports their line."""
    counts = Counter(map(_normalize_flag, cells))
    return counts[""] < len(cells) and sum(counts[value] for value in _ONE_HOT_VALUES) >= 0.8 * len(cells)


def _is_flag_column(table: Table, index: int) -> bool:
    is_flag_name = _FLAG_COLUMN.fullmatch(normalize_name(table.names[index]))
    return bool(is_flag_name) and all(_normalize_flag(cell) in _FLAG_VALUES for cell in set(table.columns[index]))


def _is_split_column(table: Table, index: int) -> bool:
    """Decide by the name or the values. Such a column may contain values that `read_splits` rejects."""
    name, cells = normalize_name(table.names[index]), set(table.columns[index])
    # A column named `valid` more often marks the usable rows.
    if (flag := _FLAG_COLUMN.fullmatch(name)) and name != "valid" and (flag[1] or _is_flag_column(table, index)):
        return any(_FLAG_VALUES.get(_normalize_flag(cell), True) for cell in cells)
    if len(cells) > 1 and name.endswith(("split", "partition", "traintest", "trainortest")):
        return True
    if len(cells) > MAX_SPLIT_VALUES:
        return {"train", "test"} <= {_SPLIT_BY_VALUE.get(cell.lower()) for cell in cells}
    hints = any(map(has_training_hint, cells)), any(map(has_evaluation_hint, cells))
    if name in ("split", "set", "subset", "partition", "usage"):
        return any(hints)
    values = set(map(_normalize_split_value, cells))
    return all(hints) or (len(cells) <= 3 and not values.isdisjoint(("test", "testing", "val", "validation")))


def _parse_split_column(name: str, cells: Sequence[str], locations: Sequence[str]) -> list[str]:
    values = {cell: _normalize_split_value(cell) for cell in set(cells)}
    splits = {cell: _SPLIT_BY_VALUE[value] for cell, value in values.items() if value in _SPLIT_BY_VALUE}
    free_splits = [split for split in ("test", "val") if split not in splits.values()]
    if free_splits and len(_HOLDOUT_VALUES.intersection(values.values())) == 1:
        splits |= {cell: free_splits[0] for cell, value in values.items() if value in _HOLDOUT_VALUES}
    for location, cell in zip(locations, cells, strict=True):
        if cell not in splits:
            raise InputError(
                f"{location} has {cell[:200]!r} in the column {name}, which seems to mark splits. "
                "Use one of train, val and test, or set data.split_column=none to ignore the column."
            )
    return [splits[cell] for cell in cells]


def _normalize_split_value(cell: str) -> str:
    return re.sub("(set|data|split|images)$", "", normalize_name(cell))
