"""Resampling in feature space, followed by logistic regression: random over- and undersampling, SMOTE and ADASYN."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Gt

from ...utils.errors import UserError
from ..heads import LinearHead
from .problem import SCALABLE_METHODS_HINT, Examples, Problem, check_array_size, import_imblearn

WeightDecay = Annotated[float, Gt(0)]
NeighborCount = Annotated[int, Ge(1)]

DEFAULT_WEIGHT_DECAY = 0.01
MAX_ITERATIONS = 1000
SMALL_CLASS_SIZE = 5  # undersampling to at most this many images per class is reported in the notes
MAX_LOGITS = 2**27  # images × classes in a logistic regression with more than LARGE_CLASS_COUNT classes
LARGE_CLASS_COUNT = 1000

# scikit-learn suspects a regression target if most labels are unique, but here a class may have a single image.
_UNIQUE_CLASSES_WARNING = "The number of unique classes"


def fit_oversample(problem: Problem, *, weight_decay: WeightDecay = DEFAULT_WEIGHT_DECAY) -> LinearHead:
    """Duplicate random examples until every class is as large as the largest."""
    labels = problem.train.labels
    _check_regression_size(problem, len(labels))
    sampler = import_imblearn("over_sampling").RandomOverSampler(random_state=problem.seed)
    # Weighting each example by its number of copies gives the same fit as copying it, with far fewer rows.
    repeat_counts = np.bincount(_resample_indices(sampler, labels))
    return fit_logistic_regression(problem, problem.train, weight_decay, repeat_counts)


def fit_undersample(problem: Problem, *, weight_decay: WeightDecay = DEFAULT_WEIGHT_DECAY) -> LinearHead:
    """Drop random examples until every class is as small as the smallest."""
    features, labels = problem.train
    _check_regression_size(problem, int(problem.class_counts.min()) * len(problem.class_names))
    sampler = import_imblearn("under_sampling").RandomUnderSampler(random_state=problem.seed)
    indices = _resample_indices(sampler, labels)
    add_undersampling_note(problem)
    return fit_logistic_regression(problem, Examples(features[indices], labels[indices]), weight_decay)


def fit_smote(
    problem: Problem, *, neighbors: NeighborCount = 5, weight_decay: WeightDecay = DEFAULT_WEIGHT_DECAY
) -> LinearHead:
    """Add examples x + u · (x' − x), where u ~ U(0, 1) and x' is a same-class neighbor of x (Chawla et al., 2002)."""
    return fit_logistic_regression(problem, generate_balanced_examples(problem, _create_smote, neighbors), weight_decay)


def fit_borderline_smote(
    problem: Problem,
    *,
    neighbors: NeighborCount = 5,
    danger_neighbors: NeighborCount = 10,
    weight_decay: WeightDecay = DEFAULT_WEIGHT_DECAY,
) -> LinearHead:
    """Apply SMOTE to each x with at least half, but not all, of its neighbors in other classes (Han et al., 2005)."""

    def create_sampler(neighbor_count: int) -> Any:
        m_neighbors = min(danger_neighbors, len(problem.train.labels) - 1)
        return import_imblearn("over_sampling").BorderlineSMOTE(k_neighbors=neighbor_count, m_neighbors=m_neighbors)

    examples = generate_balanced_examples(problem, create_sampler, neighbors)
    return fit_logistic_regression(problem, examples, weight_decay)


def fit_adasyn(
    problem: Problem, *, neighbors: NeighborCount = 5, weight_decay: WeightDecay = DEFAULT_WEIGHT_DECAY
) -> LinearHead:
    """Apply SMOTE to each x in proportion to the fraction of its neighbors in other classes (He et al., 2008)."""

    def create_sampler(neighbor_count: int) -> Any:
        return import_imblearn("over_sampling").ADASYN(n_neighbors=neighbor_count)

    examples = generate_balanced_examples(problem, create_sampler, neighbors)
    return fit_logistic_regression(problem, examples, weight_decay)


def fit_logistic_regression(
    problem: Problem, examples: Examples, weight_decay: float, repeat_counts: np.ndarray | None = None
) -> LinearHead:
    """Minimize mean cross-entropy + weight_decay / 2 · |W|² on features that are centered and divided by their RMS.

    Example i counts as `repeat_counts[i]` copies.
    """
    # scikit-learn takes a second to import, and several refit methods do not need it.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    center, scale = examples.features.mean(axis=0), problem.feature_scale
    example_count = len(examples.labels) if repeat_counts is None else repeat_counts.sum()
    # With two classes, scikit-learn fits a single vector w = w_1 − w_0, for which |W|² = |w|² / 2.
    is_binary = len(problem.class_names) == 2
    model = LogisticRegression(C=(2 if is_binary else 1) / (weight_decay * example_count), max_iter=MAX_ITERATIONS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # reported as a note below
        warnings.filterwarnings("ignore", _UNIQUE_CLASSES_WARNING)
        model.fit((examples.features - center) / scale, examples.labels, sample_weight=repeat_counts)
    if model.n_iter_.max() >= MAX_ITERATIONS:
        problem.notes.append(f"did not converge in {MAX_ITERATIONS} iterations; increase weight_decay")

    weight = model.coef_ / scale
    bias = model.intercept_ - weight @ center
    if is_binary:
        return LinearHead(np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2)
    return LinearHead(weight, bias)


def generate_balanced_examples(problem: Problem, create_sampler: Callable[[int], Any], neighbors: int) -> Examples:
    """Return the training examples, followed by synthetic ones that make every class as large as the largest.

    `create_sampler(neighbor_count)` returns an imbalanced-learn sampler. These samplers fail if any class has too few
    examples, and Borderline-SMOTE and ADASYN yield nothing for an isolated class, so each class is sampled separately.
    """
    features, labels = problem.train
    counts = problem.class_counts
    max_count = counts.max()
    _check_regression_size(problem, int(max_count) * len(counts))
    rng = np.random.RandomState(problem.seed)

    def generate_features(sampler: Any, label: int) -> np.ndarray:
        sampler.set_params(sampling_strategy={1: max_count}, random_state=rng)
        sampler_features, is_in_class = features, labels == label
        if type(sampler).__name__ == "SMOTE":  # uses only this class, but requires one example of a second class
            indices = np.append(np.flatnonzero(is_in_class), is_in_class.argmin())
            sampler_features, is_in_class = features[indices], is_in_class[indices]
        resampled_features, _ = sampler.fit_resample(sampler_features, is_in_class.astype(int))
        return resampled_features[len(sampler_features) :].copy()  # a view would keep the input rows in memory

    parts = [problem.train]
    labels_by_fallback = defaultdict(list)
    for label in np.flatnonzero(counts < max_count).tolist():
        neighbor_count = min(neighbors, int(counts[label]) - 1)
        if neighbor_count == 0:
            labels_by_fallback["duplicated the only image"].append(label)
            new_features = features[labels == label].repeat(max_count - 1, axis=0)
        else:
            if neighbor_count < neighbors:
                labels_by_fallback[f"reduced neighbors from {neighbors} to {neighbor_count}"].append(label)
            new_features = features[:0]
            # ADASYN raises if no neighbor is in another class, or if every example's sample count rounds to 0.
            with suppress(RuntimeError, ValueError):
                new_features = generate_features(create_sampler(neighbor_count), label)
            if not len(new_features):
                labels_by_fallback["fell back to SMOTE, because the sampler selected no images"].append(label)
                new_features = generate_features(_create_smote(neighbor_count), label)
        parts.append(Examples(new_features, np.full(len(new_features), label)))

    for fallback, fallback_labels in labels_by_fallback.items():
        problem.add_class_note(fallback_labels, fallback)
    return Examples(np.concatenate([part.features for part in parts]), np.concatenate([part.labels for part in parts]))


def add_undersampling_note(problem: Problem) -> None:
    """Add a note if undersampling leaves at most `SMALL_CLASS_SIZE` images per class."""
    counts = problem.class_counts
    if counts.min() <= SMALL_CLASS_SIZE:
        message = f"undersampled every class to {counts.min()}, the size of the smallest"
        problem.add_class_note(np.flatnonzero(counts == counts.min()), message)


def _create_smote(neighbor_count: int) -> Any:
    return import_imblearn("over_sampling").SMOTE(k_neighbors=neighbor_count)


def _resample_indices(sampler: Any, labels: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _UNIQUE_CLASSES_WARNING)
        indices, _ = sampler.fit_resample(np.arange(len(labels))[:, None], labels)
    return indices.ravel()


def _check_regression_size(problem: Problem, example_count: int) -> None:
    """Raise UserError if a logistic regression on `example_count` examples would exceed the memory or time limit."""
    num_classes = len(problem.class_names)
    check_array_size(example_count * (problem.train.features.shape[1] + num_classes))
    if num_classes > LARGE_CLASS_COUNT and example_count * num_classes > MAX_LOGITS:
        raise UserError(
            f"each iteration would compute {example_count:,} × {num_classes:,} logits (images × classes), "
            f"but the limit is {MAX_LOGITS:,}; {SCALABLE_METHODS_HINT}"
        )
