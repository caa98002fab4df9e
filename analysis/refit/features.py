"""Extraction of the features that refits use, for a run's final model and for the model of each fold."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch
from safetensors import SafetensorError

from ...datasets import SOURCES, Data, Split
from ...engine.runs.provenance import create_feature_cache
from ...engine.training.builders import build_loss, load_trained_model
from ...engine.training.feature_cache import FeatureCache
from ...engine.training.network import Network
from ...engine.training.trainer_group import count_fold_classes, select_fold_tensors
from ...storage.refits import FEATURES_FILE, hash_weights, read_features_metadata
from ...storage.run_directory import FOLDS_FILE, convert_read_errors
from ...utils import console
from ...utils.files import write_atomically
from ..heads import RunHead
from ..trained import REFIT_DIRECTORY, TrainedRun
from .problem import Examples


class ModelFeatures(NamedTuple):
    """The head and features of one model: a run's final model, or that of one cross-validation fold."""

    head: RunHead
    class_counts: list[int]
    splits: dict[str, Examples]  # by name: train, test and val, where they exist
    test_indices: Sequence[int] = ()  # for a fold, the indices of its test images in the run's training split


class SplitGroups(NamedTuple):
    """The fields of a `Split` that its scores depend on. The field names are also keys in the features file."""

    group_ids: np.ndarray | None
    overlaps_train: np.ndarray | None


def get_split_groups(data: Data) -> dict[str, SplitGroups]:
    return {name: SplitGroups(split.group_ids, split.overlaps_train) for name, split in data.splits.items()}


def load_or_extract_features(run: TrainedRun, write_cache: bool) -> dict[str, Examples]:
    """Return the unaugmented features of each split, from the run's features file if that is up to date."""
    return load_or_extract_splits(run, write_cache)[0]


def load_or_extract_splits(run: TrainedRun, write_cache: bool) -> tuple[dict[str, Examples], dict[str, SplitGroups]]:
    """Return the features and the groups of each split. The features file has both, so a refit needs no images."""
    path = run.directory / REFIT_DIRECTORY / FEATURES_FILE
    cache_key = _get_cache_key(run)
    if read_features_metadata(path.parent) == cache_key:
        with suppress(OSError, SafetensorError):
            arrays = safetensors.numpy.load_file(path)
            names = sorted({key.partition(".")[0] for key in arrays})
            return (
                {name: Examples(arrays[f"{name}.features"], arrays[f"{name}.labels"]) for name in names},
                {name: SplitGroups(*(arrays.get(f"{name}.{key}") for key in SplitGroups._fields)) for name in names},
            )

    data = run.load_data()
    console.log("Extracting features.")
    test_split = None if run.record.folds else data.test  # a cross-validated model was trained on every image
    examples_by_split = {
        name: Examples(run.extract_split_features(split), split.labels)
        for name, split in {"train": data.train, "test": test_split, "val": data.val}.items()
        if split is not None
    }
    groups_by_split = get_split_groups(data)
    if write_cache:
        arrays = {}
        for name, examples in examples_by_split.items():
            fields = examples._asdict() | groups_by_split[name]._asdict()
            arrays |= {f"{name}.{key}": array for key, array in fields.items() if array is not None}
        write_atomically(path, safetensors.numpy.save(arrays, cache_key))
    return examples_by_split, groups_by_split


def extract_fold_features(run: TrainedRun, data: Data) -> tuple[dict[str, Examples], list[ModelFeatures]]:
    """Return the final model's features of `train` and `val`, and the head and features of each fold's model."""
    assert data.folds is not None
    config, num_classes = run.config, len(data.class_counts)
    model, _ = load_trained_model(config, run.result, run.directory)
    network = Network(model, run.record.input.mean, run.record.input.std, run.network.dtype).to(run.device)
    splits = {name: split for name, split in {"train": data.train, "val": data.val}.items() if split is not None}
    final_examples = _extract_examples(create_feature_cache(config, network), run.run_head, splits)

    folds = []
    folds_path = run.directory / FOLDS_FILE
    for fold_index in range(data.folds.max() + 1):
        is_test = data.folds == fold_index
        class_counts = count_fold_classes(data.train.labels[~is_test], num_classes)
        loss = build_loss(config, class_counts).requires_grad_(False)
        with convert_read_errors(folds_path, "Restore it from a copy, or retrain with --fresh."):
            tensors = safetensors.torch.load_file(folds_path)
            model_state = model.state_dict()
            model_state.update(select_fold_tensors(tensors, fold_index, "model."))  # `|` would drop `_metadata`
            model.load_state_dict(model_state)
            loss.load_state_dict(loss.state_dict() | select_fold_tensors(tensors, fold_index, "loss."))
        head = RunHead(copy.deepcopy(model.linear).cpu().requires_grad_(False), loss)

        if config.trains_on_features:  # all folds share the frozen backbone
            examples = final_examples
        else:
            examples = _extract_examples(create_feature_cache(config, network), head, splits)
        features, labels = examples["train"]
        fold_splits = examples | {
            "train": _add_missing_classes(Examples(features[~is_test], labels[~is_test]), num_classes),
            "test": Examples(features[is_test], labels[is_test]),
        }
        folds.append(ModelFeatures(head, class_counts, fold_splits, np.flatnonzero(is_test).tolist()))
    return final_examples, folds


def _get_cache_key(run: TrainedRun) -> dict[str, str]:
    """Return everything that the features depend on. It is stored as the metadata of the features file."""
    return {
        "weights": hash_weights(run.directory),
        "data": run.record.digests["data"],
        "input": str(run.result["input"]),  # the raw dict, whose string is the key in existing files
        "precision": str(run.network.dtype),
        # A file without this key may lack the groups. Public data has none.
        **({} if SOURCES[run.config.data.name].public else {"groups": "included"}),
    }


def _extract_examples(cache: FeatureCache, head: RunHead, splits: Mapping[str, Split]) -> dict[str, Examples]:
    return {
        name: Examples(head.prepare_features(cache.get_features(split).cpu()).numpy(), split.labels)
        for name, split in splits.items()
    }


def _add_missing_classes(examples: Examples, num_classes: int) -> Examples:
    """Add one outlier for each class that is absent from `examples`, because refit methods require every class."""
    missing_labels = np.setdiff1d(np.arange(num_classes), examples.labels)
    outliers = np.tile(-examples.features.mean(0), (len(missing_labels), 1))
    return Examples(np.concatenate([examples.features, outliers]), np.concatenate([examples.labels, missing_labels]))
