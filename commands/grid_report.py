"""The report at the end of a grid, and the record of the grid's row and column names that later reports read."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..analysis import report
from ..analysis.report.grids import GRIDS_DIRECTORY, GridRecord, build_placements, merge_placements
from ..engine.config.grid import Cell, Grid
from ..engine.config.options import match_choice
from ..storage.run_directory import RESULT_FILE
from ..utils.errors import UserError


class GridReport:
    """The report of the `cells` that this command trains, and of the grid's other finished cells and seeds."""

    def __init__(self, grid: Grid, cells: Sequence[Cell], runs_directory: Path, name: str) -> None:
        self.runs_directory = runs_directory
        self.output_directory = runs_directory / "reports" / name
        self.record_path = runs_directory / GRIDS_DIRECTORY / f"{name}.json"

        shared_settings, row_names = grid.shared_settings, grid.row_names
        is_full_grid = grid.is_covered_by(cells)
        placements = build_placements(cells, shared_settings, runs_directory)
        if not is_full_grid:
            selected_directories = {placement.directory for placement in placements}
            placements = [
                placement
                for placement in build_placements(
                    [*grid.resolve_valid_cells(), *cells], shared_settings, runs_directory
                )
                if placement.directory in selected_directories or self._find_finished_runs(placement.directory)
            ]
        reference = grid.extras.get("x-reference")
        self.record = GridRecord(
            reference=None if reference is None else match_choice(str(reference), row_names, "x-reference row"),
            shows_cost=bool(grid.extras.get("x-cost")),
            placements=merge_placements(
                placements, GridRecord.read(self.record_path).placements, row_names, is_full_grid
            ),
        )

    @contextmanager
    def save_record(self) -> Iterator[None]:
        """Write the record on entry, so that it survives if training is killed. Roll it back on UserError."""
        previous_record = GridRecord.read(self.record_path)
        new_directories = [directory for directory in self.record_path.parents if not directory.exists()]
        with suppress(OSError):  # training reports an unwritable directory
            self.record.write(self.record_path)
        try:
            yield
        except UserError:
            with suppress(OSError):
                if previous_record.placements:
                    previous_record.write(self.record_path)
                else:
                    self.record_path.unlink()
                for directory in new_directories:
                    directory.rmdir()
            raise

    def write(self) -> Path | None:
        """Write the report and return the path of report.md, or return None if no run has finished."""
        placements = [placement for placement in self.record.placements if placement.in_report]
        experiment_names = dict.fromkeys(placement.directory for placement in placements)
        run_directories = [directory for name in experiment_names for directory in self._find_finished_runs(name)]
        if not run_directories:
            return None
        record = self.record.model_copy(update={"placements": placements})
        return report.write_report(run_directories, self.output_directory, record)

    def _find_finished_runs(self, experiment_name: str) -> list[Path]:
        result_paths = (self.runs_directory / experiment_name).glob(f"seed*/{RESULT_FILE}")
        return sorted(path.parent for path in result_paths if re.fullmatch(r"seed\d+", path.parent.name))
