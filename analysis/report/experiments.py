"""Loads finished runs and their files, and groups the runs that differ only in their seed into experiments."""

import csv
import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open

from ...engine.config.experiment_id import get_canonical_settings
from ...engine.config.resolver import resolve_config
from ...engine.config.schema import Config
from ...engine.runs.provenance import CodeVersion, get_code_version, get_named_parents
from ...storage.refits import validate_refit
from ...storage.result import RefitRecord, RunResult, load_result, read_result
from ...storage.run_directory import CONFIG_FILE, METRICS_FILE, RESULT_FILE, WEIGHTS_FILE
from ...utils.errors import UserError
from ...utils.predictions import PREDICTIONS_FILE, read_predictions
from ..heads import HEAD_FILE

T = TypeVar("T")
Settings = dict[str, Any]  # the dotted config keys that determine a run's result, without the seed

REUSED_MARK = "†"


def get_fingerprint(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True, default=str)


def drop_keys(settings: Settings, keys: Collection[str]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


class Run(NamedTuple):
    """A finished run, or a refit of one."""

    directory: Path
    training_directory: Path  # equal to `directory`, except for a refit, where it is the directory of its run
    config: Config
    result: RunResult
    code: CodeVersion

    @property
    def parent_weights_digest(self) -> str:
        """The digests of the initial weights and teachers that the config gives by path, which all seeds share."""
        names = [name for name, parent in get_named_parents(self.config).items() if parent.config is None]
        return "+".join(self.result.digests.get(name, "")[:8] for name in names)


class SeedStatistics(NamedTuple):
    mean: float
    std: float | None  # the sample standard deviation; None for a single seed
    seed_count: int

    def __str__(self) -> str:
        return self.format(digits=2)

    def format(self, digits: int) -> str:
        mean = f"{self.mean:.{digits}f}"
        return mean if self.std is None else f"{mean} ± {self.std:.{digits}f}"

    def format_with_seed_count(self) -> str:
        return f"{self} ({self.seed_count})"

    def to_error_rate(self) -> "SeedStatistics":
        return self._replace(mean=100 - self.mean)


def _compute_statistics(values: list[float]) -> SeedStatistics:
    mean = statistics.fmean(values)
    if len(values) == 1:
        return SeedStatistics(mean, None, 1)
    squared_deviations = math.fsum((value - mean) ** 2 for value in values)  # statistics.stdev is 30 times slower
    return SeedStatistics(mean, math.sqrt(squared_deviations / (len(values) - 1)), len(values))


@dataclass(eq=False)
class Experiment:
    """Runs that differ only in their seed. Their refits with one method are a separate experiment."""

    settings: Settings
    seeds: dict[int, Run] = field(default_factory=dict)
    # Label suffixes. They are empty unless another experiment has equal settings but other code, weights or images.
    code_mark: str = ""
    images_mark: str = ""

    @cached_property
    def key(self) -> str:
        return get_fingerprint(self.settings)

    @property
    def runs(self) -> Collection[Run]:
        return self.seeds.values()

    @property
    def first(self) -> Run:
        """The run with the lowest seed."""
        return self.seeds[min(self.seeds)]

    @property
    def code_digest(self) -> str:
        return self.first.code.digest

    @property
    def data_digest(self) -> str:
        return self.first.result.digests["data"]

    @property
    def reused_mark(self) -> str:
        return REUSED_MARK if any(run.code.reused for run in self.runs) else ""

    @property
    def refit(self) -> RefitRecord | None:
        return self.first.result.refit

    @property
    def headline_metric(self) -> str:
        """Accuracy on a balanced test set. On any other it would favour a model that ignores rare classes."""
        class_sizes = set(self.first.result.test.support) - {0}
        return "accuracy" if len(class_sizes) == 1 else "balanced_accuracy"

    @property
    def headline(self) -> SeedStatistics:
        """The statistics of `headline_metric` on the test split."""
        metric = self.headline_metric
        return _compute_statistics([getattr(run.result.test, metric) for run in self.runs])

    @property
    def validation_score(self) -> SeedStatistics | None:
        return self.get_statistics("balanced_accuracy", "val")

    @property
    def selection_score(self) -> float:
        """The value that ranks experiments. It uses the test split only if there is no validation split."""
        return (self.validation_score or self.headline).mean

    def get_statistics(self, metric: str, split: str = "test") -> SeedStatistics | None:
        """Return None unless every seed has `metric`, so that all values in a row average the same seeds.

        `metric` is an attribute of `SplitScores`, or a dotted path of attributes.
        """
        values: list = [run.result for run in self.runs]
        for name in (split, *metric.split(".")):
            values = [getattr(value, name, None) for value in values]
        return None if None in values else _compute_statistics(values)


def select_best_on_validation(candidates: Sequence[Experiment]) -> Experiment | None:
    """Return the first candidate with the highest balanced validation accuracy.

    The mean is over the seeds that all candidates share, if there are any. Return None unless all candidates have the
    same validation images.
    """
    if len({candidate.data_digest for candidate in candidates}) != 1:
        return None
    if not all(candidate.validation_score for candidate in candidates):
        return None
    common_seeds = set.intersection(*(set(candidate.seeds) for candidate in candidates))

    def compute_mean(candidate: Experiment) -> float:
        seed_scores = (candidate.seeds[seed].result.val for seed in common_seeds or candidate.seeds)
        return statistics.fmean(scores.balanced_accuracy for scores in seed_scores if scores)

    return max(candidates, key=compute_mean)


def describe_hardware(runs: Iterable[Run]) -> str:
    environments = (run.result.environment for run in runs)
    return "; ".join(sorted({f"{environment.hardware} in {environment.precision}" for environment in environments}))


def collect_experiments(directories: Iterable[Path]) -> tuple[list[Experiment], list[str]]:
    """Return the experiments below `directories`, and a message for each run directory that was skipped."""
    experiments: dict[tuple[str, ...], Experiment] = {}
    skipped = []
    config_cache: dict[str, tuple[Config, Settings]] = {}
    for directory in _iter_run_directories(directories):
        try:
            run, settings = _load_run(directory, config_cache)
        except UserError as error:
            skipped.append(str(error))
            continue
        # Runs with equal settings are not seeds of one experiment if their images, code or parent weights differ.
        key: tuple[str, ...] = (
            get_fingerprint(settings),
            run.result.digests["data"],
            run.code.digest,
            run.parent_weights_digest,
        )
        if refit := run.result.refit:
            key += (refit.method, get_fingerprint(refit.options))
        experiment = experiments.setdefault(key, Experiment(settings))
        counted_run = experiment.seeds.setdefault(run.config.seed, run)
        if counted_run.result.test != run.result.test:
            skipped.append(f"{directory} has the same settings and seed as {counted_run.directory}, which is used.")
    _assign_version_marks(experiments.values())
    return list(experiments.values()), skipped


def _iter_run_directories(roots: Iterable[Path]) -> Iterator[Path]:
    """Yield each run directory once, skipping hidden directories and those that `--fresh` archived."""
    visited = set()
    for root in roots:
        for directory, children, files in os.walk(root, followlinks=True):
            real_path = os.path.realpath(directory)
            if real_path in visited:  # the roots overlap, or symbolic links form a cycle
                children.clear()
                continue
            visited.add(real_path)
            children[:] = sorted(name for name in children if name[0] != "." and not fnmatch(name, "*.old[0-9]*"))
            if RESULT_FILE in files or CONFIG_FILE in files:
                yield Path(directory)


def _load_run(directory: Path, config_cache: dict[str, tuple[Config, Settings]]) -> tuple[Run, Settings]:
    """Load a run or refit. `config_cache` avoids resolving the same config for each of its seeds and refits."""
    result = load_result(directory)
    if result.refit:
        validate_refit(directory, read_result(directory))
    cache_key = get_fingerprint(drop_keys(result.config, ["seed"]))
    seed = result.config.get("seed", 0)
    if cache_key not in config_cache or not isinstance(seed, int):  # resolve_config rejects an invalid seed
        try:
            config = resolve_config(result.config)
            config_cache[cache_key] = config, get_canonical_settings(config)
        except (UserError, TypeError, ValueError) as error:
            raise UserError(f"Cannot resolve the config in {directory / RESULT_FILE}: {error}") from error
    config, settings = config_cache[cache_key]
    training_directory = directory.resolve().parents[1] if result.refit else directory  # RUN/refit/METHOD
    code = get_code_version(training_directory, result)
    return Run(directory, training_directory, replace(config, seed=int(seed)), result, code), settings


def _assign_version_marks(experiments: Iterable[Experiment]) -> None:
    """Set `images_mark` and `code_mark` on experiments that have equal settings but were not averaged."""
    by_settings = defaultdict(list)
    for experiment in experiments:
        by_settings[experiment.key].append(experiment)
    for versions in by_settings.values():
        for experiment in versions:
            same_data = [other for other in versions if other.data_digest == experiment.data_digest]
            weights_digest = experiment.first.parent_weights_digest
            if len(same_data) < len(versions):
                experiment.images_mark = f"(images {experiment.data_digest[:8]})"
            if any(other.code_digest != experiment.code_digest for other in same_data):
                experiment.code_mark = f"(code {experiment.code_digest[:8] or 'unknown'})"
            elif any(other.first.parent_weights_digest != weights_digest for other in versions):
                experiment.code_mark = f"(weights {weights_digest})"


# Only result.json is required of a run. The readers below return None if the run lacks the data, and raise UserError if
# its file is corrupt.


def read_all_seeds(read: Callable[[Run], T | None], experiment: Experiment, skipped: list[str]) -> list[T] | None:
    """Return `read(run)` in order of seed, or None if any run lacks the data. Errors are appended to `skipped`."""
    values = []
    for seed in sorted(experiment.seeds):
        try:
            value = read(experiment.seeds[seed])
        except UserError as error:
            skipped.append(str(error))
            return None
        if value is None:
            return None
        values.append(value)
    return values


class Outcomes(NamedTuple):
    labels: np.ndarray  # (N,) of the test images
    is_correct: np.ndarray  # (N,)
    group_ids: np.ndarray | None  # (N,), or None if the run has recorded no groups


def read_outcomes(run: Run) -> Outcomes | None:
    """Read the test predictions without the probabilities, which would be gigabytes for a thousand runs."""
    path = run.directory / PREDICTIONS_FILE
    if not path.exists():
        return None
    with _open_tensors(path) as file:
        labels, predicted = file.get_tensor("test_labels"), file.get_tensor("test_predicted")
        group_ids = file.get_tensor("test_group_ids") if run.result.test.group_count else None
    image_count = sum(run.result.test.support)
    if any(array is not None and array.shape != (image_count,) for array in (labels, predicted, group_ids)):
        raise UserError(f"{path} is corrupt: it does not have the {image_count} test images of {RESULT_FILE}.")
    return Outcomes(labels, labels == predicted, group_ids)


def read_confidences(run: Run) -> np.ndarray | None:
    """Return (2, N): each test image's top probability, and whether its prediction is correct."""
    test = read_predictions(run.directory).get("test")
    if test is None or test.confidences is None:
        return None
    return np.stack([test.confidences, test.predicted == test.labels])


def read_weight_norms(run: Run) -> np.ndarray | None:
    """Return the L2 norm (C,) of each class's weights, or None for a cosine head, which ignores the norms."""
    path = run.directory / (HEAD_FILE if run.result.refit else WEIGHTS_FILE)
    prefix = "" if run.result.refit else "linear."
    if not path.exists():
        return None
    with _open_tensors(path) as file:
        keys = set(file.keys())
        if not {f"{prefix}weight", f"{prefix}bias"} <= keys:  # a cosine head has no bias
            return None
        weight = file.get_tensor(f"{prefix}weight")
        scales = file.get_tensor(f"{prefix}scales") if f"{prefix}scales" in keys else 1  # learned in a second stage
    if weight.shape[:-1] != (len(run.result.class_names),):
        return None
    return np.linalg.norm(weight, axis=1) * abs(scales)


def count_previous_epochs(config: Config) -> int:
    """Return the total epochs of the stages that `model.init_from` defines before this one."""
    previous = config.initial_weights and config.initial_weights.config
    return previous.optim.epochs + count_previous_epochs(previous) if previous else 0


def read_curves(run: Run, metric: str) -> np.ndarray | None:
    """Return (2, epochs): the training loss and the test `metric`, NaN in previous stages and unevaluated epochs."""
    if run.result.refit or not run.config.optim.epochs:
        return None
    path = run.directory / METRICS_FILE
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        if len(rows) == run.config.optim.epochs:
            columns = ("train_loss", f"test_{metric}")
            curves = [[math.nan if row[column] == "" else float(row[column]) for row in rows] for column in columns]
            return np.pad(curves, [(0, 0), (count_previous_epochs(run.config), 0)], constant_values=np.nan)
    except (OSError, ValueError, KeyError, TypeError, csv.Error):
        pass
    raise UserError(f"{path} is missing or corrupt, so its learning curve is not plotted.")


def read_confusion(run: Run) -> np.ndarray:
    """Return the test confusion matrix as [true, predicted, count] triples."""
    try:
        triples = np.array(read_result(run.directory)["test"]["confusion"], int).reshape(-1, 3)
        if triples.min() >= 0 and triples[:, :2].max() < len(run.result.class_names):
            return triples
    except (KeyError, TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"test.confusion in {run.directory / RESULT_FILE} is corrupt, so it is not plotted.")


@contextmanager
def _open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "np") as file:
            yield file
    except (SafetensorError, OSError, TypeError) as error:
        raise UserError(f"{path} is corrupt ({error}).") from error
