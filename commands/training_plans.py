"""The modes of the training command: a single run, which ends with a table, and a grid, which ends with a report."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..engine.config.grid import Cell, Grid
from ..engine.config.yaml_io import dump_yaml
from ..engine.launch.launcher import LaunchOptions, launch_jobs
from ..engine.launch.scheduling import DEFAULT_RUNS_DIRECTORY, count_epochs_to_train, create_job
from ..engine.runs.job import Job
from ..engine.training.builders import build_plan
from ..storage.result import read_result
from ..utils import console
from ..utils.errors import TrainingError, UserError, convert_to_user_error
from .result_table import print_result


class SingleRunPlan:
    """The one job of a config without a grid."""

    def __init__(self, cell: Cell, run_directory: Path | None) -> None:
        job = Job(cell.config, run_directory) if run_directory else create_job(DEFAULT_RUNS_DIRECTORY, cell.config)
        self.jobs = [job]

    def print_dry_run(self, fresh: bool) -> None:
        """Print the config and its training plan, which does not depend on `fresh`."""
        config = self.jobs[0].config
        plan = build_plan(config)
        if "source" in plan:  # a source defers the entries that need another scan of its files
            with convert_to_user_error():
                plan["source"] = {key: value() if callable(value) else value for key, value in plan["source"].items()}
        sys.stdout.write(dump_yaml({"config": config.to_dict(), "plan": plan}))

    def train(self, options: LaunchOptions) -> None:
        job = self.jobs[0]
        was_finished = job.is_finished and not options.fresh
        failures = launch_jobs(self.jobs, options)
        if failures is None:  # under torchrun, only rank 0 prints
            return
        if failures:
            raise failures[job.directory]
        print_result(read_result(job.directory))
        console.log(f"{'Finished earlier' if was_finished else 'Saved'} in {job.directory}")


class GridPlan:
    """The jobs of the selected `cells` of a grid. Cells that resolve to the same run share one job."""

    def __init__(self, cells: Sequence[Cell], runs_directory: Path | None, name: str, grid: Grid) -> None:
        self.cells = cells
        self.runs_directory = runs_directory or DEFAULT_RUNS_DIRECTORY
        self.name = name
        self.grid = grid
        jobs_by_directory: dict[Path, Job] = {}
        for cell in cells:
            job = create_job(self.runs_directory, cell.config)
            jobs_by_directory.setdefault(job.directory, replace(job, label=cell.label))
        self.jobs = list(jobs_by_directory.values())

    def print_dry_run(self, fresh: bool) -> None:
        """Print the configs, and the number of epochs that the same command would train."""
        configs = [cell.config.to_dict() for cell in self.cells]
        epoch_count = count_epochs_to_train(self.jobs, fresh=fresh)
        sys.stdout.write(dump_yaml({"runs": configs, "epochs_to_train": epoch_count}))

    def train(self, options: LaunchOptions) -> None:
        from .grid_report import GridReport  # lazy, because a single run does not need the report package

        report = GridReport(self.grid, self.cells, self.runs_directory, self.name)
        with report.save_record():
            failures = launch_jobs(self.jobs, options)
        if failures is None:  # under torchrun, only rank 0 writes the report
            return
        try:
            if report_path := report.write():
                console.log(f"The report is {report_path}")
        except UserError as error:
            if not failures:
                raise
            console.log_error(str(error))
        if failures:
            lines = [f"{directory}: {error}" for directory, error in failures.items()]
            raise TrainingError("\n".join([f"{len(failures)} of {len(self.jobs)} runs failed:", *lines]))
