"""Refits: new classifiers that are fitted to the frozen features of a finished run.

A refit method is a function that takes a `Problem` and returns an object with a `predict` method. Its keyword-only
parameters are its command-line options. Register it in `METHODS`.
"""

from collections.abc import Callable

from ..heads import Predictor
from . import classical, decoupling, prior_correction, resampling

METHODS: dict[str, Callable[..., Predictor]] = {
    "oversample": resampling.fit_oversample,
    "undersample": resampling.fit_undersample,
    "smote": resampling.fit_smote,
    "borderline_smote": resampling.fit_borderline_smote,
    "adasyn": resampling.fit_adasyn,
    "decision_tree": classical.fit_decision_tree,
    "easy_ensemble": classical.fit_easy_ensemble,
    "one_class_svm": classical.fit_one_class_svm,
    "threshold": prior_correction.fit_threshold,
    "logit_adjustment": prior_correction.fit_logit_adjustment,
    "crt": decoupling.fit_crt,
    "lws": decoupling.fit_lws,
    "tau_norm": decoupling.fit_tau_norm,
    "nearest_mean": decoupling.fit_nearest_mean,
}
