"""Rejects a run directory that contains another experiment, or a run that was trained from other code or data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...storage import run_directory
from ...storage.checkpoint_header import read_header
from ...storage.result import load_result
from ...storage.run_directory import ACCEPTED_FILE, CHECKPOINT_FILE, CONFIG_FILE
from ...utils import console
from ...utils.errors import UserError
from ...utils.predictions import PREDICTIONS_FILE
from ...utils.text import format_list
from ..config.experiment_id import get_canonical_settings
from ..config.resolver import resolve_config
from ..config.yaml_io import read_yaml
from .job import Job
from .provenance import EDIT_PREFIX, Digests, accept_digests, find_changed_digests

_OUTPUT_PATTERNS = (
    run_directory.RESULT_FILE,
    run_directory.METRICS_FILE,
    run_directory.WEIGHTS_FILE,
    run_directory.METHOD_FILE,
    run_directory.REFERENCE_FILE,
    run_directory.CHECKPOINT_FILE,
    run_directory.ACCEPTED_FILE,
    run_directory.SPLIT_FILE,
    run_directory.OVERLAP_FILE,
    run_directory.FOLDS_FILE,
    run_directory.TRAINED_IMAGES_FILE,
    PREDICTIONS_FILE,
    "events.out.tfevents.*",
)


def validate_run_directory(job: Job) -> None:
    """Raise UserError unless `job.directory` contains this experiment, or no file that the run would overwrite."""
    config_path = job.directory / CONFIG_FILE
    if config_path.exists():
        try:
            stored_config = read_yaml(config_path)
        except UserError as error:
            raise UserError(f"{error}\nMove {job.directory} away, or choose another --out.") from error
        _validate_same_experiment(job, stored_config, config_path)
    elif conflicts := [path.name for pattern in _OUTPUT_PATTERNS for path in job.directory.glob(pattern)]:
        raise UserError(f"{job.directory} holds a {conflicts[0]} of unknown origin. Choose another --out, or move it.")


def find_changes(job: Job, digests: Digests) -> list[str]:
    """Return the keys of `digests` that differ from the stored result's or checkpoint's, and were not accepted."""
    if job.is_finished:
        try:
            result = load_result(job.directory)
        except UserError as error:
            raise UserError(f"{error}\nMove that directory away, or add --fresh.") from error
        stored_config, stored_digests = result.config, result.digests
    elif (job.directory / CHECKPOINT_FILE).exists():
        header = read_header(job.directory / CHECKPOINT_FILE)
        stored_config, stored_digests = header["config"], header["origin"]["digests"]
    else:
        return []
    _validate_same_experiment(job, stored_config, job.directory)  # config.yaml may have been edited since
    return find_changed_digests(job.directory, stored_config, stored_digests, digests)


def validate_provenance(jobs_with_digests: Sequence[tuple[Job, Digests]]) -> None:
    """Raise UserError if a stored run has other digests than the current ones. With `job.reuse`, accept the change."""
    for job, _ in jobs_with_digests:
        if job.directory.is_dir() and not (job.is_finished or (job.directory / CHECKPOINT_FILE).exists()):
            (job.directory / ACCEPTED_FILE).unlink(missing_ok=True)  # it belongs to a run that was deleted
    outdated = [(job, digests, keys) for job, digests in jobs_with_digests if (keys := find_changes(job, digests))]
    if not outdated:
        return
    changed_keys = list(dict.fromkeys(key for _, _, keys in outdated for key in keys))
    message = _describe_changes(changed_keys, [job.directory for job, _, _ in outdated])
    if all(job.reuse for job, _, _ in outdated):
        for job, digests, _ in outdated:
            accept_digests(job.directory, digests)
        console.log(f"{message} This change is now accepted, and needs no --reuse again.")
        return
    hint = "Add --fresh to archive the run directory and train again, or --reuse to accept this change."
    if current_count := len(jobs_with_digests) - len(outdated):
        hint += f" To exclude the other {current_count} from --fresh, narrow the grid, as with --rows."
    raise UserError(f"{message}\n{hint}")


def _describe_changes(changed_keys: Sequence[str], directories: Sequence[Path]) -> str:
    subjects = " and ".join(key for key in changed_keys if not key.startswith(EDIT_PREFIX))
    edits = [key.removeprefix(EDIT_PREFIX) for key in changed_keys if key.startswith(EDIT_PREFIX)]
    verb = "were" if len(directories) > 1 else "was"
    message = f"The {subjects} changed since {format_list(directories, 1)} {verb} trained."
    return f"{message} Changed code: {format_list(edits)}." if edits else message


def _validate_same_experiment(job: Job, stored_config: Mapping[str, Any], source: Path) -> None:
    if stored_config == job.config.to_dict():
        return
    try:
        other_config = resolve_config(stored_config)
    except (UserError, TypeError, ValueError) as error:
        raise UserError(f"{source} does not hold a run's config. Choose another --out, or move it.") from error
    stored, requested = (
        {"seed": config.seed} | get_canonical_settings(config) for config in (other_config, job.config)
    )
    for key in requested | stored:
        if requested.get(key) != stored.get(key):
            raise UserError(
                f"{job.directory} holds another experiment: its {key} is {stored.get(key)}, not {requested.get(key)}. "
                "Choose another --out."
            )
