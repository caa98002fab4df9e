"""`train.py evaluate`: recomputes a run's test metrics, or computes its metrics on other data."""

import hashlib
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..datasets import SOURCES, Data, Split, Splits
from ..datasets.data import decode_or_verify
from ..datasets.options import DataOptions
from ..datasets.splitting.relations import find_relations
from ..datasets.splitting.scan import scan_splits
from ..datasets.splitting.seen import SeenImages
from ..datasets.splitting.summary import describe_partial_scan
from ..engine.config.loading import parse_overrides
from ..engine.config.schema import LAYOUT_KEYS
from ..engine.training.data_setup import find_seen_images, format_unknown_images_message, load_run_data
from ..metrics.classification import score_labels, score_predictions
from ..utils import console
from ..utils.errors import UserError, convert_to_user_error
from ..utils.files import expand_user, write_atomically
from ..utils.predictions import read_predictions
from ..utils.text import format_list
from .heads import collect_predictions
from .trained import TrainedRun, load_run

EVALUATION_DIRECTORY = "evaluations"


def evaluate(run: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return the metrics on the run's test images, or on the data that `overrides` name.

    No image that the run was trained on is scored. Metrics on other data are also saved, under RUN/evaluations/.
    """
    settings = parse_overrides(overrides)
    trained = load_run(run, settings)
    data_keys = [key.lower().removeprefix("data.") for key in settings if key.lower().startswith("data.")]
    with convert_to_user_error():
        test, summary, is_cross_validated = (
            _load_other_split(trained, data_keys) if data_keys else _get_test_split(trained.load_data())
        )
    console.log(summary)
    if is_cross_validated:
        console.log("The saved model was trained on these images, so these are the run's cross-validated metrics.")
        scores = trained.result["test"]
        if stored := read_predictions(expand_user(run)).get("test"):  # the stored intervals may ignore the groups
            scores = scores | score_labels(stored.labels, stored.predicted, trained.record.class_counts, test.group_ids)
    else:
        predictions = collect_predictions(trained.head, trained.extract_split_features(test), test.labels)
        predictions = predictions.with_groups(test.group_ids, test.overlaps_train)
        scores = score_predictions(predictions, trained.record.class_counts)
    evaluation = {
        "data": {key: getattr(trained.config.data, key) for key in ("name", "root", *data_keys)} | {"summary": summary},
        "is_other_data": bool(data_keys),
        "class_names": trained.class_names,
        "class_counts": trained.record.class_counts,
        "test": scores,
    }
    if data_keys:
        _save_evaluation(expand_user(run) / EVALUATION_DIRECTORY, evaluation)
    return evaluation


class _EvaluationSplit(NamedTuple):
    split: Split
    summary: str
    is_cross_validated: bool = False  # The saved model was trained on `split`.


def _get_test_split(data: Data) -> _EvaluationSplit:
    return _EvaluationSplit(data.test, data.summary, data.folds is not None)


def _load_other_split(trained: TrainedRun, data_keys: Collection[str]) -> _EvaluationSplit:
    """Return the data's test split, else its validation split, else all of it, with the run's labels and a summary."""
    data_config = trained.config.data
    root, trained_root = Path(data_config.root), Path(trained.record.config["data"]["root"])
    is_same_root = root.resolve() == trained_root.resolve()
    source_splits = _read_source(trained, data_keys)

    # The overrides may name the run's own data at a new path. A list of another name is always scored itself.
    is_other_list = data_config.name == "list" and root.is_file() and root.name != trained_root.name
    if not is_other_list and (source_splits.class_names == trained.class_names or is_same_root):
        with suppress(UserError):
            if (data := load_run_data(trained.config, trained.directory)).matches(trained.record.digests):
                return _get_test_split(data)

    name = next(name for name in ("test", "val", "train") if getattr(source_splits, name) is not None)
    split: Split = getattr(source_splits, name)
    source_name = data_config.name if SOURCES[data_config.name].public else root
    origin = source_splits.origins.get(name, f"the {name} split of {source_name}")
    if split.images.shape[1:3] != trained.size:
        sizes = "{} × {}, but the run takes {} × {}".format(*split.images.shape[1:3], *trained.size)
        raise UserError(f"The images of {root} are {sizes}. Give it an npz file of that size.")
    split = replace(split, labels=_map_labels(split.labels, source_splits.class_names, trained.class_names))

    history = find_seen_images(trained.directory, data_config.root)
    if history.unknown and name == "train" and is_same_root:
        return _get_test_split(trained.load_data())  # raises, since it is unknown which of these images are new
    (split,) = scan_splits([split], trained.preprocessing)
    split, is_excluded = _find_leaked_images(split, history.seen, is_predefined=name != "train")
    if is_excluded.all():
        raise UserError(
            f"The run was trained on all {len(split):,} images of {origin}, or on images related to them, "
            "so a score on them would mean nothing. Name other images."
        )

    messages = [
        f"Testing on {np.sum(~is_excluded):,} images: {origin}.",
        *source_splits.notes,
        *describe_partial_scan([split]),
    ]
    if excluded_count := is_excluded.sum():
        paths = "" if split.paths is None else f" ({format_list(split.paths[is_excluded].tolist(), 3)})"
        messages.append(
            f"Left out {excluded_count:,} that the run was trained on, or that are related to those{paths}."
        )
    if history.unknown:
        messages.append(format_unknown_images_message(history.unknown))
    return _EvaluationSplit(decode_or_verify([split.take(np.flatnonzero(~is_excluded))])[0], " ".join(messages))


def _find_leaked_images(split: Split, seen: SeenImages, is_predefined: bool) -> tuple[Split, np.ndarray]:
    """Return `split` with its groups, and a mask of the images that must not be scored, since the run has seen them.

    A predefined split loses only copies, and its other related images are marked in `overlaps_train`.
    """
    copy_ids, _, group_ids = find_relations([split])
    is_copy, is_near_duplicate = seen.match_images([split])
    is_related = np.isin(group_ids, group_ids[is_near_duplicate])
    is_excluded = np.isin(copy_ids, copy_ids[is_copy]) if is_predefined else is_related
    overlaps_train = is_related if (is_related & ~is_excluded).any() else None
    return replace(split, group_ids=group_ids, overlaps_train=overlaps_train), is_excluded


def _read_source(trained: TrainedRun, data_keys: Collection[str]) -> Splits:
    """Read the other data with the run's layout keys if they apply to it, and otherwise with the overrides alone."""
    data_config = trained.config.data
    source, root, size = SOURCES[data_config.name], Path(data_config.root), trained.size[0]
    overridden = {key: getattr(data_config, key) for key in LAYOUT_KEYS if key in data_keys}
    inherited = {key: getattr(data_config, key) for key in LAYOUT_KEYS if key not in ("val", "test")}
    inherited_columns = {key: value for key, value in inherited.items() if key != "images"}
    layouts = inherited | overridden, inherited_columns | overridden, overridden
    *candidates, last_candidate = dict.fromkeys(DataOptions(**layout, named_list_only=True) for layout in layouts)
    for options in candidates:
        with suppress(ValueError, OSError):
            return source.read_splits(root, size, options)
    return source.read_splits(root, size, last_candidate)


def _map_labels(labels: np.ndarray, class_names: list[str], run_class_names: list[str]) -> np.ndarray:
    """Convert `labels`, which index `class_names`, to indices into `run_class_names`."""
    label_by_name = {name: label for label, name in enumerate(run_class_names)}
    present_names = [class_names[label] for label in np.unique(labels)]
    label_by_number = {str(label): label for label in range(len(run_class_names))}
    if not any(name.isdigit() for name in run_class_names) and set(present_names) <= label_by_number.keys():
        console.log(f"The classes are numbers, and are taken in the run's order: 0 is {run_class_names[0]}, and so on.")
        label_by_name = label_by_number
    if unknown_names := [name for name in present_names if name not in label_by_name]:
        raise UserError(
            f"The run has no classes called {format_list(unknown_names)}. "
            f"Rename or remove them; it knows {format_list(run_class_names)}."
        )
    return np.array([label_by_name.get(name, -1) for name in class_names])[labels]


def _save_evaluation(directory: Path, evaluation: dict[str, Any]) -> None:
    """Name the file by its content's hash, so that it replaces no other. A read-only run is not an error."""
    content = json.dumps(evaluation).encode()
    path = directory / f"{evaluation['data']['name']}-{hashlib.sha256(content).hexdigest()[:8]}.json"
    try:
        directory.mkdir(exist_ok=True)
        write_atomically(path, content)
        console.log(f"The metrics, with every class's, are in {path}.")
    except OSError as error:
        console.log(f"The metrics were not saved in {directory}: {error.strerror}.")
