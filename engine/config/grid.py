"""Expansion of a config file into its runs: a single run, or one for each cell of its `grid`."""

import hashlib
import itertools
import json
import math
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ...utils import console
from ...utils.errors import UserError, prefix_errors
from .loading import Layer, expand_base_configs, find_config, merge_layers, nest_dotted_keys, parse_overrides
from .options import match_choice
from .resolver import resolve_config
from .schema import DEFAULT_NAMES, Config, DataConfig, get_data_settings
from .yaml_io import read_yaml

MAX_RUNS = 10_000
_KEYS_EXCLUDED_FROM_SWEEP_ID = ("seed", "runtime.device", "runtime.compile", "runtime.checkpoint_seconds")
_SUBSET_KEYS = {"data.name", "data.root", "data.imbalance", "data.factor"}


@dataclass(frozen=True)
class Cell:
    """One run of a grid, and its position in the table."""

    config: Config
    row: str | None = None
    column: str | None = None
    point: dict[str, Any] = field(default_factory=dict)  # its values in the sweep of its row
    sweep: str = ""  # an ID shared by the cells that differ only in `point` and seed; empty without a sweep
    axes: dict[str, Any] = field(default_factory=dict)  # its values on the other axes of the grid, except the seed
    # The row and column names in the file. `row` and `column` differ from them if an override changes their settings.
    position: tuple[str | None, str | None] = (None, None)

    @property
    def label(self) -> str:
        """The name in progress messages, such as `CB Focal, cifar10-exp100, seed 0`."""
        parts = [self.row and format_sweep_label(self.row, self.point), self.column, format_settings(self.axes)]
        return ", ".join([*filter(None, parts), f"seed {self.config.seed}"])


class _Axis(NamedTuple):
    values: Any  # a list of values; for `rows` and `columns`, a mapping from names to settings
    directory: Path  # of the file that defines the axis


@dataclass(frozen=True)
class _TableEntry:
    """A row or a column."""

    layers: list[Layer] = field(default_factory=list)  # those of its base files, then that of the entry itself
    # Only rows have the next two fields. A column override of None removes the cell.
    column_overrides: dict[str, list[Layer] | None] = field(default_factory=dict)
    sweep: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def explicit_settings(self) -> dict[str, Any]:
        """The settings that are written in the entry itself, by dotted key."""
        return _flatten_keys(self.layers[-1]) if self.layers else {}

    def get_column_override(self, column: str | None) -> list[Layer] | None:
        return self.column_overrides.get(column or "", [])


class Grid:
    """A config file with its command-line overrides. Without a `grid` section it is falsy and has a single cell."""

    def __init__(self, path: Path, overrides: Iterable[str] = ()) -> None:
        path = find_config(str(path))
        document = read_yaml(path)
        self.extras = {key.lower(): value for key, value in document.items() if key.lower().startswith("x-")}
        self._is_grid = False
        self._axes: dict[str, _Axis] = {}
        file_layers = expand_base_configs(document, path.parent, str(path), (path.resolve(),))
        self._layers = [self._extract_axes(layer, directory) for layer, directory in file_layers]

        raw_overrides = parse_overrides(overrides)
        sweep_overrides = {key.lower(): raw_overrides.pop(key) for key in self._find_sweep_overrides(raw_overrides)}
        qualified_overrides = {self._resolve_override_key(key, value): value for key, value in raw_overrides.items()}
        self._overrides = self._extract_axes(nest_dotted_keys(qualified_overrides), Path())

        self._columns = self._pop_entries("columns")
        self._rows = self._pop_entries("rows")
        for key, axis in self._axes.items():
            _validate_axis("grid", key, axis.values)
        self._apply_sweep_overrides(sweep_overrides)

    def __bool__(self) -> bool:
        return self._is_grid

    @property
    def row_names(self) -> list[str]:
        return [name for name in self._rows if name is not None]

    @property
    def shared_settings(self) -> dict[str, Any]:
        """The unvalidated settings that the file and the command line apply to every cell, by dotted key."""
        return _flatten_layers([*self._layers, self._overrides])

    def resolve_cells(self, rows: Sequence[str] = (), columns: Sequence[str] = ()) -> list[Cell]:
        """Resolve all cells, or only those whose names match the glob patterns `rows` and `columns`."""
        row_names = _select_names(self._rows, rows, "row")
        column_names = _select_names(self._columns, columns, "column")
        run_count = self._count_runs(row_names, column_names)
        if run_count > MAX_RUNS:
            raise UserError(
                f"The grid has {run_count:,} runs, but the limit is {MAX_RUNS:,}. Split it, or list fewer values."
            )
        unique_cells = {}
        has_unused_factor = False
        for row, column in itertools.product(row_names, column_names):
            for cell, raw_data in self._iter_cells(row, column):
                unique_cells[repr(cell)] = cell  # a value that an axis lists twice gives one run
                if "factor" in raw_data and "imbalance" not in raw_data and cell.config.data.imbalance == "none":
                    has_unused_factor = True
        if not unique_cells:
            raise UserError("The grid is empty: the selected rows have no cell in the selected columns.")
        if has_unused_factor:
            console.log("data.factor has no effect: custom data is not subsampled unless you set data.imbalance=exp.")
        return list(unique_cells.values())

    def resolve_valid_cells(self) -> list[Cell]:
        """Resolve all cells, skipping those for which the overrides are invalid. Return none above `MAX_RUNS`."""
        cells: list[Cell] = []
        if self._count_runs(self._rows, self._columns) <= MAX_RUNS:
            for row, column in itertools.product(self._rows, self._columns):
                with suppress(UserError):
                    cells += [cell for cell, _ in self._iter_cells(row, column)]
        return cells

    def is_covered_by(self, cells: Iterable[Cell]) -> bool:
        """Return whether `cells` fill every position of the table, which `--rows` and `--columns` can prevent."""
        positions = {
            (row, column)
            for row, column in itertools.product(self._rows, self._columns)
            if self._rows[row].get_column_override(column) is not None
        }
        return positions <= {cell.position for cell in cells}

    def _count_runs(self, rows: Collection[str | None], columns: Collection[str | None]) -> int:
        """Return an upper bound on the number of runs, without resolving any config."""
        point_count = sum(math.prod(map(len, self._rows[row].sweep.values())) for row in rows)
        return point_count * len(columns) * math.prod(len(axis.values) for axis in self._axes.values())

    def _iter_cells(self, row: str | None, column: str | None) -> Iterator[tuple[Cell, dict[str, Any]]]:
        """Yield the cells at one position of the table, each with its `data` section before defaults are applied."""
        row_entry, column_entry = self._rows[row], self._columns[column]
        column_override = row_entry.get_column_override(column)
        if column_override is None:
            return
        names = [name for name in (row, column) if name]
        with prefix_errors(_format_location(names, {})):
            base_layer = merge_layers([*self._layers, *row_entry.layers, *column_entry.layers, *column_override])

        axes = {key: axis.values for key, axis in self._axes.items()}
        for sweep_point, axis_point in itertools.product(_list_points(row_entry.sweep), _list_points(axes)):
            with prefix_errors(_format_location(names, sweep_point | axis_point)):
                grid_layers = [nest_dotted_keys(axis_point), self._overrides]
                override_layers = [nest_dotted_keys(sweep_point), *grid_layers]
                document = merge_layers([base_layer, *override_layers])
                config = resolve_config(document, override_layers, select_variant=True)
            overrides = _flatten_layers(grid_layers)
            cell = Cell(
                config,
                row=row and _format_entry_name(row, row_entry.explicit_settings, overrides),
                column=column and _format_column_name(column, column_entry.explicit_settings, overrides, config.data),
                point=sweep_point,
                sweep=_compute_sweep_id([base_layer, *grid_layers]) if sweep_point else "",
                axes={key: value for key, value in axis_point.items() if key != "seed" and len(axes[key]) > 1},
                position=(row, column),
            )
            yield cell, document.get("data", {})

    def _extract_axes(self, layer: Layer, directory: Path) -> Layer:
        """Move the `grid` section of `layer` into `self._axes`, and return the remaining layer.

        Setting a key removes the axis that an earlier layer defined for it. `grid: null` removes all axes.
        """
        has_grid = "grid" in layer
        raw_grid = layer.pop("grid", None)
        for key in _flatten_keys(layer):
            self._axes.pop(key, None)
        if not has_grid:
            return layer
        if raw_grid is None:
            self._axes = {}
            self._is_grid = False
        elif not raw_grid:
            raise UserError("The grid is empty. Add an axis such as `seed: [0, 1, 2]`, or remove the grid.")
        else:
            self._axes |= {key: _Axis(values, directory) for key, values in _flatten_keys(raw_grid).items()}
            self._is_grid = True
        return layer

    def _resolve_override_key(self, key: str, value: Any) -> str:
        """Prefix `key` with `grid.` if `value` lists values for an axis: `seed=[3,4]` does, `seed=0` does not."""
        if key.lower() in self._axes:
            is_axis = _is_value_list(value, self._axes[key.lower()].values)
        else:
            is_axis = key.lower() == "seed" and isinstance(value, list)
        return f"grid.{key}" if is_axis else key

    def _find_sweep_overrides(self, overrides: Mapping[str, Any]) -> list[str]:
        """Return the keys of the `overrides` that list new values for the sweep of any row."""
        raw_rows = _validate_mapping(self._axes["rows"].values, "grid.rows") if "rows" in self._axes else {}
        sweeps = []
        for name, raw_row in raw_rows.items():
            _, sweep = _split_sweep(_validate_mapping(raw_row, f"grid.rows.{name}"), f"grid.rows.{name}")
            sweeps.append(sweep)
        return [
            key
            for key, value in overrides.items()
            if key.lower() not in self._axes and any(_is_value_list(value, sweep.get(key.lower())) for sweep in sweeps)
        ]

    def _apply_sweep_overrides(self, sweep_overrides: Mapping[str, Any]) -> None:
        """Replace and validate the values of each row's sweep. An axis or a fixed override removes the swept key."""
        overridden_keys = {*self._axes, *_flatten_keys(self._overrides)}
        for name, row in self._rows.items():
            for key in list(row.sweep):
                row.sweep[key] = sweep_overrides.get(key, row.sweep[key])
                _validate_axis(f"grid.rows.{name}.grid", key, row.sweep[key])
                if key in overridden_keys:
                    del row.sweep[key]

    def _pop_entries(self, axis_name: str) -> dict[str | None, _TableEntry]:
        """Remove the axis `rows` or `columns`, and parse its entries. A missing axis has one entry, named None."""
        if axis_name not in self._axes:
            return {None: _TableEntry()}
        raw_entries, directory = self._axes.pop(axis_name)
        entries: dict[str | None, _TableEntry] = {}
        for name, raw_entry in _validate_mapping(raw_entries, f"grid.{axis_name}", allow_empty=False).items():
            location = f"grid.{axis_name}.{name}"
            settings = _validate_mapping(raw_entry, location)
            if axis_name == "rows":
                entries[name] = self._parse_row(settings, directory, location)
            else:
                entries[name] = _TableEntry(_load_entry_layers(settings, directory, location))
        return entries

    def _parse_row(self, raw_row: Mapping[str, Any], directory: Path, location: str) -> _TableEntry:
        settings, sweep = _split_sweep(raw_row, location)
        raw_overrides = _validate_mapping(settings.pop("columns", None), f"{location}.columns")
        column_overrides: dict[str, list[Layer] | None] = {}
        for raw_name, override in raw_overrides.items():
            column = match_choice(raw_name, filter(None, self._columns), "column")
            if override is None:
                column_overrides[column] = None
            else:
                column_overrides[column] = _load_entry_layers(override, directory, f"{location}.columns.{raw_name}")
        return _TableEntry(_load_entry_layers(settings, directory, location), column_overrides, sweep)


def load_grid_cells(
    path: Path, overrides: Iterable[str] = (), rows: Sequence[str] = (), columns: Sequence[str] = ()
) -> list[Cell]:
    """Resolve the runs of a config file, which need not have a grid."""
    return Grid(path, overrides).resolve_cells(rows, columns)


def _flatten_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert to dotted keys, so that `loss: {name: [ce]}` and `loss: [ce]` both become `loss.name: [ce]`."""
    flattened: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key not in ("rows", "columns"):
            flattened |= {f"{key}.{subkey.lower()}": item for subkey, item in value.items()}
        elif key in DEFAULT_NAMES and isinstance(value, list) and all(isinstance(item, str) for item in value):
            flattened[f"{key}.name"] = value
        else:
            flattened[key] = value
    return flattened


def _flatten_layers(layers: Iterable[Layer]) -> dict[str, Any]:
    """Merge layers by dotted key. Unlike `merge_layers`, this looks up no component and imports no model library."""
    return {key: value for layer in layers for key, value in _flatten_keys(layer).items()}


def _load_entry_layers(settings: Any, directory: Path, location: str) -> list[Layer]:
    layers = [layer for layer, _ in expand_base_configs(_validate_mapping(settings, location), directory, location)]
    for layer in layers:
        if layer.pop("grid", None) is not None:
            raise UserError(
                f"{location} cannot contain a grid or inherit one from its base. Only a row can define a nested grid."
            )
    return layers


def _split_sweep(raw_row: Mapping[str, Any], location: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a row into its settings and its sweep, which is the axes of its nested `grid`."""
    raw_grid = {key: value for key, value in raw_row.items() if key.lower().partition(".")[0].strip() == "grid"}
    with prefix_errors(location):
        sweep = _flatten_keys(nest_dotted_keys(raw_grid).get("grid") or {})
    if invalid_keys := sweep.keys() & {"seed", "rows", "columns"}:
        raise UserError(f"{location}.grid cannot contain `{min(invalid_keys)}`. Move it to the top-level grid.")
    return {key: value for key, value in raw_row.items() if key not in raw_grid}, sweep


def _validate_mapping(value: Any, location: str, allow_empty: bool = True) -> dict[str, Any]:
    """Return a copy of the dict `value`, treating None as empty, or raise UserError."""
    if not isinstance(value, dict | None) or not (value or allow_empty):
        raise UserError(f"{location} is {reprlib.repr(value)}, but it should be a mapping of `name: ...` entries.")
    return dict(value or {})


def _validate_axis(location: str, key: str, values: Any) -> None:
    if not isinstance(values, list) or not values:
        raise UserError(
            f"{location}.{key} is {reprlib.repr(values)}, but it should list one or more values, as in [0, 1, 2]."
        )
    with prefix_errors(f"{location}.{key}"):
        nest_dotted_keys({key: values[0]})  # raises UserError for an unknown key


def _is_value_list(override: Any, axis_values: Any) -> bool:
    """Return whether `override` lists values for an axis. If the axis values are lists, `[10,20]` is a single value."""
    if not (isinstance(override, list) and isinstance(axis_values, list)):
        return False
    return _contains_lists(override) or not _contains_lists(axis_values)


def _contains_lists(values: list[Any]) -> bool:
    return any(isinstance(value, list) for value in values)


def _list_points(axes: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """Return the Cartesian product of `axes`."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _select_names(names: Collection[str | None], patterns: Sequence[str], description: str) -> list[str | None]:
    """Return the `names` that match a glob pattern or equal it, ignoring case. Without `patterns`, return all."""
    if not patterns:
        return list(names)
    candidates = [name for name in names if name is not None]
    selected: set[str] = set()
    for pattern in patterns:
        matches = [name for name in candidates if fnmatchcase(name.lower(), pattern.lower())]
        selected.update(matches or [match_choice(pattern, candidates, description)])
    return [name for name in names if name in selected]


def _compute_sweep_id(layers: Iterable[Layer]) -> str:
    settings = _flatten_layers(layers)
    hashed_settings = {key: settings[key] for key in sorted(settings) if key not in _KEYS_EXCLUDED_FROM_SWEEP_ID}
    return hashlib.sha256(ascii(format_settings(hashed_settings)).encode()).hexdigest()[:10]


def _format_location(entry_names: Sequence[str], point: Mapping[str, Any]) -> str:
    """Describe a position in the grid, as the prefix of an error message."""
    parts = [*entry_names, *(f"{key}={value}" for key, value in point.items())]
    return f"In the grid at {', '.join(parts)}" if parts else ""


def _format_entry_name(name: str, explicit_settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> str:
    """Append the `overrides` that contradict an entry's settings to its name, as in `LDAM (loss.name=ce)`."""
    conflicts = _find_conflicts(explicit_settings, overrides)
    return f"{name} ({format_settings(conflicts)})" if conflicts else name


def _format_column_name(
    name: str, explicit_settings: Mapping[str, Any], overrides: Mapping[str, Any], data: DataConfig
) -> str:
    """Format like `_format_entry_name`, but rename a column that is named after data which `overrides` replace."""
    mentions_source = str(explicit_settings.get("data.name", "?")).lower() in re.sub(r"\W", "", name.lower())
    is_named_after_data = explicit_settings.keys() <= _SUBSET_KEYS or mentions_source
    if not (is_named_after_data and _find_conflicts(explicit_settings, overrides).keys() & _SUBSET_KEYS):
        return _format_entry_name(name, explicit_settings, overrides)
    settings = get_data_settings(data)
    is_custom_data = "root" in settings
    dataset_name = (Path(settings["root"]).stem or data.name) if is_custom_data else data.name
    if settings["imbalance"] != "none":
        return f"{dataset_name}-{settings['imbalance']}{format_value(settings['factor'])}"
    return dataset_name if is_custom_data else f"{dataset_name}-balanced"


def _find_conflicts(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `overrides` that change a value of `settings`."""
    return {
        key: overrides[key]
        for key, value in settings.items()
        if key in overrides and format_value(overrides[key]) != format_value(value)
    }


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format settings as command-line overrides: `key=value key=value`."""
    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def format_value(value: Any) -> str:
    """Format a value in command-line syntax."""
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def format_sweep_label(row_name: str, point: Mapping[str, Any]) -> str:
    """Format a row name with one point of its sweep, as in `Focal (gamma=2)`."""
    if not point:
        return row_name
    abbreviated = {key.removesuffix(".name").rpartition(".")[2]: value for key, value in point.items()}
    is_unambiguous = len(abbreviated) == len(point)
    return f"{row_name} ({format_settings(abbreviated if is_unambiguous else point)})"
