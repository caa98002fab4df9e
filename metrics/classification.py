"""The classification metrics of result.json. Accuracies are in percent, and an undefined metric is None."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..utils.predictions import Predictions
from .intervals import compute_balanced_accuracy_interval, compute_recall_intervals
from .probabilities import compute_probability_metrics
from .sample import GroupedSample

# The many-, medium- and few-shot groups, as inclusive ranges of training images per class.
SHOT_GROUPS = {"many": (101, math.inf), "medium": (20, 100), "few": (0, 19)}
SUMMARY_METRICS = ("accuracy", "balanced_accuracy", *SHOT_GROUPS)


def group_classes_by_count(class_counts: Sequence[int]) -> dict[str, list[int]]:
    """Return the labels in each of `SHOT_GROUPS`."""
    return {
        group: [label for label, count in enumerate(class_counts) if min_count <= count <= max_count]
        for group, (min_count, max_count) in SHOT_GROUPS.items()
    }


def sort_classes_by_count(class_counts: Sequence[int]) -> list[int]:
    """Return the labels in order of descending count. The sort is stable."""
    return sorted(range(len(class_counts)), key=lambda label: -class_counts[label])


def compute_percentage(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return `100 * numerators / denominators`, with NaN where the denominator is 0."""
    return np.divide(100.0 * numerators, denominators, out=np.full(len(numerators), np.nan), where=denominators > 0)


def compute_recall(labels: np.ndarray, predicted: np.ndarray, num_classes: int) -> np.ndarray:
    """Return the recall of each class in percent, with NaN for classes that do not occur in `labels`."""
    correct_counts = np.bincount(labels[labels == predicted], minlength=num_classes)
    return compute_percentage(correct_counts, np.bincount(labels, minlength=num_classes))


def compute_summary_metrics(
    labels: np.ndarray, predicted: np.ndarray, class_counts: Sequence[int]
) -> dict[str, float | None]:
    """Compute `SUMMARY_METRICS`: accuracy, and the mean recall over all classes and over each shot group."""
    recalls = compute_recall(labels, predicted, len(class_counts))
    metrics = {
        "accuracy": _round_metric(100.0 * np.mean(labels == predicted)),
        "balanced_accuracy": _average_recalls(recalls),
    }
    for group, group_labels in group_classes_by_count(class_counts).items():
        metrics[group] = _average_recalls(recalls[group_labels])
    return metrics


def score_predictions(predictions: Predictions, class_counts: Sequence[int]) -> dict[str, Any]:
    """Compute all metrics of one split: the `test` or `val` entry of result.json."""
    scores = score_labels(predictions.labels, predictions.predicted, class_counts, predictions.group_ids)
    scores |= compute_probability_metrics(predictions)
    if predictions.overlaps_train is not None:
        scores["overlap"] = _score_overlap(predictions, predictions.overlaps_train, class_counts)
    return scores


def score_labels(
    labels: np.ndarray, predicted: np.ndarray, class_counts: Sequence[int], group_ids: np.ndarray | None = None
) -> dict[str, Any]:
    """Compute the metrics that need no probabilities. `confusion` is sparse: a list of [true, predicted, count]."""
    num_classes = len(class_counts)
    support = np.bincount(labels, minlength=num_classes)
    predicted_counts = np.bincount(predicted, minlength=num_classes)
    correct_counts = np.bincount(labels[labels == predicted], minlength=num_classes)

    recalls = compute_percentage(correct_counts, support)
    precisions = compute_percentage(correct_counts, predicted_counts)
    f1_scores = compute_percentage(2 * correct_counts, np.where(support > 0, support + predicted_counts, 0))
    cell_indices, cell_counts = np.unique(labels.astype(np.int64) * num_classes + predicted, return_counts=True)
    return {
        **compute_summary_metrics(labels, predicted, class_counts),
        **_compute_intervals(labels, labels == predicted, class_counts, group_ids),
        "per_class": list(map(_round_metric, recalls)),
        "precision": list(map(_round_metric, precisions)),
        "f1": list(map(_round_metric, f1_scores)),
        "support": support.tolist(),
        "confusion": np.column_stack([cell_indices // num_classes, cell_indices % num_classes, cell_counts]).tolist(),
    }


def compute_mean_recall_interval(
    labels: np.ndarray, is_correct: np.ndarray, group_ids: np.ndarray | None, mask: np.ndarray
) -> list[float] | None:
    """Return the interval of the balanced accuracy on the images that `mask` selects, or None if there are none."""
    if not mask.any():
        return None
    sample = GroupedSample(labels[mask], None if group_ids is None else group_ids[mask])
    return _round_interval(*compute_balanced_accuracy_interval(sample, is_correct[mask]))


def _compute_intervals(
    labels: np.ndarray, is_correct: np.ndarray, class_counts: Sequence[int], group_ids: np.ndarray | None
) -> dict[str, Any]:
    sample = GroupedSample(labels, group_ids)
    recall_intervals = np.full((len(class_counts), 2), np.nan)
    recall_intervals[sample.labels] = compute_recall_intervals(sample, is_correct)
    intervals: dict[str, Any] = {
        "balanced_accuracy_interval": _round_interval(*compute_balanced_accuracy_interval(sample, is_correct)),
        "per_class_interval": [_round_interval(low, high) for low, high in recall_intervals.tolist()],
    }
    if sample.is_grouped:  # for independent images, the shot groups' intervals follow from `per_class` and `support`
        intervals["group_count"] = sample.group_count
        intervals["shot_group_intervals"] = {
            name: compute_mean_recall_interval(labels, is_correct, group_ids, np.isin(labels, shot_labels))
            for name, shot_labels in group_classes_by_count(class_counts).items()
        }
    return intervals


def _score_overlap(predictions: Predictions, overlaps_train: np.ndarray, class_counts: Sequence[int]) -> dict[str, Any]:
    """Count the images that are related to training images, and score the other images if there are any."""
    labels, predicted, is_other = predictions.labels, predictions.predicted, ~overlaps_train
    other_scores = None
    if is_other.any():
        interval = compute_mean_recall_interval(labels, labels == predicted, predictions.group_ids, is_other)
        other_scores = {
            "image_count": int(is_other.sum()),
            "class_count": len(np.unique(labels[is_other])),
            **compute_summary_metrics(labels[is_other], predicted[is_other], class_counts),
            "balanced_accuracy_interval": interval,
        }
    return {"image_count": int(overlaps_train.sum()), "other_images": other_scores}


def _average_recalls(recalls: np.ndarray) -> float | None:
    defined_recalls = recalls[~np.isnan(recalls)]
    return _round_metric(defined_recalls.mean()) if len(defined_recalls) else None


def _round_interval(low: float, high: float) -> list[float] | None:
    return None if np.isnan(low) else [round(float(low), 4), round(float(high), 4)]


def _round_metric(value: float) -> float | None:
    return None if np.isnan(value) else round(float(value), 10)
