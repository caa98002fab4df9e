"""Writes run directories with specified results, without training, for the tests of reports."""

import csv
import io

import numpy as np

from longtail.analysis.report import write_report
from longtail.engine.config.experiment_id import build_experiment_name
from longtail.engine.config.loading import nest_dotted_keys
from longtail.engine.config.resolver import resolve_config
from longtail.metrics.classification import score_labels, score_predictions
from longtail.storage.result import write_result
from longtail.storage.run_directory import write_metrics
from longtail.utils.predictions import Predictions, write_predictions

LDAM_DRW = {"loss.name": "ldam", "schedule.name": "drw"}
DIGITS = {"data.name": "digits", "optim.epochs": 5}
CONFIDENCE = 0.9


def write_synthetic_run(
    root,
    config,
    correct=(75, 75),
    support=None,
    class_names=None,
    refit=None,
    data_digest="d",
    val_accuracy=12.5,
    with_predictions=False,
    group_ids=None,
    overlaps_train=None,
    **result_overrides,
):
    """Write a run that classifies `correct[j]` of the `support[j]` test images of class j correctly.

    `support` defaults to 100 per class. `with_predictions` adds predictions.safetensors and the metrics that depend on
    it, with `group_ids` and `overlaps_train`. `result_overrides` replace keys of result.json. Return the run directory.
    """
    config = resolve_config(nest_dotted_keys(config)) if isinstance(config, dict) else config
    class_count = len(correct)
    support = support or [100] * class_count
    class_counts = [500] + [10] * (class_count - 1)
    labels = np.repeat(np.arange(class_count), support)
    is_correct = np.concatenate([np.arange(total) < count for count, total in zip(correct, support, strict=True)])
    predicted = np.where(is_correct, labels, (labels + 1) % class_count)
    directory = root / build_experiment_name(config) / f"seed{config.seed}" / (f"refit/{refit}" if refit else "")
    directory.mkdir(parents=True)
    if with_predictions:
        predictions = _make_confident_predictions(predicted, labels, class_count).with_groups(group_ids, overlaps_train)
        write_predictions(directory, {"test": predictions})
        scores = score_predictions(predictions, class_counts)
    else:
        scores = score_labels(labels, predicted, class_counts)
        scores = {key: value for key, value in scores.items() if "interval" not in key}
    result = {
        "format": 1,
        "config": config.to_dict(),
        "epochs": config.optim.epochs,
        "parameters": 464_154,
        "seconds": 90,
        "input": {"size": [8, 8], "mean": [0.5] * 3, "std": [0.5] * 3},
        "class_names": class_names or [f"class{label}" for label in range(class_count)],
        "class_counts": class_counts,
        "environment": {"hardware": "Device A", "precision": "float32"},
        "digests": {"data": data_digest, "code": "c"},
        "test": scores,
        "val": scores | {"balanced_accuracy": val_accuracy} if config.data.holdout else None,
    } | result_overrides
    if refit:
        result["refit"] = {"method": refit, "options": {}, "notes": ["one class was copied"]}
    else:
        metrics = {"train_loss": 1.0, "test_accuracy": 50.0, "test_balanced_accuracy": 50.0}
        write_metrics(directory, [metrics] * config.optim.epochs)
    write_result(directory, result)
    return directory


def _make_confident_predictions(predicted, labels, class_count):
    other_probability = (1 - CONFIDENCE) / (class_count - 1)
    is_predicted = np.arange(class_count) == predicted[:, None]
    probabilities = np.where(is_predicted, CONFIDENCE, other_probability).astype(np.float32)
    label_probabilities = probabilities[np.arange(len(labels)), labels]
    top_probabilities = probabilities.max(1, keepdims=True)
    return Predictions(labels, predicted, probabilities, label_probabilities, predicted[:, None], top_probabilities)


def run_report(root, **options):
    """Write the report of `root` to `root/out`, and return the text of report.md."""
    return read_page(write_report([root], root / "out", **options))


def read_page(path):
    return path.read_text(encoding="utf-8").replace("\N{NO-BREAK SPACE}", " ")


def read_csv_rows(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8"))))
