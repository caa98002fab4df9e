"""Labels for datasets and table rows.

A row's label is its grid row, else its config file, else the `key=value` pairs that differ from the other rows. Rows
with equal names are also distinguished by those pairs.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from ...engine.config.experiment_id import get_canonical_settings
from ...engine.config.grid import format_settings, format_value
from ...engine.config.resolver import resolve_config
from ...engine.config.schema import LAYOUT_KEYS, OptimConfig
from ...losses import LOSSES
from .experiments import Experiment, Settings, drop_keys
from .grids import Placement
from .published import RUNTIME_KEYS, get_recipe_key

ALIAS_PREFIX = "#"  # of the value that `redaction` substitutes for a private path

_DATA_DETAIL_KEYS = tuple(
    f"data.{key}" for key in ("subset_seed", "holdout", "size", "fit", "duplicates", *LAYOUT_KEYS)
)
# These keys determine the training and test images. Experiments are compared only if all of them are equal.
DATA_KEYS = ("data.name", "data.root", "data.imbalance", "data.factor", *_DATA_DETAIL_KEYS)

# If more keys than this differ, labels omit default values, except those of `_PRIMARY_KEYS`.
_MAX_KEYS_WITH_DEFAULTS = 3
_PRIMARY_KEYS = ("loss.name", "schedule.name")


def join_labels(*parts: str | None) -> str:
    return " ".join(filter(None, parts))


@cache
def _get_default_settings() -> Settings:
    return get_canonical_settings(resolve_config({}))


def is_default(key: str, value: Any) -> bool:
    defaults = _get_default_settings()
    return key in defaults and defaults[key] == value


def find_varying_keys(all_settings: Iterable[Settings]) -> list[str]:
    """Return the keys that have more than one value. A missing key, such as another loss's option, is not a value."""
    values_by_key = defaultdict(set)
    for settings in all_settings:
        for key, value in settings.items():
            values_by_key[key].add(repr(value))
    return [key for key, values in values_by_key.items() if len(values) > 1]


def format_differences(all_settings: Sequence[Settings]) -> list[str]:
    """Return, for each element, the `key=value` pairs that distinguish it from the others."""
    keys = [
        key
        for key in find_varying_keys(all_settings)
        if not all(_is_derived_default(key, settings) for settings in all_settings if key in settings)
    ]
    required_keys = keys if len(keys) <= _MAX_KEYS_WITH_DEFAULTS else _PRIMARY_KEYS
    labels = []
    for settings in all_settings:
        values = {key: settings[key] for key in keys if key in settings}
        shown = {key: value for key, value in values.items() if key in required_keys or not is_default(key, value)}
        labels.append(format_settings(shown))
    return labels


def _is_derived_default(key: str, settings: Settings) -> bool:
    """Return whether `key` has the default that is computed from other settings, so that a label can omit it."""
    match key:
        case "optim.milestones":
            optim = OptimConfig.model_validate({"epochs": settings["optim.epochs"]})
            return settings[key] == list(map(optim.to_epochs, optim.milestones))
        case "schedule.start":
            return [settings[key]] == settings.get("optim.milestones", [])[:1]
        case "class_weights.normalize":
            return settings[key] == LOSSES[settings["loss.name"]].default_normalize
    return False


def _format_non_defaults(settings: Settings, keys: Iterable[str]) -> str:
    return format_settings(
        {key: settings[key] for key in keys if key in settings and not is_default(key, settings[key])}
    )


def format_runtime_label(settings: Settings) -> str:
    """Return a suffix such as `runtime.precision=float32`, which gives a run of a recipe a separate row."""
    return _format_non_defaults(settings, RUNTIME_KEYS)


def format_dataset_name(settings: Settings) -> str:
    """Return a name such as `cifar10-exp100`, or for custom data `folder-3fa2b1c9`, with the alias of its root."""
    name, imbalance = settings["data.name"], settings["data.imbalance"]
    if "data.root" in settings:
        name += f"-{settings['data.root'].removeprefix(ALIAS_PREFIX)}"
    return name if imbalance == "none" else f"{name}-{imbalance}{format_value(settings['data.factor'])}"


def format_data_label(settings: Settings) -> str:
    """Return the dataset's name, followed by the other `DATA_KEYS` that are not at their defaults."""
    return join_labels(format_dataset_name(settings), _format_non_defaults(settings, _DATA_DETAIL_KEYS))


def _get_fallback_label(settings: Settings) -> str:
    """Return the label of a run that has no name and no other run to differ from."""
    return settings["loss.name"] if settings["method.name"] == "plain" else settings["method.name"]


def add_overrides_to_rows(placements: Sequence[Placement]) -> list[Placement]:
    """Append to each row name the overrides in which its command differs from the others: `ERM optim.epochs=2`."""
    commands = {format_settings(placement.shared): placement.shared for placement in placements}.values()
    keys = [
        key
        for key in find_varying_keys(placement.settings for placement in placements)
        if key not in DATA_KEYS and len({shared.get(key) for shared in commands}) > 1
    ]
    renamed = []
    for placement in placements:
        settings = placement.settings
        overrides = {key: settings[key] for key in keys if key in placement.shared and key in settings}
        row = placement.row and join_labels(placement.row, format_settings(overrides))
        renamed.append(placement.model_copy(update={"row": row}))
    return renamed


class Entry(NamedTuple):
    """The candidates for one position in a table: all points of a sweep, or a single experiment."""

    row: str | None
    column: str | None
    placements: list[Placement]

    @property
    def is_sweep(self) -> bool:
        return bool(self.placements[0].sweep)

    @property
    def settings(self) -> Settings:
        return self.placements[0].settings


def _group_into_entries(placements: Iterable[Placement]) -> list[Entry]:
    """Group the points of each sweep. Points on different data are not comparable, and become separate entries."""
    groups: dict[tuple[str | None, str | None, str, str], dict[str, Placement]] = defaultdict(dict)
    for placement in placements:
        key = placement.key
        group = groups[placement.row, placement.column, placement.sweep or key, format_data_label(placement.settings)]
        group.setdefault(key, placement)
    return [Entry(row, column, list(group.values())) for (row, column, *_), group in groups.items()]


def build_row_labels(
    settings_by_key: Mapping[str, Settings],
    differences_by_key: Mapping[str, str],
    placements: Sequence[Placement],
    recipe_names: Mapping[str, str],
) -> list[tuple[str, Entry]]:
    """Return the label and the entry of each row in one dataset's table. The rows of grids come first."""
    entries = _group_into_entries(placement.model_copy(update={"column": None}) for placement in placements)
    keys_in_grids = {placement.key for placement in placements}
    labels = {}
    for key, settings in settings_by_key.items():
        if key not in keys_in_grids:
            name = recipe_names.get(get_recipe_key(settings))
            if not name:
                labels[len(entries)] = differences_by_key[key] or _get_fallback_label(settings)
            entries.append(Entry(name, None, [Placement(settings=settings)]))

    # Runtime settings that all rows share are listed below the table instead.
    shows_runtime = len({format_runtime_label(settings) for settings in settings_by_key.values()}) > 1
    indices_by_name = defaultdict(list)
    for index, entry in enumerate(entries):
        if entry.row:
            indices_by_name[entry.row].append(index)
    for name, indices in indices_by_name.items():
        differences = format_differences([drop_keys(entries[index].settings, RUNTIME_KEYS) for index in indices])
        for index, difference in zip(indices, differences, strict=True):
            runtime_label = format_runtime_label(entries[index].settings) if shows_runtime else ""
            labels[index] = join_labels(name, difference, runtime_label)
    return [(labels[index], entry) for index, entry in enumerate(entries)]


def build_cell_labels(placements: Sequence[Placement]) -> list[tuple[str, str, Entry]]:
    """Return the row label, the column label and the entry of each cell in a table that spans datasets."""
    unnamed = {
        placement.key: drop_keys(placement.settings, DATA_KEYS)
        for placement in placements
        if not placement.row and not placement.column
    }
    unnamed_labels = dict(zip(unnamed, format_differences(list(unnamed.values())), strict=True))
    entries_by_position: dict[tuple[str | None, str], list[Entry]] = defaultdict(list)
    for entry in _group_into_entries(placements):
        entries_by_position[entry.row, entry.column or format_data_label(entry.settings)].append(entry)

    cells = []
    for (row, column), entries in entries_by_position.items():
        differences = format_differences([entry.settings for entry in entries])
        for entry, difference in zip(entries, differences, strict=True):
            label = join_labels(row, difference) if row else unnamed_labels.get(entry.placements[0].key, difference)
            cells.append((label or _get_fallback_label(entry.settings), column, entry))
    return cells


def build_refit_labels(experiments: Iterable[Experiment]) -> dict[Experiment, str]:
    """Return a suffix such as `+ crt` for each refit, with the options that differ between refits of its method."""
    refits = {experiment: experiment.refit for experiment in experiments if experiment.refit}
    options_by_method = defaultdict(list)
    for refit in refits.values():
        options_by_method[refit.method].append(refit.options)
    varying_keys = {method: find_varying_keys(options) for method, options in options_by_method.items()}
    labels = {}
    for experiment, refit in refits.items():
        varying_options = {key: refit.options.get(key) for key in varying_keys[refit.method]}
        labels[experiment] = join_labels("+", refit.method, format_settings(varying_options))
    return labels
