"""Classical classifiers: a decision tree, EasyEnsemble, and one-class SVMs. scikit-learn is imported lazily."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from annotated_types import Ge, Gt, Le, Lt

from ...utils.errors import UserError
from ...utils.system import count_cpus
from ..heads import Predictor
from .problem import SCALABLE_METHODS_HINT, Problem, check_array_size, import_imblearn
from .resampling import add_undersampling_note

MAX_TREE_CLASSES = 400  # a tree needs a leaf per class, and counts every class at every candidate split
MAX_SVM_EXAMPLES = 5000  # per class; the time to fit an SVM is quadratic in this number


def fit_decision_tree(problem: Problem, *, max_depth: Annotated[int, Ge(1)] | None = None) -> Predictor:
    """Fit one CART tree in which every class has the same total weight."""
    _check_class_count(problem)
    check_array_size(4 * len(problem.train.labels) * len(problem.class_names))  # up to 2N nodes of C float64 values
    from sklearn.tree import DecisionTreeClassifier

    tree = DecisionTreeClassifier(max_depth=max_depth, class_weight="balanced", random_state=problem.seed)
    return tree.fit(*problem.train)


def fit_easy_ensemble(
    problem: Problem,
    *,
    subsets: Annotated[int, Ge(1), Le(1000)] = 10,
    rounds: Annotated[int, Ge(1), Le(1000)] = 50,
) -> Predictor:
    """Fit a voting ensemble of AdaBoost classifiers, each on an undersampled subset (Liu, Wu and Zhou, 2009).

    Each tree has one leaf per class, because the default decision stump can predict only two classes.
    """
    num_classes = len(problem.class_names)
    _check_class_count(problem)
    check_array_size(4 * num_classes * num_classes * subsets * rounds)
    from joblib import parallel_backend
    from sklearn.ensemble import AdaBoostClassifier
    from sklearn.tree import DecisionTreeClassifier

    adaboost = AdaBoostClassifier(DecisionTreeClassifier(max_leaf_nodes=num_classes), n_estimators=rounds)
    ensemble = import_imblearn("ensemble").EasyEnsembleClassifier(subsets, adaboost, random_state=problem.seed)
    add_undersampling_note(problem)
    try:
        # Threads suffice to fit the subsets in parallel, because scikit-learn's trees release the GIL.
        with parallel_backend("threading", n_jobs=count_cpus()):
            return ensemble.fit(*problem.train)
    except ValueError as error:
        raise UserError(
            f"no tree separates the features better than chance; check the run's accuracy ({error})"
        ) from error


@dataclass(frozen=True)
class KernelCenter:
    """The center c = Σ α_i φ(x_i), with Σ α_i = 1, of the ball that encloses a class in the RBF kernel's space."""

    support_vectors: np.ndarray
    alphas: np.ndarray
    gamma: float

    def compute_squared_distances(self, features: np.ndarray) -> np.ndarray:
        """Compute |φ(x) − c|² = 1 − 2 φ(x)·c + |c|² for each row x of `features`."""
        return 1 - 2 * self._compute_inner_products(features) + self._squared_norm

    @cached_property
    def _squared_norm(self) -> float:
        return self._compute_inner_products(self.support_vectors) @ self.alphas

    def _compute_inner_products(self, features: np.ndarray) -> np.ndarray:
        """Compute φ(x)·c = Σ α_i k(x_i, x) for each row x of `features`."""
        # scikit-learn's `rbf_kernel` validates its input on every call, which dominates the time for a small class.
        feature_squares = np.einsum("nd,nd->n", features, features)
        support_squares = np.einsum("nd,nd->n", self.support_vectors, self.support_vectors)
        squared_distances = feature_squares[:, None] + support_squares - 2 * (features @ self.support_vectors.T)
        return np.exp(-self.gamma * squared_distances.clip(min=0)) @ self.alphas


@dataclass(frozen=True)
class NearestCenterClassifier:
    centers: list[KernelCenter]  # one per class

    def predict(self, features: np.ndarray) -> np.ndarray:
        return np.argmin([center.compute_squared_distances(features) for center in self.centers], axis=0)


def fit_one_class_svm(
    problem: Problem, *, nu: Annotated[float, Gt(0), Lt(1)] = 0.5, gamma: Annotated[float, Gt(0)] = 0.5
) -> Predictor:
    """Fit a one-class SVM per class (Schölkopf et al., 2001), so that no class is trained against a larger one.

    The class with the nearest center is predicted: an SVM's decision function grows with the size of its class, while
    distances under a shared kernel are comparable. `gamma` is divided by the total variance of the features.
    """
    from sklearn.svm import OneClassSVM

    features, labels = problem.train
    gamma /= float(features.var(axis=0).sum()) or 1.0
    rng = np.random.default_rng(problem.seed)
    centers = []
    for label in range(len(problem.class_names)):
        indices = rng.permutation(np.flatnonzero(labels == label))[:MAX_SVM_EXAMPLES]
        svm = OneClassSVM(nu=nu, gamma=gamma).fit(features[indices])
        centers.append(KernelCenter(features[indices[svm.support_]], svm.dual_coef_[0] / svm.dual_coef_.sum(), gamma))
    counts = problem.class_counts
    problem.add_class_note(np.flatnonzero(counts == 1), "used the only image as the center")
    problem.add_class_note(np.flatnonzero(counts > MAX_SVM_EXAMPLES), f"subsampled to {MAX_SVM_EXAMPLES} images")
    return NearestCenterClassifier(centers)


def _check_class_count(problem: Problem) -> None:
    num_classes = len(problem.class_names)
    if num_classes > MAX_TREE_CLASSES:
        raise UserError(
            f"the run has {num_classes:,} classes, but the limit is {MAX_TREE_CLASSES}, because the time to fit a tree "
            f"grows faster than quadratically in their number; {SCALABLE_METHODS_HINT}"
        )
