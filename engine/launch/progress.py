"""Progress messages for a grid, with an ETA from the throughput of the runs observed so far."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ...storage.result import load_result
from ...utils.console import format_accuracy, format_duration, print_line
from ...utils.errors import UserError
from ..config.schema import Config
from ..runs.job import Job
from .preflight import DataSummary
from .scheduling import JobGroup

# The ETA is printed after every run, and also at these times.
FIRST_ETA_DELAY_SECONDS = 10
ETA_INTERVAL_SECONDS = 300

# Costs are relative to one forward and backward pass over one image.
EVALUATION_IMAGE_COST = 0.25
CACHED_FEATURE_COST = 0.01


class RunEvent(NamedTuple):
    directory: Path
    stage: Literal["started", "training", "ended"]
    completed_epochs: float = 0  # only set in the stage "training"


class EpochCost(NamedTuple):
    total: float
    training_fraction: float  # the remainder is evaluation


class Sample(NamedTuple):
    time: float
    completed_epochs: float  # including those restored from a checkpoint


@dataclass
class RunTimer:
    """The planned work of one run, and the measurement of its throughput."""

    workload: str  # runs with the same workload are assumed to have the same throughput
    epoch_cost: float
    total_epochs: int
    restored_epochs: float  # the epochs that the run restores from a checkpoint
    trained_epochs: float = 0  # the epochs that this command has trained
    start_time: float | None = None
    end_time: float | None = None
    # Throughput is measured over this window. It excludes the first epoch, a warm-up, once a second one has finished.
    window_start: Sample | None = None
    window_end: Sample | None = None
    warmup_end: Sample | None = None

    def record_progress(self, now: float, completed_epochs: float) -> None:
        sample = Sample(now, completed_epochs)
        if self.window_start is None:
            self.window_start = sample
            self.restored_epochs = completed_epochs
        elif completed_epochs % 1 == 0:
            self.window_end = sample
            if self.warmup_end is None:
                self.warmup_end = sample
            else:
                self.window_start = self.warmup_end
        elif self.trained_epochs == 0 and completed_epochs - self.restored_epochs < 0.1:
            self.window_start = sample  # a long first epoch is measured while it runs, without its slow first step
        elif self.warmup_end is None:
            self.window_end = sample
        self.trained_epochs = completed_epochs - self.restored_epochs

    @property
    def measured_seconds(self) -> float:
        if self.window_start is None or self.window_end is None:
            return 0
        return self.window_end.time - self.window_start.time

    @property
    def measured_cost(self) -> float:
        if self.window_start is None or self.window_end is None:
            return 0
        return (self.window_end.completed_epochs - self.window_start.completed_epochs) * self.epoch_cost

    @property
    def remaining_cost(self) -> float:
        if self.end_time is not None:
            return 0
        return max(self.total_epochs - self.restored_epochs - self.trained_epochs, 0) * self.epoch_cost


class GridProgress:
    """Prints a line when a run starts or ends, and the ETA of the grid.

    `run_count` includes the runs that are already finished, which are not in `groups`. `concurrency` is the number of
    groups that train at the same time.
    """

    def __init__(
        self,
        groups: Sequence[JobGroup],
        summaries: Mapping[Path, DataSummary],
        remaining_epochs: Mapping[Path, int],
        run_count: int,
        concurrency: int,
    ) -> None:
        self.jobs = {job.directory: job for group in groups for job in group}
        self.costs: dict[Path, EpochCost] = {}
        self.timers: dict[Path, RunTimer] = {}
        for directory, job in self.jobs.items():
            self.costs[directory] = estimate_epoch_cost(job.config, summaries[directory])
            self.timers[directory] = RunTimer(
                workload=get_workload_key(job.config, summaries[directory]),
                epoch_cost=self.costs[directory].total,
                total_epochs=job.config.optim.epochs,
                restored_epochs=job.config.optim.epochs - remaining_epochs[directory],
            )
        self.timer_groups = [[self.timers[job.directory] for job in group] for group in groups]
        self.run_count = run_count
        self.concurrency = concurrency
        self.started_count = self.ended_count = run_count - len(self.jobs)
        self.status = ""  # a terminal shows this below the progress bars
        self.next_update_time = 0.0
        self.next_print_time = time.monotonic() + FIRST_ETA_DELAY_SECONDS

    def handle_event(self, event: RunEvent) -> None:
        job, timer = self.jobs[event.directory], self.timers[event.directory]
        now = time.monotonic()
        if event.stage == "started":
            timer.start_time = now
            self.started_count += 1
            print_line(f"{job.name}: {self.started_count:,} of {self.run_count:,}")
        elif event.stage == "ended":
            timer.end_time = now
            self.ended_count += 1
            print_line(f"{job.name}: {_format_outcome(job)}")
            self._update_status(now, force_print=self.ended_count < self.run_count)
        else:
            # The fractional part counts training steps, which are only a part of the cost of an epoch.
            full_epochs, step_fraction = divmod(event.completed_epochs, 1)
            timer.record_progress(now, full_epochs + step_fraction * self.costs[event.directory].training_fraction)
            if now >= self.next_update_time:
                self._update_status(now, force_print=False)

    def _update_status(self, now: float, force_print: bool) -> None:
        eta_seconds = estimate_remaining_seconds(self.timer_groups, self.concurrency)
        self.next_update_time = now + 1 + len(self.jobs) / 500  # an estimate takes time linear in the number of runs
        self.status = f"{self.ended_count:,} of {self.run_count:,} runs have ended."
        if eta_seconds is not None:
            self.status += f" Grid ETA: {format_duration(eta_seconds)}"
        if force_print or (eta_seconds and now >= self.next_print_time):
            print_line(self.status)
            if eta_seconds:
                self.next_print_time = now + ETA_INTERVAL_SECONDS


def get_workload_key(config: Config, summary: DataSummary) -> str:
    """Return a key that is equal for runs with about the same step time.

    The loss, the learning rate and the float options of a method have almost no effect on it.
    """
    methods = [
        (method.name, [value for value in method.options.values() if isinstance(value, int | str)])
        for method in config.methods
    ]
    teachers = [teacher.config.model if teacher.config else teacher.path for teacher in config.teachers]
    optim, runtime = config.optim, config.runtime
    network_key = (config.model, config.model_common.tune, methods, teachers)
    data_key = (summary.image_size, config.data.augment, config.mix.name, config.data.folds)
    optim_key = (optim.name, optim.batch_size, bool(optim.sam), bool(optim.ema))
    runtime_key = (runtime.precision, runtime.compile, runtime.deterministic)
    return repr((network_key, data_key, optim_key, runtime_key))


def estimate_epoch_cost(config: Config, summary: DataSummary) -> EpochCost:
    """Estimate the cost of an epoch from its image counts. The measured throughput accounts for the model."""
    training_cost = sum(summary.class_counts) * (2 if config.optim.sam else 1)
    evaluation_interval = min(config.runtime.test_every, max(config.optim.epochs, 1))
    evaluation_cost = EVALUATION_IMAGE_COST * summary.evaluation_image_count / evaluation_interval
    cost_per_model = training_cost + evaluation_cost
    scale = (config.data.folds + 1) * (CACHED_FEATURE_COST if config.trains_on_features else 1)
    return EpochCost(total=scale * cost_per_model, training_fraction=training_cost / cost_per_model)


def estimate_remaining_seconds(groups: Sequence[Sequence[RunTimer]], concurrency: int) -> float | None:
    """Return the ETA if `concurrency` groups train at a time, or None until a throughput has been measured.

    A workload that has not run yet is assumed to have the throughput of all measured runs combined.
    """
    measured_timers = [timer for group in groups for timer in group if timer.measured_cost > 0]
    if not measured_timers:
        return None
    timers_by_workload = defaultdict(list)
    for timer in measured_timers:
        timers_by_workload[timer.workload].append(timer)
    seconds_per_cost = {workload: _compute_seconds_per_cost(timers) for workload, timers in timers_by_workload.items()}
    default_seconds_per_cost = _compute_seconds_per_cost(measured_timers)
    overhead_seconds = _estimate_overhead_seconds(measured_timers)

    group_seconds = []
    for group in groups:
        seconds = 0.0
        for timer in group:
            seconds += timer.remaining_cost * seconds_per_cost.get(timer.workload, default_seconds_per_cost)
            if timer.start_time is None:
                seconds += overhead_seconds
        group_seconds.append(seconds)
    return max(sum(group_seconds) / concurrency, max(group_seconds))


def _compute_seconds_per_cost(timers: Sequence[RunTimer]) -> float:
    return sum(timer.measured_seconds for timer in timers) / sum(timer.measured_cost for timer in timers)


def _estimate_overhead_seconds(measured_timers: Sequence[RunTimer]) -> float:
    """Estimate the time to set up and save a run. The low median excludes the one-time costs of the first run."""
    overheads = []
    for timer in measured_timers:
        if timer.start_time is not None and timer.end_time is not None:
            training_seconds = timer.trained_epochs * timer.epoch_cost * _compute_seconds_per_cost([timer])
            overheads.append(timer.end_time - timer.start_time - training_seconds)
    return max(statistics.median_low(overheads or [0]), 0)


def _format_outcome(job: Job) -> str:
    """Format the validation accuracy if there is one, so that settings are not selected on the test split."""
    try:
        result = load_result(job.directory)
    except UserError:
        return "failed; the error is reported at the end"
    split, scores = ("val", result.val) if result.val else ("test", result.test)
    return f"finished with {split} {format_accuracy(scores.accuracy, scores.balanced_accuracy)}"
