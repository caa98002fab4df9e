"""Train the missing runs of results/plan.yaml, and store their records in results/."""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from longtail.commands.arguments import Parser, pause_garbage_collection
from longtail.engine.config.yaml_io import read_yaml
from longtail.storage.result import read_result
from longtail.utils import console
from longtail.utils.errors import TrainingError, UserError
from longtail.utils.files import PACKAGE_ROOT
from longtail.utils.system import bind_threads

# Modules that load torch are imported inside functions, because `bind_threads` must run first.
if TYPE_CHECKING:
    from longtail.engine.config.schema import Config
    from longtail.engine.runs.job import Job

RESULTS_DIRECTORY = PACKAGE_ROOT / "results"
MAX_MINUTES = 10**6
REPORT_SECONDS = 45  # reserved for rebuilding the report, up to half of --minutes
ALARM_REPEAT_SECONDS = 10  # the alarm repeats, because Python discards an exception that is raised in a finalizer


class Step(BaseModel):
    """An entry of the plan."""

    model_config = ConfigDict(extra="forbid")

    config: Path
    overrides: list[str] = []
    rows: list[str] = []
    columns: list[str] = []
    seeds: list[int] = [0]
    into: Literal["runs", "holdout"] = "runs"
    winner_on: list[str] = []

    def __str__(self) -> str:
        tokens = [str(self.config), *self.overrides, *self.rows, *self.columns, f"seeds {self.seeds}"]
        return ("the winner of " if self.winner_on else "") + " ".join(tokens)

    @property
    def collection(self) -> Path:
        """The directory that receives the records of this step."""
        return RESULTS_DIRECTORY / self.into


class StepJobs(NamedTuple):
    """A step and the jobs that it expands to."""

    step: Step
    jobs: list["Job"]


class DeadlineExceeded(KeyboardInterrupt):
    """Interrupts training like Ctrl-C: the checkpoints are preserved, and the next call resumes from them."""


def main(argv: Sequence[str]) -> int:
    start_time = time.monotonic()
    parser = Parser("scripts/record.sh", description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--minutes", type=float, metavar="N", help="train for at most N minutes; the next call resumes")
    task.add_argument("--list", action="store_true", help="count the runs of each step that have no record")
    task.add_argument("--pack", type=Path, metavar="FILE.zip", help="pack the records that git does not track")
    task.add_argument("--merge", type=Path, metavar="FILE.zip", help="add the records of an archive from --pack")
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="output directory; default: runs")
    args = parser.parse_args(argv)
    if args.minutes is not None and not 0 < args.minutes <= MAX_MINUTES:
        raise UserError(f"--minutes must be above 0 and at most {MAX_MINUTES:,}, got {args.minutes:g}.")

    bind_threads([])
    with pause_garbage_collection():
        from . import records

    if args.list:
        print("\n".join(describe_progress(step, args.out) for step in read_plan()))
        return 0
    if args.pack:
        print(f"Packed {records.pack_records(RESULTS_DIRECTORY, args.pack)} records into {args.pack}.")
        return 0

    succeeded = True
    if args.merge:
        print(f"Added {len(records.merge_records(RESULTS_DIRECTORY, args.merge))} records.")
    else:
        total_seconds = 60 * args.minutes
        training_seconds = max(total_seconds - REPORT_SECONDS, total_seconds / 2)
        succeeded = train_until(start_time + training_seconds, args.out)
    if records.is_report_stale(RESULTS_DIRECTORY):
        rebuild_report()
    return 0 if succeeded else 1


def read_plan() -> list[Step]:
    return [Step(**step) for step in read_yaml(RESULTS_DIRECTORY / "plan.yaml")["steps"]]


def describe_progress(step: Step, output_directory: Path) -> str:
    from . import records

    jobs = create_step_jobs(step, output_directory)
    if not jobs:
        return f"{step}: waits for the search"
    missing_count = sum(not records.is_recorded(job.directory, step.collection) for job in jobs)
    return f"{step}: {missing_count} of {len(jobs)} to run"


def create_step_jobs(step: Step, output_directory: Path) -> list["Job"]:
    """Return one job per run directory. A `winner_on` step has none until its search is recorded."""
    from longtail.engine.config.grid import load_grid_cells
    from longtail.engine.launch.scheduling import create_job

    overrides = [*step.overrides, f"seed={step.seeds}"]
    cells = load_grid_cells(PACKAGE_ROOT / "configs" / step.config, overrides, step.rows, step.columns)
    configs = [cell.config for cell in cells]
    if step.winner_on:
        search_jobs = [create_job(RESULTS_DIRECTORY / "holdout", config) for config in configs]
        configs = _select_winners(step.winner_on, search_jobs)
    jobs = [create_job(output_directory, config) for config in configs]
    return list({job.directory: job for job in jobs}.values())


def train_until(deadline: float, output_directory: Path) -> bool:
    """Train the plan in order until `time.monotonic()` reaches `deadline`. Return whether no step failed.

    A failed step does not stop the later ones.
    """
    errors: list[Exception] = []
    for batch in iter_step_batches(read_plan(), output_directory):
        try:
            with _interrupt_at(deadline):
                _train_batch(batch, errors)
        except KeyboardInterrupt:
            steps = "; ".join(str(step) for step, _ in batch)
            console.log(f"Stopped during {steps}. The same command resumes from the checkpoints in {output_directory}.")
            break
        finally:
            _record_finished_runs(batch)
    return not errors


def iter_step_batches(steps: Sequence[Step], output_directory: Path) -> Iterator[list[StepJobs]]:
    """Yield the consecutive steps to launch together. The caller must record each batch before it requests the next.

    Several runs share a GPU, so a step with a single run would leave most of it idle. On the CPU, a batch is one step.
    """
    batch: list[StepJobs] = []
    for step in steps:
        if batch and step.winner_on:  # the batch may contain the search, whose records determine the jobs of `step`
            yield batch
            batch = []
        step_jobs = StepJobs(step, create_step_jobs(step, output_directory))
        if batch and not _can_launch_together([*batch, step_jobs]):
            yield batch
            batch = []
        batch.append(step_jobs)
    if batch:
        yield batch


def rebuild_report() -> None:
    subprocess.run([PACKAGE_ROOT / "scripts/results.sh"], env=os.environ | {"PYTHON": sys.executable}, check=True)


def _can_launch_together(batch: Sequence[StepJobs]) -> bool:
    """Return whether all jobs use a GPU, and a single launch would start them in plan order.

    The launcher sorts jobs by seed and data, which can move a later step ahead of an earlier one.
    """
    from longtail.engine.launch.scheduling import add_parent_jobs, group_jobs

    if not all(_uses_gpu(job) for _, jobs in batch for job in jobs):
        return False
    step_indices: dict[Path, int] = {}
    for index, step_jobs in enumerate(batch):
        for job in add_parent_jobs(_find_missing_jobs([step_jobs])):
            step_indices.setdefault(job.directory, index)
    groups = group_jobs([job for job in add_parent_jobs(_find_missing_jobs(batch)) if not job.is_finished])
    launch_order = [min(step_indices[job.directory] for job in group) for group in groups]
    return launch_order == sorted(launch_order)


def _uses_gpu(job: "Job") -> bool:
    from longtail.engine.training.device import resolve_device_name

    try:
        return resolve_device_name(job.config.runtime.device) != "cpu"
    except UserError:  # the launcher reports an unusable device
        return False


def _find_missing_jobs(batch: Sequence[StepJobs]) -> list["Job"]:
    """Return the jobs that are neither finished nor recorded, in plan order and without duplicates."""
    from . import records

    missing_jobs: dict[Path, Job] = {}
    for step, jobs in batch:
        for job in jobs:
            if not job.is_finished and not records.is_recorded(job.directory, step.collection):
                missing_jobs.setdefault(job.directory, job)
    return list(missing_jobs.values())


def _train_batch(batch: Sequence[StepJobs], errors: list[Exception]) -> None:
    """Launch the missing jobs of `batch`. Log each error and append it to `errors`."""
    from longtail.engine.launch.launcher import LaunchOptions, launch_jobs

    missing_jobs = _find_missing_jobs(batch)
    if not missing_jobs:
        return
    try:
        failures = launch_jobs(missing_jobs, LaunchOptions()) or {}
    except (UserError, TrainingError) as error:
        if len(batch) == 1:
            console.log_error(str(error))
            errors.append(error)
            return
        # The launcher rejects all jobs if one fails its preflight check. Separate launches isolate the invalid step.
        for step_jobs in batch:
            _train_batch([step_jobs], errors)
        return
    for run_directory, failure in failures.items():
        console.log_error(f"{run_directory}: {failure}")
        errors.append(failure)


def _record_finished_runs(batch: Sequence[StepJobs]) -> None:
    from longtail.engine.launch.scheduling import add_parent_jobs

    from . import records

    for step, jobs in batch:
        for job in add_parent_jobs(jobs, fresh=True):  # `fresh` includes the parents of finished jobs
            if job.is_finished and (record_directory := records.add_record(job.directory, step.collection)):
                console.log(f"Recorded {record_directory}")


def _select_winners(dataset_names: Sequence[str], search_jobs: Sequence["Job"]) -> list["Config"]:
    """Return the best config of the search for each dataset, without the holdout; or [] if a run has no record."""
    from longtail.engine.config.loading import merge_layers, nest_dotted_keys
    from longtail.engine.config.resolver import resolve_config

    if not all(job.is_finished for job in search_jobs):
        return []
    configs = []
    for dataset_name in dataset_names:
        # A dataset that the search does not cover uses the winner over all datasets.
        candidates = [job for job in search_jobs if job.config.data.name == dataset_name] or search_jobs
        overrides = nest_dotted_keys({"data.name": dataset_name, "data.holdout": 0})
        configs.append(resolve_config(merge_layers([_select_best_config(candidates).to_dict(), overrides])))
    return configs


def _select_best_config(jobs: Sequence["Job"]) -> "Config":
    """Return the config with the highest balanced validation accuracy, averaged over seeds."""
    from longtail.engine.config.experiment_id import build_experiment_name

    scores = defaultdict(list)
    for job in jobs:
        scores[build_experiment_name(job.config)].append(read_result(job.directory)["val"]["balanced_accuracy"])
    return max(jobs, key=lambda job: statistics.fmean(scores[build_experiment_name(job.config)])).config


@contextmanager
def _interrupt_at(deadline: float) -> Iterator[None]:
    """Raise DeadlineExceeded in the block when `time.monotonic()` reaches `deadline`."""

    def raise_deadline_exceeded(*_: object) -> None:
        raise DeadlineExceeded

    remaining_seconds = deadline - time.monotonic()
    if remaining_seconds <= 0:
        raise DeadlineExceeded
    previous_handler = signal.signal(signal.SIGALRM, raise_deadline_exceeded)
    signal.setitimer(signal.ITIMER_REAL, remaining_seconds, ALARM_REPEAT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except UserError as error:
        console.log_error(str(error))
        sys.exit(2)
