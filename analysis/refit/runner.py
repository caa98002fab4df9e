"""Parsing of the `refit` arguments, and the loop that fits, scores and saves each refit."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.numpy import save

from ...engine.config.loading import parse_overrides
from ...engine.config.options import match_choice, parse_options
from ...engine.config.rebalancing import is_resampled, is_weighted
from ...engine.training.builders import compute_class_weights
from ...engine.training.trainer_group import merge_fold_predictions
from ...metrics.classification import score_predictions
from ...storage.refits import hash_weights
from ...storage.result import write_result
from ...storage.run_directory import lock_directory
from ...utils.errors import UserError
from ...utils.files import write_atomically
from ...utils.predictions import Predictions, write_predictions
from ..heads import HEAD_FILE, Predictor, RefitHead, collect_predictions
from ..trained import REFIT_DIRECTORY, TrainedRun, load_run
from .features import ModelFeatures, SplitGroups, extract_fold_features, get_split_groups, load_or_extract_splits
from .problem import Problem

ORIGINAL_RUN_LABEL = "original run"
# These training methods correct for the class prior only through the config's loss, class weights and sampler.
METHODS_WITH_KNOWN_PRIOR = ("plain", "bcl", "proco", "ride")


class RefitJob(NamedTuple):
    method: str
    fit: Callable[..., Predictor]
    options: dict[str, Any]

    @property
    def directory_name(self) -> str:
        """The method and its non-default options, so that refits with different options do not overwrite each other."""
        defaults = parse_options(self.fit, {}, self.method)
        suffixes = [f"{key}_{_format_option(value)}" for key, value in self.options.items() if value != defaults[key]]
        return "-".join([self.method, *suffixes])


def parse_refit_arguments(
    argv: Sequence[str], methods: Mapping[str, Callable[..., Predictor]]
) -> tuple[list[RefitJob], dict[str, Any]]:
    """Parse the arguments after `refit RUN` into jobs and overrides of the run's config.

    If `argv` names no method, all `methods` are selected. `tau_norm.tau=0.7` sets an option of one method, and
    `weight_decay=0.1` sets it for every selected method that has it.
    """
    selected = [match_choice(token, methods, "refit method") for token in argv if "=" not in token] or list(methods)
    defaults = {method: parse_options(methods[method], {}, method) for method in selected}
    raw_options: dict[str, dict[str, Any]] = {method: {} for method in selected}
    overrides = {}

    assignments = parse_overrides(token for token in argv if "=" in token)
    # Qualified keys are applied last, so that `smote.neighbors` overrides `neighbors`.
    for key in sorted(assignments, key=lambda key: "." in key):
        value = assignments[key]
        prefix, _, option = key.lower().rpartition(".")
        if prefix in ("data", "runtime"):
            overrides[key] = value
        elif prefix:
            if match_choice(prefix, methods, "refit method") not in selected:
                raise UserError(f"{key} is an option of {prefix}, which is not selected. Add {prefix} to the methods.")
            raw_options[prefix][option] = value
        else:
            option = match_choice(option, [name for options in defaults.values() for name in options], "option")
            for method in selected:
                if option in defaults[method]:
                    raw_options[method][option] = value

    jobs = [
        RefitJob(method, methods[method], parse_options(methods[method], options, method))
        for method, options in raw_options.items()
    ]
    return jobs, overrides


def run_refits(
    run_directory: Path, jobs: Sequence[RefitJob], overrides: Mapping[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the run's result, then the directory name and result of each refit as soon as it is saved.

    A UserError from one method does not stop the others. All such errors are raised together at the end.
    """
    run = load_run(run_directory, overrides)
    if run.record.refit:
        raise UserError(f"{run_directory} is a refit, not a run. Pass its run directory, {run.directory}.")
    if run.config.data.root != run.record.config["data"]["root"]:
        run.load_data()  # validates the new data.root, which cached features would otherwise bypass

    methods_by_error: dict[str, list[str]] = {}
    with lock_directory(run.directory / REFIT_DIRECTORY, recovery_hint="work on a copy of the run"):
        if run.record.folds:
            data = run.load_data()
            splits, folds = extract_fold_features(run, data)
            groups = get_split_groups(data)
        else:
            splits, groups = load_or_extract_splits(run, write_cache=True)
            folds = []
        final_model = ModelFeatures(run.run_head, run.record.class_counts, splits)
        yield ORIGINAL_RUN_LABEL, run.result
        for job in jobs:
            try:
                yield job.directory_name, _run_refit(job, run, final_model, folds, groups)
            except UserError as error:
                methods_by_error.setdefault(str(error), []).append(job.method)
    if methods_by_error:
        raise UserError("\n".join(f"{', '.join(methods)}: {message}" for message, methods in methods_by_error.items()))


def _run_refit(
    job: RefitJob,
    run: TrainedRun,
    final_model: ModelFeatures,
    folds: Sequence[ModelFeatures],
    groups: Mapping[str, SplitGroups],
) -> dict[str, Any]:
    """Fit, score and save one refit, and return its result."""
    start_time = time.perf_counter()
    problem = _build_problem(run, final_model)
    predictor = job.fit(problem, **job.options)
    predictions_by_split = {
        name: collect_predictions(predictor, *examples)
        for name, examples in final_model.splits.items()
        if name != "train"
    }
    if folds:
        predictions_by_split["test"] = _predict_out_of_fold(job, run, folds)
    predictions_by_split = {name: split.with_groups(*groups[name]) for name, split in predictions_by_split.items()}

    result = {key: value for key, value in run.result.items() if key not in ("best_test_epoch", "epoch_seconds")}
    for name, predictions in predictions_by_split.items():
        result[name] = score_predictions(predictions, run.record.class_counts)
    result["seconds"] = round(time.perf_counter() - start_time, 2)
    weights_hash = hash_weights(run.directory)
    result["refit"] = {"method": job.method, "options": job.options, "notes": problem.notes, "weights": weights_hash}

    directory = run.directory / REFIT_DIRECTORY / job.directory_name
    directory.mkdir(exist_ok=True)
    if isinstance(predictor, RefitHead):
        write_atomically(directory / HEAD_FILE, save(predictor.state_dict()))
    write_predictions(directory, predictions_by_split)
    write_result(directory, result)
    return result


def _predict_out_of_fold(job: RefitJob, run: TrainedRun, folds: Sequence[ModelFeatures]) -> Predictions:
    """Refit each fold's model and predict its test images. The final model was trained on all of those images."""
    fold_predictions = []
    for fold in folds:
        predictor = job.fit(_build_problem(run, fold), **job.options)
        fold_predictions.append(collect_predictions(predictor, *fold.splits["test"]))
    return merge_fold_predictions(fold_predictions, [fold.test_indices for fold in folds])


def _build_problem(run: TrainedRun, model: ModelFeatures) -> Problem:
    config = run.config
    last_epoch = max(config.optim.epochs - 1, 0)
    # Re-weighting and re-sampling each multiply a class's mass by its class weight.
    exponent = is_weighted(config, last_epoch) + is_resampled(config, last_epoch)
    class_mass = model.class_counts * compute_class_weights(config, model.class_counts) ** exponent
    training_method = run.record.config.get("method", {}).get("name", "plain")
    return Problem(
        train=model.splits["train"],
        holdout=model.splits.get("val"),
        class_names=run.class_names,
        seed=config.seed,
        head=model.head,
        class_mass=class_mass,
        rebalanced_by=None if training_method in METHODS_WITH_KNOWN_PRIOR else training_method,
    )


def _format_option(value: object) -> str:
    """Format `value` for a directory name: a number as itself, and anything else as a short hash."""
    return str(value) if isinstance(value, int | float) else hashlib.sha256(repr(value).encode()).hexdigest()[:8]
