"""The input of a refit method, and the helpers that several methods share. The input excludes the test split."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Annotated, Literal, NamedTuple

import numpy as np
from annotated_types import Ge, Le

from ...metrics.classification import compute_recall
from ...utils.errors import UserError
from ...utils.text import format_list
from ..heads import RefitHead, RunHead, predict_labels

Tau = Annotated[float, Ge(0), Le(10)] | Literal["auto"]
TAU_CANDIDATES = [step / 10 for step in range(21)]  # as in the code of Kang et al. (2020)

MAX_ARRAY_VALUES = 2**31  # in a method's largest arrays: 8 GB in float32, and 260 times what CIFAR-100 needs
SCALABLE_METHODS_HINT = "threshold, logit_adjustment, crt, lws, tau_norm and nearest_mean have no size limit"


class Examples(NamedTuple):
    """The features and labels of one split. The field names are also keys in the features file."""

    features: np.ndarray  # (N, D) float32
    labels: np.ndarray  # (N,)


@dataclass(frozen=True)
class Problem:
    """The features, head and metadata of a finished run."""

    train: Examples
    holdout: Examples | None  # the validation split
    class_names: list[str]
    seed: int
    head: RunHead
    class_mass: np.ndarray  # each class's total weight in the last epoch: count × loss weight × sampling weight
    notes: list[str] = field(default_factory=list)  # a method appends its fallbacks and selected hyperparameters
    rebalanced_by: str | None = None  # the training method, if it may correct for the prior by an unknown amount

    @property
    def class_counts(self) -> np.ndarray:
        return np.bincount(self.train.labels, minlength=len(self.class_names))

    @property
    def feature_scale(self) -> float:
        """The RMS of the training features. Dividing by it makes learning rates and penalties network-independent."""
        return float(np.sqrt(np.square(self.train.features).mean(dtype=np.float64))) or 1.0

    def create_balanced_sampler(self) -> Callable[[int], np.ndarray]:
        """Return a seeded function that samples `size` indices of `train`, with uniform class probabilities."""
        rng = np.random.default_rng(self.seed)
        counts = self.class_counts
        indices_by_class = self.train.labels.argsort(kind="stable")
        class_offsets = counts.cumsum() - counts

        def sample_indices(size: int) -> np.ndarray:
            labels = rng.integers(len(counts), size=size)
            return indices_by_class[class_offsets[labels] + rng.integers(counts[labels])]

        return sample_indices

    def add_class_note(self, labels: Iterable[int], message: str) -> None:
        """Append `message` and the names of the classes `labels` to `notes`, unless `labels` is empty."""
        names = [self.class_names[label] for label in labels]
        if names:
            self.notes.append(f"{message}: {'class' if len(names) == 1 else 'classes'} {format_list(names, 8)}")


def resolve_tau(tau: float | str, build_head: Callable[[float], RefitHead], problem: Problem) -> float:
    """Resolve `tau="auto"` to the τ with the best balanced validation accuracy, or to 1 without a validation split."""
    if not isinstance(tau, str):
        return tau
    if problem.holdout is None:
        problem.notes.append("tau = 1, because the run has no validation split to select it on")
        return 1
    features, labels = problem.holdout

    def compute_balanced_accuracy(candidate: float) -> float:
        predicted = predict_labels(build_head(candidate), features)
        return float(np.nanmean(compute_recall(labels, predicted, len(problem.class_names))))

    candidates = sorted(TAU_CANDIDATES, key=lambda candidate: abs(candidate - 1))  # ties go to the τ closest to 1
    best_tau = max(candidates, key=compute_balanced_accuracy)
    problem.notes.append(f"tau = {best_tau}, selected on the validation split, so its metrics are optimistic")
    return best_tau


def check_array_size(value_count: int) -> None:
    """Raise UserError if `value_count` exceeds `MAX_ARRAY_VALUES`."""
    if value_count > MAX_ARRAY_VALUES:
        raise UserError(
            f"requires arrays of {value_count:,} values, but the limit is {MAX_ARRAY_VALUES:,}; {SCALABLE_METHODS_HINT}"
        )


def import_imblearn(submodule: str) -> ModuleType:
    """Import a submodule of imbalanced-learn, which is an optional dependency."""
    try:
        return importlib.import_module(f"imblearn.{submodule}")
    except ImportError as error:
        raise UserError("requires imbalanced-learn; install it with: pip install imbalanced-learn") from error
