"""Assignment of run directories, and ordering of jobs so that parents come first and shared epochs are trained once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...storage.checkpoint_header import read_header
from ...storage.run_directory import CHECKPOINT_FILE, CONFIG_FILE
from ...utils.errors import UserError
from ..config.experiment_id import build_experiment_name, build_prefix_name, count_prefix_epochs, get_canonical_settings
from ..config.rebalancing import is_resampled, is_weighted
from ..config.resolver import resolve_config
from ..config.schema import ComponentConfig, Config, Parent
from ..config.yaml_io import read_yaml
from ..runs.job import Job
from ..runs.provenance import Origin

DEFAULT_RUNS_DIRECTORY = Path("runs")
SHARED_DIRECTORY_NAME = ".shared"
PARENTS_DIRECTORY_NAME = "parents"

JobGroup = Sequence[Job]  # trained in order, since a job may need the shared prefix or the weights of an earlier one
OriginPredicate = Callable[[Job, Origin], bool]  # whether the job would train with this origin


def create_job(root: Path, config: Config) -> Job:
    """Create the job for `config`, with the run directory `root/<experiment name>/seed<N>`."""
    name = build_experiment_name(config)
    # The name does not hash options that are at their defaults. After a default is edited, the directory with that
    # name may therefore hold another experiment, and this one uses the name that hashes all options.
    fallback_name = build_experiment_name(config, hash_all_options=True)
    if fallback_name != name and _contains_other_experiment(root / name, config):
        name = fallback_name
    return Job(config, root / name / f"seed{config.seed}", root / SHARED_DIRECTORY_NAME / build_prefix_name(config))


def add_parent_jobs(jobs: Iterable[Job], fresh: bool = False) -> list[Job]:
    """Insert a job for each parent config before its child, and store the parents' directories in the child's config.

    The parents of a finished job are only inserted if `fresh` is set.
    """
    jobs_by_directory: dict[Path, Job] = {}

    def add_with_ancestors(job: Job, requested_job: Job) -> None:
        if any(parent.config for parent in job.config.parents):
            job = replace(job, config=_assign_parent_directories(job.config, requested_job))
            for parent in job.config.parents:
                if parent.config and (fresh or not job.is_finished) and parent.directory not in jobs_by_directory:
                    parent_job = _create_parent_job(requested_job, parent.config)
                    add_with_ancestors(replace(parent_job, reuse=requested_job.reuse), requested_job)
        # A run that is both a parent and a cell of the grid keeps the label of the cell.
        if job.directory not in jobs_by_directory or job.label:
            jobs_by_directory[job.directory] = job

    for job in jobs:
        add_with_ancestors(job, job)
    return list(jobs_by_directory.values())


def group_jobs(jobs: Sequence[Job]) -> list[list[Job]]:
    """Partition `jobs` into independent groups, which can be trained concurrently.

    Groups are ordered by seed, so that an interrupted table has one seed of every cell. Within a seed, groups with the
    same data are adjacent, so that it is loaded once.
    """
    jobs_by_prefix = defaultdict(list)
    for job in jobs:
        jobs_by_prefix[job.prefix_directory or job.directory].append(job)

    group_by_directory: dict[Path, list[Job]] = {}
    for members in jobs_by_prefix.values():
        prefix_lengths = {count_prefix_epochs(job.config) for job in members}
        # The job with the longest prefix goes first, and saves a checkpoint wherever another one branches off.
        members.sort(key=lambda job: count_prefix_epochs(job.config), reverse=True)
        group = [_assign_shared_epochs(job, prefix_lengths) for job in members]
        group_by_directory |= {job.directory: group for job in group}

    # Merge the group of each child with the groups of its parents.
    for job in jobs:
        for parent in job.config.parents:
            parent_group = group_by_directory.get(parent.directory) if parent.config else None
            child_group = group_by_directory[job.directory]
            if parent_group is not None and parent_group is not child_group:
                group = sorted([*parent_group, *child_group], key=lambda member: _get_dependency_depth(member.config))
                group_by_directory |= {member.directory: group for member in group}

    groups = {id(group): group for group in group_by_directory.values()}.values()
    seed_indices = {seed: index for index, seed in enumerate(dict.fromkeys(job.config.seed for job in jobs))}
    data_indices = {data: index for index, data in enumerate(dict.fromkeys(job.config.data for job in jobs))}
    return sorted(groups, key=lambda group: (seed_indices[group[0].config.seed], data_indices[group[0].config.data]))


def count_remaining_epochs(
    groups: Iterable[JobGroup], matches_origin: OriginPredicate, fresh_directories: Collection[Path] = ()
) -> dict[Path, int]:
    """Return the number of epochs that each job will train, after those it restores from a checkpoint.

    The checkpoints of the runs in `fresh_directories` and their shared prefixes are ignored, as `--fresh` removes them.
    """
    jobs = [job for group in groups for job in group]
    fresh_prefixes = {job.prefix_directory for job in jobs if job.directory in fresh_directories}
    planned_prefixes: dict[Path | None, set[int]] = defaultdict(set)  # the checkpoints that earlier jobs will save
    remaining_epochs = {}
    for job in jobs:
        prefix_lengths = set(planned_prefixes[job.prefix_directory])
        if job.prefix_directory not in fresh_prefixes:
            prefix_lengths |= _list_stored_prefix_lengths(job, matches_origin)
        max_length = count_prefix_epochs(job.config)
        restored_epochs = max((length for length in prefix_lengths if length <= max_length), default=0)

        saves_prefixes = True
        checkpoint_path = job.directory / CHECKPOINT_FILE
        if job.directory not in fresh_directories and checkpoint_path.exists():
            header = read_header(checkpoint_path)
            if len(header["rows"]) >= restored_epochs:
                restored_epochs = len(header["rows"])
                # A run that resumes from another origin, as with --reuse, shares none of its epochs.
                saves_prefixes = matches_origin(job, header["origin"])

        remaining_epochs[job.directory] = job.config.optim.epochs - restored_epochs
        if saves_prefixes:
            planned_prefixes[job.prefix_directory] |= {epoch for epoch in job.shared_epochs if epoch > restored_epochs}
    return remaining_epochs


def count_epochs_to_train(jobs: Iterable[Job], fresh: bool = False) -> int:
    """Count the epochs of `jobs` and their parents for a dry run, which loads no data.

    This assumes that the data and the device have not changed since the stored checkpoints were saved.
    """
    jobs = list(jobs)
    fresh_directories = {job.directory for job in jobs} if fresh else set()
    pending = [job for job in add_parent_jobs(jobs, fresh) if job.directory in fresh_directories or not job.is_finished]
    return sum(count_remaining_epochs(group_jobs(pending), lambda job, origin: True, fresh_directories).values())


def _contains_other_experiment(experiment_directory: Path, config: Config) -> bool:
    config_path = next(experiment_directory.glob(f"*/{CONFIG_FILE}"), None)
    if config_path is None:
        return False
    try:
        stored_config = resolve_config(read_yaml(config_path))
    except UserError:  # the preflight reports a corrupt config.yaml
        return False
    return get_canonical_settings(stored_config) != get_canonical_settings(config)


def _create_parent_job(requested_job: Job, parent_config: Config) -> Job:
    """Create the job for an ancestor of `requested_job`, under the same root directory.

    A single run with `--out` has no root. Its parents are stored inside it, unless runs/ has them finished.
    """
    if requested_job.prefix_directory is not None:
        return create_job(requested_job.prefix_directory.parents[1], parent_config)
    nested_job = create_job(requested_job.directory / PARENTS_DIRECTORY_NAME, parent_config)
    default_job = create_job(DEFAULT_RUNS_DIRECTORY, parent_config)
    if default_job.is_finished and not nested_job.directory.exists():
        return default_job
    return replace(nested_job, prefix_directory=None)


def _assign_parent_directories(config: Config, requested_job: Job) -> Config:
    """Return `config` with the run directory of every parent config filled in, recursively."""

    def assign(value: Any) -> Any:
        if isinstance(value, ComponentConfig):
            return ComponentConfig(value.name, {key: assign(option) for key, option in value.options.items()})
        if isinstance(value, Parent) and value.config:
            directory = _create_parent_job(requested_job, value.config).directory
            return Parent(str(directory), _assign_parent_directories(value.config, requested_job))
        return value

    return replace(config, initial_weights=assign(config.initial_weights), method=assign(config.method))


def _get_dependency_depth(config: Config) -> int:
    """Return 0 for a config without a parent config, 1 for its child, and so on."""
    return max((1 + _get_dependency_depth(parent.config) for parent in config.parents if parent.config), default=0)


def _assign_shared_epochs(job: Job, prefix_lengths: set[int]) -> Job:
    """Return `job` with the epochs after which it saves a checkpoint that other runs can resume from."""
    if job.prefix_directory is None:
        return job
    config, optim = job.config, job.config.optim
    candidates = set(prefix_lengths)
    if optim.milestones and not (is_weighted(config, 0) or is_resampled(config, 0)):
        candidates.add(min(map(optim.to_epochs, optim.milestones)))  # where a DRW run of a later command branches off
    last_shared_epoch = min(count_prefix_epochs(config), optim.epochs - 1)
    return replace(job, shared_epochs=frozenset(epoch for epoch in candidates if 0 < epoch <= last_shared_epoch))


def _list_stored_prefix_lengths(job: Job, matches_origin: OriginPredicate) -> set[int]:
    """Return the epoch counts of the stored shared checkpoints that have the job's origin."""
    if job.prefix_directory is None or not job.prefix_directory.exists():
        return set()
    lengths = set()
    for path in job.prefix_directory.glob(job.get_prefix_path("*", None).name):
        with suppress(UserError):  # a corrupt file only affects the run that tries to load it
            header = read_header(path)
            if matches_origin(job, header["origin"]):
                lengths.add(len(header["rows"]))
    return lengths
