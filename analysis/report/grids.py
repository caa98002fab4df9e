"""Stores a grid's row and column names in `runs/.grids/NAME.json`, so that later reports use the same names."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from ...engine.config.experiment_id import get_canonical_settings
from ...engine.config.grid import Cell, format_settings, format_value
from ...engine.launch.scheduling import create_job
from ...utils.files import write_atomically
from .experiments import Experiment, Run, Settings, get_fingerprint

GRIDS_DIRECTORY = ".grids"


class Placement(BaseModel, populate_by_name=True):
    """The position of one experiment in a grid's table. The field names and aliases are storage keys."""

    directory: str = Field(default="", validation_alias="folder", serialization_alias="folder")  # the experiment's name
    row: str | None = None
    column: str | None = None
    row_in_file: str | None = None  # `row` before an override changed it
    column_in_file: str | None = None
    point: dict[str, Any] = {}  # as in `Cell`
    sweep: str = ""  # as in `Cell`
    shared: dict[str, str] = {}  # what the grid's file and command line set for all cells
    in_report: bool = True  # False if it remains from a previous command, and the grid's report omits it
    settings: Settings = Field({}, exclude=True)  # not stored; `attach_settings` restores it from the finished runs

    @property
    def key(self) -> str:
        return get_fingerprint(self.settings)


class GridRecord(BaseModel):
    """The content of `runs/.grids/NAME.json`."""

    reference: str | None = None
    shows_cost: bool = False
    placements: list[Placement] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return an empty record if `path` is missing or corrupt, since it holds only names."""
        try:
            return cls.model_validate(json.loads(path.read_bytes()))
        except (OSError, ValueError, RecursionError):
            return cls()

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(self.model_dump(exclude_defaults=True, by_alias=True), default=str).encode())


def build_placements(cells: Iterable[Cell], shared_settings: Mapping[str, Any], root: Path) -> list[Placement]:
    """Return one placement for all seeds of each cell. `root` contains the experiment directories."""
    shared = {key: format_value(value) for key, value in shared_settings.items() if key != "seed"}
    unique_cells = {}
    for cell in cells:
        directory = create_job(root, cell.config).directory.parent.name
        unique_cells[directory, cell.row, cell.column, format_settings(cell.point)] = cell
    return [
        Placement(
            directory=directory,
            row=cell.row,
            column=cell.column,
            row_in_file=cell.position[0],
            column_in_file=cell.position[1],
            point=cell.point,
            sweep=cell.sweep,
            shared=shared,
            settings=get_canonical_settings(cell.config),
        )
        for (directory, *_), cell in unique_cells.items()
    ]


def merge_placements(
    current: list[Placement], previous: Sequence[Placement], row_names: Sequence[str], is_full_grid: bool
) -> list[Placement]:
    """Return `current` and the `previous` placements that it does not replace, in the order of `row_names`.

    The previous placements stay in the grid's report only if the command trains a part of the grid.
    """

    def get_cell_key(placement: Placement) -> tuple:
        return placement.row, placement.column, format_settings(placement.point), format_settings(placement.shared)

    current_cells = {get_cell_key(placement) for placement in current}
    current_directories = {placement.directory for placement in current}
    current_rows = {(placement.directory, placement.row_in_file) for placement in current}
    row_order: dict[str | None, int] = {name: index for index, name in enumerate(row_names)} or {None: 0}
    merged = list(current)
    for placement in previous:
        row_exists = placement.row_in_file in row_order
        # An experiment may be both a row and a point in another row's sweep. Any other new name replaces the old one.
        is_renamed = placement.directory in current_directories and not (placement.sweep and row_exists)
        is_replaced = (
            get_cell_key(placement) in current_cells or (placement.directory, placement.row_in_file) in current_rows
        )
        if not (is_renamed or is_replaced):
            in_report = placement.in_report and row_exists and not is_full_grid
            merged.append(placement.model_copy(update={"in_report": in_report}))
    return sorted(merged, key=lambda placement: row_order.get(placement.row_in_file, len(row_order)))


def load_grid_records(experiments: Sequence[Experiment]) -> GridRecord:
    """Merge the records of the grids that trained `experiments`. If several name an experiment, the newest wins."""
    names_by_root: dict[Path, set[str]] = defaultdict(set)
    for directory in {_get_experiment_directory(run) for experiment in experiments for run in experiment.runs}:
        names_by_root[directory.parent].add(directory.name)
    paths = [path for root in names_by_root for path in (root / GRIDS_DIRECTORY).glob("*.json")]

    merged = GridRecord()
    named_directories: set[str] = set()
    for path in sorted(paths, key=lambda path: (-path.stat().st_mtime_ns, path)):
        record = GridRecord.read(path)
        directories = names_by_root[path.parents[1]]
        placements = [
            placement
            for placement in record.placements
            if placement.directory in directories and (placement.sweep or placement.directory not in named_directories)
        ]
        if placements and not merged.placements:
            merged.reference, merged.shows_cost = record.reference, record.shows_cost
        merged.placements += placements
        named_directories |= {placement.directory for placement in placements if placement.row}
    return merged


def attach_settings(placements: Iterable[Placement], experiments: Iterable[Experiment]) -> list[Placement]:
    """Fill in the `settings` of stored placements, and drop the stored placements that have no finished run."""
    settings_by_directory = {
        _get_experiment_directory(run).name: experiment.settings
        for experiment in experiments
        for run in experiment.runs
    }
    return [
        placement.model_copy(update={"settings": settings})
        for placement in placements
        if (settings := placement.settings or settings_by_directory.get(placement.directory))
    ]


def _get_experiment_directory(run: Run) -> Path:
    return run.training_directory.absolute().parent
