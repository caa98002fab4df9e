"""Metrics of predicted probabilities: calibration error, negative log-likelihood, AUROC and AUPRC."""

from typing import NamedTuple

import numpy as np

from ..utils.predictions import Predictions

BIN_COUNT = 15
MIN_PROBABILITY = float(np.finfo(np.float32).tiny)  # probabilities are clamped to this, so that their log is finite
PROBABILITY_METRICS = ("ece", "nll", "auroc", "auprc")


class ReliabilityBins(NamedTuple):
    """The statistics of `BIN_COUNT` equal-width confidence bins."""

    image_counts: np.ndarray
    confidence: np.ndarray  # the mean confidence, from 0 to 1; NaN for an empty bin
    accuracy: np.ndarray  # from 0 to 1; NaN for an empty bin


def compute_reliability(confidences: np.ndarray, is_correct: np.ndarray) -> ReliabilityBins:
    """Bin the images by confidence. A bin includes its upper edge, as in Guo et al. (2017)."""
    bin_indices = np.searchsorted(np.arange(1, BIN_COUNT) / BIN_COUNT, confidences)
    image_counts = np.bincount(bin_indices, minlength=BIN_COUNT)
    confidence_sums = np.bincount(bin_indices, weights=confidences, minlength=BIN_COUNT)
    correct_counts = np.bincount(bin_indices, weights=is_correct, minlength=BIN_COUNT)
    with np.errstate(invalid="ignore"):
        return ReliabilityBins(image_counts, confidence_sums / image_counts, correct_counts / image_counts)


def compute_probability_metrics(predictions: Predictions) -> dict[str, float | None]:
    """Compute ECE in percent, NLL in nats, and macro AUROC and AUPRC from 0 to 1. An undefined metric is None."""
    metrics: dict[str, float | None] = dict.fromkeys(PROBABILITY_METRICS)
    labels, probabilities = predictions.labels, predictions.probabilities
    if predictions.confidences is not None and predictions.label_probabilities is not None:
        bins = compute_reliability(predictions.confidences, labels == predictions.predicted)
        metrics["ece"] = (
            100 * np.nansum(bins.image_counts * abs(bins.confidence - bins.accuracy)) / bins.image_counts.sum()
        )
        metrics["nll"] = -np.log(predictions.label_probabilities.clip(min=MIN_PROBABILITY), dtype=np.float64).mean()
    present_labels = np.unique(labels)
    if probabilities is not None and len(present_labels) > 1:
        areas = [_compute_auroc_and_auprc(probabilities[:, label], labels == label) for label in present_labels]
        metrics["auroc"], metrics["auprc"] = np.mean(areas, axis=0)
    return {name: None if value is None else round(float(value), 10) for name, value in metrics.items()}


def _compute_auroc_and_auprc(scores: np.ndarray, is_positive: np.ndarray) -> tuple[float, float]:
    """Compute the one-vs-rest AUROC and average precision of one class.

    The tests check this against scikit-learn's `roc_auc_score` and `average_precision_score`. Those are not used here
    because importing and calling them takes about 100 times as long, which would add seconds to the end of every run.
    """
    sorted_scores, positive_scores = np.sort(scores), np.sort(scores[is_positive])
    positive_count = len(positive_scores)
    negative_count = len(scores) - positive_count
    lower_counts = np.searchsorted(sorted_scores, positive_scores, "left")
    lower_or_equal_counts = np.searchsorted(sorted_scores, positive_scores, "right")

    # AUROC is the fraction of (positive, negative) pairs that are ranked correctly. A tie counts as half a pair.
    correct_pair_count = (lower_counts + lower_or_equal_counts).sum() / 2 - positive_count**2 / 2
    auroc = correct_pair_count / (positive_count * negative_count)
    # Average precision is the mean precision over the thresholds given by the positives' scores.
    true_positive_counts = positive_count - np.searchsorted(positive_scores, positive_scores)
    precisions = true_positive_counts / (len(scores) - lower_counts)
    return auroc, precisions.mean()
