"""Groups experiments by their data, with one row per experiment, and selects the winner of each sweep."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...engine.config.grid import format_sweep_label
from .experiments import Experiment, Settings, select_best_on_validation
from .grids import Placement
from .published import get_recipe_key
from .row_labels import (
    DATA_KEYS,
    build_refit_labels,
    build_row_labels,
    find_varying_keys,
    format_data_label,
    format_dataset_name,
    format_differences,
    is_default,
    join_labels,
)

MAX_PLOTTED_ROWS = 8  # a figure with more lines is hard to read


@dataclass(eq=False)
class Row:
    label: str
    experiment: Experiment
    differences: str  # the `key=value` pairs that differ within the group
    base_name: str  # its name in a grid, paper or config file, without the suffixes of `label`; empty if it has none
    point: Mapping[str, Any]  # its values in a sweep
    lost_sweep: bool = False  # whether another point of its sweep was selected on validation


class Sweep(NamedTuple):
    name: str
    rows: list[Row]
    winner: Row | None  # None without a validation split


@dataclass(eq=False)
class DataGroup:
    """The experiments that were trained and tested on the same images."""

    title: str
    shared_settings: Settings  # the non-default settings that all rows have
    all_rows: list[Row]
    sweeps: list[Sweep]
    references: list[Row] = field(default_factory=list)  # several if another grid axis splits the reference row

    @property
    def rows(self) -> list[Row]:
        """The rows that tables and figures show. A sweep is represented by its winner."""
        return [row for row in self.all_rows if not row.lost_sweep]

    @property
    def dataset_name(self) -> str:
        return format_dataset_name(self.all_rows[0].experiment.settings)

    def rank_rows(self) -> list[Row]:
        """Return the reference, then sweep winners, other named rows, unnamed rows and refits, each best first."""
        winners = {sweep.winner for sweep in self.sweeps}
        return sorted(
            self.rows,
            key=lambda row: (
                row is not self.references[0],
                bool(row.experiment.refit),
                not row.base_name,
                row not in winners,
                -row.experiment.selection_score,
            ),
        )

    def select_plotted_rows(self) -> list[Row]:
        """Return the `MAX_PLOTTED_ROWS` top-ranked rows in table order."""
        top_rows = self.rank_rows()[:MAX_PLOTTED_ROWS]
        return [row for row in self.rows if row in top_rows]

    def find_rows(self, name: str) -> list[Row]:
        """Return the rows whose label is `name`, or else those whose `base_name` is. Case is ignored."""
        name = name.strip().casefold()
        if matches := [row for row in self.all_rows if row.label.casefold() == name]:
            return matches
        return [row for row in self.rows if row.base_name.casefold() == name and not row.experiment.refit]


def build_data_groups(
    experiments: Sequence[Experiment],
    placements: Sequence[Placement],
    recipe_names: Mapping[str, str],
    reference: str | None,
) -> list[DataGroup]:
    """Group `experiments` by data. Rows are named and ordered by `placements`, and then by `recipe_names`."""
    recipe_order = {key: index for index, key in enumerate(recipe_names)}
    experiments_by_data: dict[tuple[str, str], list[Experiment]] = defaultdict(list)
    for experiment in sorted(experiments, key=lambda experiment: _get_sort_key(experiment, recipe_order)):
        experiments_by_data[format_data_label(experiment.settings), experiment.data_digest].append(experiment)
    version_counts = Counter(label for label, _ in experiments_by_data)
    named_placements = [(placement.key, placement) for placement in placements if placement.row]

    groups = []
    for (label, digest), members in experiments_by_data.items():
        title = label if version_counts[label] == 1 else f"{label} (images {digest[:8]})"
        member_keys = {experiment.key for experiment in members}
        member_placements = [placement for key, placement in named_placements if key in member_keys]
        group = _build_group(title, members, member_placements, recipe_names)
        first_row = group.rows[0]
        group.references = group.find_rows(reference or first_row.base_name or first_row.label) or [first_row]
        groups.append(group)
    return groups


def _get_sort_key(experiment: Experiment, recipe_order: Mapping[str, int]) -> tuple:
    """Order by named recipe, then by the number of non-default components, then by value. Refits follow their run."""
    settings = experiment.settings
    recipe_index = recipe_order.get(get_recipe_key(settings), len(recipe_order))
    component_count = sum(not is_default(key, value) for key, value in settings.items() if key.endswith(".name"))
    values = [(value, "") if isinstance(value, int | float) else (0, str(value)) for value in settings.values()]
    refit_method = experiment.refit.method if experiment.refit else ""
    return recipe_index, component_count, values, experiment.code_digest, refit_method


def _build_group(
    title: str, experiments: list[Experiment], placements: list[Placement], recipe_names: Mapping[str, str]
) -> DataGroup:
    experiments_by_key = defaultdict(list)  # refits and other code versions share a key
    for experiment in experiments:
        experiments_by_key[experiment.key].append(experiment)
    settings_by_key = {key: versions[0].settings for key, versions in experiments_by_key.items()}
    all_settings = list(settings_by_key.values())
    differences_by_key = dict(zip(settings_by_key, format_differences(all_settings), strict=True))
    refit_labels = build_refit_labels(experiments)

    unique_rows: dict[tuple[str, Experiment], Row] = {}
    rows_by_sweep: dict[str, list[Row]] = defaultdict(list)
    for entry_label, entry in build_row_labels(settings_by_key, differences_by_key, placements, recipe_names):
        for placement in entry.placements:
            point_label = format_sweep_label(entry_label, placement.point)
            for experiment in experiments_by_key[placement.key]:
                refit_label = refit_labels.get(experiment)
                label = join_labels(point_label, experiment.code_mark, refit_label, experiment.reused_mark)
                if (label, experiment) in unique_rows:
                    continue
                row = Row(label, experiment, differences_by_key[experiment.key], entry.row or "", placement.point)
                unique_rows[label, experiment] = row
                if entry.is_sweep:
                    rows_by_sweep[entry_label].append(row)

    rows = list(unique_rows.values())
    sweeps = [_resolve_grid_sweep(name, members) for name, members in rows_by_sweep.items()] or _infer_sweeps(rows)
    return DataGroup(
        title, _get_shared_settings(all_settings), rows, [sweep for sweep in sweeps if len(sweep.rows) > 1]
    )


def _get_shared_settings(all_settings: Sequence[Settings]) -> Settings:
    excluded_keys = {*find_varying_keys(all_settings), *DATA_KEYS}  # the labels and the title show these
    return {
        key: value
        for key, value in all_settings[0].items()
        if key not in excluded_keys and not is_default(key, value) and all(key in other for other in all_settings)
    }


def _build_sweep(name: str, rows: list[Row]) -> Sweep:
    best = select_best_on_validation([row.experiment for row in rows])
    return Sweep(name, rows, next((row for row in rows if row.experiment is best), None))


def _resolve_grid_sweep(name: str, rows: list[Row]) -> Sweep:
    """Select the winner, and set `lost_sweep` on the other points and their refits."""
    sweep = _build_sweep(name, [row for row in rows if not row.experiment.refit])
    if sweep.winner:
        best = sweep.winner.experiment
        for row in rows:
            row.lost_sweep = (row.experiment.key, row.experiment.code_digest) != (best.key, best.code_digest)
    return sweep


def _infer_sweeps(rows: list[Row]) -> list[Sweep]:
    """Return one sweep if `rows` differ in a single numeric key. Unlike in a grid's sweep, every row stays visible."""
    trained_rows = [row for row in rows if not row.experiment.refit]
    keys = {pair.partition("=")[0] for row in trained_rows for pair in row.differences.split()}
    if len(keys) != 1:
        return []
    (key,) = keys
    if not all(type(row.experiment.settings.get(key)) in (int, float) for row in trained_rows):
        return []
    for row in trained_rows:
        row.point = {key: row.experiment.settings[key]}
    return [_build_sweep(key, trained_rows)]
