"""Validation of all jobs before the first one trains, so that an invalid command fails early."""

import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ...losses import Loss
from ...storage.run_directory import CONFIG_FILE, archive_run_directory
from ...utils import console
from ...utils.errors import UserError
from ..config.schema import Config
from ..runs.job import Job
from ..runs.provenance import compute_digests
from ..runs.validation import find_changes, validate_provenance, validate_run_directory
from ..training import builders
from ..training.data_setup import get_data_arguments, load_run_data

_SAFE_IMAGE_SIZE = 224  # every network accepts images of at least this height and width


class DataSummary(NamedTuple):
    """The metadata of a dataset. The datasets of a grid may not all fit in memory at once."""

    digests: dict[str, str]
    class_names: list[str]
    class_counts: list[int]
    image_size: tuple[int, ...]
    evaluation_image_count: int  # test and validation images


def run_preflight(jobs: Sequence[Job], fresh_directories: Collection[Path] = ()) -> dict[Path, DataSummary]:
    """Validate `jobs`, archive the runs in `fresh_directories`, and return the data summary of each run directory.

    Raise UserError for invalid data or components, for a directory that holds another experiment, and for an outdated
    run. With `fresh_directories`, an outdated parent is archived instead, and a current parent is kept.
    """
    for job in jobs:
        validate_run_directory(job)
    summaries = _summarize_datasets(jobs, fresh_directories)

    current_digests = [
        (job, compute_digests(job.config, summaries[job.directory].digests))
        for job in jobs
        if job.directory not in fresh_directories
    ]
    if fresh_directories:
        outdated_directories = {job.directory for job, digests in current_digests if find_changes(job, digests)}
        fresh_directories = {*fresh_directories, *outdated_directories}
    else:
        validate_provenance(current_digests)

    pending_jobs = [job for job in jobs if job.directory in fresh_directories or not job.is_finished]
    for job in pending_jobs:
        if job.directory in fresh_directories:
            _validate_archivable(job)
        _validate_writable(job.directory)
    _validate_components(pending_jobs, summaries)

    # Children are archived first, since `--out` stores a parent inside its child's directory.
    for job in reversed(jobs):
        if job.directory in fresh_directories:
            _archive_run(job)
    return summaries


def _summarize_datasets(jobs: Sequence[Job], fresh_directories: Collection[Path]) -> dict[Path, DataSummary]:
    """Load each distinct dataset once, and return its summary by run directory."""
    summaries_by_arguments = {}
    summaries = {}
    for job in jobs:
        # A run that resumes keeps its stored split.
        run_directory = None if job.directory in fresh_directories else job.directory
        arguments = get_data_arguments(job.config, run_directory)
        if arguments not in summaries_by_arguments:
            summaries_by_arguments[arguments] = _summarize_dataset(job.config, run_directory)
        summaries[job.directory] = summaries_by_arguments[arguments]
    return summaries


def _summarize_dataset(config: Config, run_directory: Path | None) -> DataSummary:
    data = load_run_data(config, run_directory)
    return DataSummary(
        data.digests,
        data.class_names,
        data.class_counts,
        image_size=data.train.images.shape[1:3],
        evaluation_image_count=sum(len(split.labels) for split in (data.test, data.val) if split is not None),
    )


def _validate_components(jobs: Sequence[Job], summaries: Mapping[Path, DataSummary]) -> None:
    """Build the loss and the mix of every job and each distinct model, and validate the teachers that are stored."""
    distinct_models = {}
    for job in jobs:
        config, summary = job.config, summaries[job.directory]
        loss = builders.build_loss(config, summary.class_counts)
        builders.build_mix(config, summary.class_counts)
        for teacher in config.teachers:
            if teacher.config is None:
                builders.validate_teacher(teacher.directory, summary.class_names, summary.image_size)
        weights_path = (
            config.initial_weights.path if config.initial_weights and config.initial_weights.config is None else None
        )
        model_key = (repr((config.model, config.model_common)), weights_path, loss.head, summary.image_size)
        distinct_models[model_key] = (config, loss, summary.image_size)
    for config, loss, image_size in distinct_models.values():
        _validate_model(config, loss, image_size)


def _validate_model(config: Config, loss: Loss, image_size: tuple[int, ...]) -> None:
    """Build the model, which downloads and validates its initial weights. For small images, run a forward pass."""
    model = builders.build_trial_model(config, loss)
    if min(image_size) >= _SAFE_IMAGE_SIZE:
        return
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, *image_size))
    except (RuntimeError, AssertionError) as error:
        height, width = image_size
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"model.name={config.model.name} does not support images of {height}x{width} pixels: {reason}\n"
            "Choose another model, or larger images."
        ) from error


def _validate_writable(directory: Path) -> None:
    existing_path = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK)):
        raise UserError(
            f"Cannot write to {directory}: {existing_path} is not a writable directory. Choose another --out."
        )


def _validate_archivable(job: Job) -> None:
    """Raise UserError if archiving the run directory would move a path that the new run needs."""
    if not (job.directory / CONFIG_FILE).exists():
        return
    for required_path in (Path.cwd(), Path(job.config.data.root), *job.config.ancestor_paths):
        if required_path.resolve().is_relative_to(job.directory.resolve()):
            raise UserError(
                f"--fresh would move {job.directory}, which contains the required path {required_path}. "
                "Choose another --out."
            )


def _archive_run(job: Job) -> None:
    """Archive the job's run directory, and delete the checkpoints of its shared prefix."""
    if (job.directory / CONFIG_FILE).exists():
        console.log(f"Archived the previous run as {archive_run_directory(job.directory)}")
    if job.prefix_directory is not None:
        shutil.rmtree(job.prefix_directory, ignore_errors=True)
