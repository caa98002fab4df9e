"""Planning of jobs, and their dispatch to this process, to one process per GPU, or to a SLURM cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...datasets import SOURCES
from ...models import MODELS
from ...utils import console
from ...utils.errors import TrainingError, UserError
from ..runs.job import Job
from ..runs.provenance import Origin, compute_digests
from ..training.device import choose_device, resolve_device_name
from ..training.distributed import DistributedContext, init_distributed
from .local import Failures, train_groups, train_in_processes
from .preflight import DataSummary, run_preflight
from .progress import GridProgress
from .scheduling import add_parent_jobs, count_remaining_epochs, group_jobs
from .slurm import train_on_slurm

SMALL_MODEL_STREAM_COUNT = 4


@dataclass(frozen=True)
class LaunchOptions:
    """The values of the command-line flags with these names."""

    fresh: bool = False
    reuse: bool = False
    per_gpu: int | None = None
    slurm: Mapping[str, Any] | None = None  # submitit's parameters; None trains on this machine


class _LaunchPlan(NamedTuple):
    groups: list[list[Job]]  # the unfinished jobs
    summaries: dict[Path, DataSummary]
    remaining_epochs: dict[Path, int]  # empty for a single run
    run_count: int  # including parents and finished runs


def launch_jobs(jobs: Sequence[Job], options: LaunchOptions) -> Failures | None:
    """Train the unfinished `jobs` and their parents, and return the error of each job that failed.

    Under torchrun, every rank except 0 returns None and should print nothing.
    """
    jobs = [replace(job, reuse=options.reuse) for job in jobs]
    device_names = {job.config.runtime.device for job in jobs}
    # The login node of a cluster need not have a usable GPU.
    uses_gpu = (
        options.slurm is None
        and any(resolve_device_name(name) != "cpu" for name in device_names)
        and torch.cuda.is_available()
    )
    has_device_index = any(name.startswith("cuda:") for name in device_names)
    with init_distributed(uses_gpu) as distributed:
        if distributed.size > 1 and (options.slurm is not None or has_device_index):
            raise UserError("torchrun assigns a device to each process. Remove --slurm and runtime.device=cuda:N.")
        plan = distributed.run_on_rank_zero(lambda: _plan_launch(jobs, options, distributed.size))
        stream_count = _choose_stream_count(jobs, options)
        if options.slurm is not None:
            failures = train_on_slurm(plan.groups, stream_count, options.slurm)
        elif uses_gpu and distributed.size == 1:
            gpu_count = 1 if has_device_index else min(torch.cuda.device_count(), len(plan.groups))
            failures = _train_locally(plan, distributed, stream_count, gpu_count)
        else:
            failures = _train_locally(plan, distributed, stream_count=1, device_count=1)
    if not distributed.is_rank_zero:
        return None

    # The caller only knows of the jobs that it requested, so the failures of parents are logged here.
    for directory in failures.keys() - {job.directory for job in jobs}:
        console.log_error(f"{directory}: {failures[directory]}")
    default_error = TrainingError("The process exited before the run finished. The same command resumes it.")
    return {job.directory: failures.get(job.directory, default_error) for job in jobs if not job.is_finished}


def _plan_launch(jobs: Sequence[Job], options: LaunchOptions, process_count: int) -> _LaunchPlan:
    """Add the parent jobs, run the preflight, and group the unfinished jobs. For several runs, log the epoch count."""
    if options.slurm is None:
        for runtime in {job.config.runtime for job in jobs if job.config.runtime.device.startswith("cuda")}:
            choose_device(runtime)  # raises UserError if the GPU does not exist
    fresh_directories = {job.directory for job in jobs} if options.fresh else set()
    jobs = add_parent_jobs(jobs, options.fresh)
    summaries = run_preflight(jobs, fresh_directories)
    unfinished_jobs = [job for job in jobs if not job.is_finished]
    groups = group_jobs(unfinished_jobs)
    if len(jobs) <= 1:
        return _LaunchPlan(groups, summaries, {}, len(jobs))

    def matches_origin(job: Job, origin: Origin) -> bool:
        # `origin["acceleration"]` cannot be compared, since it is only known once the trainer is built.
        digests = compute_digests(job.config, summaries[job.directory].digests)
        if not digests.items() <= origin["digests"].items() or origin["processes"] != process_count:
            return False
        if options.slurm is not None:  # the device of a compute node is unknown here
            return True
        device_context = choose_device(job.config.runtime)
        return (origin["device"], origin["precision"]) == (device_context.device.type, device_context.precision)

    # The count is only valid after the preflight, which rejects, accepts or archives the outdated runs.
    remaining_epochs = count_remaining_epochs(groups, matches_origin)
    total_epochs = sum(job.config.optim.epochs for job in jobs)
    console.log(
        f"{len(jobs):,} runs, of which {len(jobs) - len(unfinished_jobs):,} are finished. After sharing and resuming, "
        f"{sum(remaining_epochs.values()):,} of their {total_epochs:,} epochs remain to be trained."
    )
    return _LaunchPlan(groups, summaries, remaining_epochs, len(jobs))


def _train_locally(
    plan: _LaunchPlan, distributed: DistributedContext, stream_count: int, device_count: int
) -> Failures:
    progress = None
    if plan.run_count > 1 and plan.groups and distributed.is_rank_zero:
        concurrency = min(stream_count * device_count, len(plan.groups))
        progress = GridProgress(plan.groups, plan.summaries, plan.remaining_epochs, plan.run_count, concurrency)
    listener = progress.handle_event if progress else None
    if device_count > 1:
        return train_in_processes(plan.groups, stream_count, range(device_count), listener)
    return train_groups(plan.groups, stream_count, distributed, listener, lambda: progress.status if progress else "")


def _choose_stream_count(jobs: Sequence[Job], options: LaunchOptions) -> int:
    """Return the number of runs that share one GPU."""
    if len({job.config.runtime.deterministic for job in jobs}) > 1:  # the setting applies to the entire process
        return 1
    return options.per_gpu or (SMALL_MODEL_STREAM_COUNT if all(map(_can_share_gpu, jobs)) else 1)


def _can_share_gpu(job: Job) -> bool:
    """Return whether the job may share a GPU by default: it is not deterministic, and its model and data are small."""
    config = job.config
    return SOURCES[config.data.name].public and config.model.name in MODELS and not config.runtime.deterministic
