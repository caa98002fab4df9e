"""Tests of the refit methods on small arrays, against independently derived values."""

import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

from longtail.analysis.heads import RunHead
from longtail.analysis.refit import METHODS
from longtail.analysis.refit import problem as problem_module
from longtail.analysis.refit.prior_correction import estimate_learned_prior
from longtail.analysis.refit.problem import Examples, Problem
from longtail.analysis.refit.resampling import fit_logistic_regression, generate_balanced_examples
from longtail.analysis.refit.runner import parse_refit_arguments
from longtail.losses import LOSSES
from longtail.models import CosineHead
from longtail.utils.errors import UserError

over_sampling = pytest.importorskip("imblearn.over_sampling")

FAST_OPTIONS = {"easy_ensemble": {"subsets": 3, "rounds": 3}}


def make_examples(features, labels):
    return Examples(np.array(features, np.float32).reshape(len(labels), -1), np.array(labels))


def make_blobs(counts, std=0.1, seed=0):
    """Return Gaussian clusters, with class j centered on the j-th unit vector."""
    labels = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(seed).normal(0, std, (len(labels), len(counts)))
    return make_examples(np.eye(len(counts))[labels] + noise, labels)


def make_problem(train, weight=None, bias=None, loss="ce", **overrides):
    counts, feature_dim = np.bincount(train.labels), train.features.shape[1]
    loss = LOSSES[loss](counts)
    linear = (CosineHead if loss.head == "cosine" else torch.nn.Linear)(feature_dim, len(counts)).requires_grad_(False)
    linear.weight.copy_(10 * torch.eye(len(counts), feature_dim) if weight is None else torch.tensor(weight))
    if loss.head == "linear":
        linear.bias.copy_(torch.tensor(bias or [0.0] * len(counts)))
    names = list("abcdefgh"[: len(counts)])
    return replace(Problem(train, None, names, 0, RunHead(linear, loss), counts), **overrides)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[50, 5, 1], [9, 1]])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_predicts_tiny_classes_and_is_deterministic(method, counts):
    first, second = (
        METHODS[method](make_problem(make_blobs(counts)), **FAST_OPTIONS.get(method, {})) for _ in range(2)
    )
    assert first.predict(np.eye(len(counts), dtype=np.float32)).tolist() == list(range(len(counts)))
    query_features = make_blobs([100] * len(counts), std=1).features
    assert np.array_equal(first.predict(query_features), second.predict(query_features))


@pytest.mark.parametrize("counts", [[20, 6], [20, 6, 3]])
def test_logistic_regression_minimizes_the_documented_objective(counts):
    features, labels = train = make_blobs(counts, std=0.7)
    inputs, num_classes = (features - features.mean(0)) / np.sqrt((features**2).mean()), len(counts)

    def compute_log_probabilities(theta):
        logits = inputs @ theta[num_classes:].reshape(num_classes, -1).T + theta[:num_classes]
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def compute_objective(theta):
        return (
            -compute_log_probabilities(theta)[range(len(labels)), labels].mean()
            + 0.1 / 2 * (theta[num_classes:] ** 2).sum()
        )

    expected = np.exp(compute_log_probabilities(minimize(compute_objective, np.zeros(num_classes + num_classes**2)).x))
    assert fit_logistic_regression(make_problem(train), train, 0.1).probabilities(features) == pytest.approx(
        expected, abs=2e-3
    )


def test_oversample_matches_a_fit_to_duplicated_examples():
    problem = make_problem(make_blobs([40, 9, 2], std=0.7))
    duplicated = Examples(*over_sampling.RandomOverSampler(random_state=0).fit_resample(*problem.train))
    expected = fit_logistic_regression(problem, duplicated, 0.05).probabilities(duplicated.features)
    head = METHODS["oversample"](problem, weight_decay=0.05)
    assert head.probabilities(duplicated.features) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("method", ["oversample", "undersample", "smote", "borderline_smote", "adasyn", "crt"])
def test_rebalanced_decision_boundary_is_at_the_midpoint(method):
    head = METHODS[method](make_problem(make_examples([-1] * 60 + [1] * 3, [0] * 60 + [1] * 3)))
    assert head.probabilities(np.zeros((1, 1), np.float32))[0] == pytest.approx([0.5, 0.5], abs=0.02)


@pytest.mark.parametrize("method", ["smote", "borderline_smote", "adasyn"])
def test_smote_variants_note_their_fallbacks(method):
    problem = make_problem(make_blobs([50, 5, 1]))
    METHODS[method](problem)
    assert {"reduced neighbors from 5 to 4: class b", "duplicated the only image: class c"} <= set(problem.notes)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=4))
def test_smote_balances_classes_within_their_bounding_boxes(counts):
    train = make_blobs(counts, std=0.5)
    features, labels = generate_balanced_examples(make_problem(train), lambda k: over_sampling.SMOTE(k_neighbors=k), 5)
    assert np.bincount(labels).tolist() == [max(counts)] * len(counts)
    for label in range(len(counts)):
        original, resampled = train.features[train.labels == label], features[labels == label]
        assert (resampled >= original.min(0) - 1e-6).all() and (resampled <= original.max(0) + 1e-6).all()


def test_only_borderline_smote_and_adasyn_sample_near_the_boundary():
    # The rare class has two examples inside the common class, at 10.4 and 10.6, and an isolated cluster from 100.
    train = make_examples([*range(40), 10.4, 10.6, *range(100, 106)], [0] * 40 + [1] * 8)

    def generate_features(create_sampler, neighbors):
        return generate_balanced_examples(make_problem(train), create_sampler, neighbors).features[48:, 0]

    assert generate_features(lambda k: over_sampling.SMOTE(k_neighbors=k), 1).max() > 100
    borderline = generate_features(lambda k: over_sampling.BorderlineSMOTE(k_neighbors=k, m_neighbors=4), 1)
    assert borderline == pytest.approx([10.5] * 32, abs=0.11)
    # With two neighbors, ADASYN interpolates between 10.4, 10.6 and 100, and never within the cluster.
    assert generate_features(lambda k: over_sampling.ADASYN(n_neighbors=k), 2).max() < 100


@pytest.mark.parametrize("method", ["borderline_smote", "adasyn"])
def test_isolated_class_falls_back_to_smote(method):
    problem = make_problem(make_blobs([40, 15], std=0.01))
    METHODS[method](problem)
    assert [note.partition(",")[0] for note in problem.notes] == ["fell back to SMOTE"]


def test_decision_tree_weights_classes_equally():
    # The feature is 1 for 10% of the common class and for 80% of the rare class.
    train = make_examples([0] * 90 + [1] * 10 + [0] + [1] * 4, [0] * 100 + [1] * 5)
    tree = METHODS["decision_tree"](make_problem(train))
    assert tree.predict_proba([[1]])[0] == pytest.approx([1 / 9, 8 / 9])


def test_easy_ensemble_boosts_on_different_balanced_subsets():
    ensemble = METHODS["easy_ensemble"](make_problem(make_blobs([30, 12, 4], std=0.6)), subsets=3, rounds=2)
    subsets = [member["sampler"].sample_indices_ for member in ensemble.estimators_]
    assert [np.histogram(indices, [0, 30, 42, 46])[0].tolist() for indices in subsets] == [[4, 4, 4]] * 3
    assert len({tuple(indices) for indices in subsets}) == 3


def test_one_class_svm_kernel_distances_are_independent_of_class_size():
    train = make_examples([-1, 1] * 20 + [5], [0] * 40 + [1])
    gamma = 0.1 * train.features.var()  # so that k(x, y) = exp(−0.1 (x − y)²)
    common, rare = METHODS["one_class_svm"](make_problem(train), gamma=gamma).centers
    origin = np.zeros((1, 1), np.float32)
    assert common.compute_squared_distances(origin) == pytest.approx(
        1 - 2 * math.exp(-0.1) + (1 + math.exp(-0.4)) / 2, abs=1e-3
    )
    assert rare.compute_squared_distances(origin) == pytest.approx(2 - 2 * math.exp(-2.5), abs=1e-3)


@pytest.mark.parametrize(
    ("tau", "expected"), [(0, [[15, 20], [0, 4]]), (0.5, [[3, 4], [0, 2]]), ("auto", [[0.6, 0.8], [0, 1]])]
)
def test_tau_norm_divides_by_a_power_of_the_norm_and_drops_the_bias(tau, expected):
    head = METHODS["tau_norm"](make_problem(make_blobs([5, 2]), [[15.0, 20.0], [0.0, 4.0]], [1.0, 2.0]), tau=tau)
    assert head.weight == pytest.approx(np.array(expected))
    assert not head.bias.any()


def test_tau_norm_selects_tau_on_the_validation_split():
    # Class a is predicted if 16^(1 − τ) · x > y, so both predictions are correct only if 3.5 < 16^(1 − τ) < 4.5.
    holdout = make_examples([[1, 3.5], [1, 4.5]], [0, 1])
    problem = make_problem(make_blobs([5, 2]), [[16.0, 0.0], [0.0, 1.0]], holdout=holdout)
    assert METHODS["tau_norm"](problem).weight[0, 0] == pytest.approx(4)
    assert problem.notes[0].startswith("tau = 0.5, selected on the validation split")


def test_tau_norm_leaves_a_cosine_head_unchanged():
    problem = make_problem(make_blobs([5, 2], std=0.5), loss="ldam")
    features = problem.train.features
    assert METHODS["tau_norm"](problem).probabilities(features) == pytest.approx(problem.head.probabilities(features))


@pytest.mark.parametrize("loss", ["ce", "sigmoid"])
@pytest.mark.parametrize(
    ("target", "expected"),
    [("balanced", [0.25, 0.75]), ([3, 1], [0.5, 0.5]), ({"b": 10, "a": 90}, [0.75, 0.25]), ([0, 1], [0, 1])],
)
def test_threshold_follows_bayes_rule(loss, target, expected):
    # The head predicts odds of 3:1, and the training prior is 9:1.
    bias = [math.log(3), 0.0 if loss == "ce" else -math.log(3)]
    problem = make_problem(make_blobs([90, 10]), [[0.0, 0.0]] * 2, bias, loss)
    head = METHODS["threshold"](problem, target=target)
    assert head.probabilities(np.zeros((1, 2), np.float32))[0] == pytest.approx(expected, abs=1e-4)
    assert not problem.notes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "options", "mass", "expected"),
    [
        ("ce", {}, [10**6, 100, 1], [10**6, 100, 1]),
        ("ce", {}, [1, 1, 1], [1, 1, 1]),
        ("ldam", {"max_margin": 0}, [10**6, 100, 1], [10**6, 100, 1]),
        ("balanced_softmax", {}, [10**6, 100, 1], [1, 1, 1]),
        ("balanced_softmax", {"tau": 0.5}, [10**6, 100, 1], [1000, 10, 1]),
    ],
)
def test_learned_prior_accounts_for_the_correction_of_the_loss(loss, options, mass, expected):
    prior = estimate_learned_prior(LOSSES[loss]([10**6, 100, 1], **options), np.array(mass))
    assert prior == pytest.approx(np.array(expected) / sum(expected), rel=0.01)


@pytest.mark.parametrize(
    ("target", "message"), [([1], "2 values"), ([0, 0], "not all 0"), ({"a": 1}, "'b' is missing")]
)
def test_threshold_rejects_an_invalid_target(target, message):
    with pytest.raises(UserError, match=message):
        METHODS["threshold"](make_problem(make_blobs([5, 2])), target=target)


@pytest.mark.slow
def test_learned_prior_includes_the_ldam_margin():
    # 0.9 · softplus(30 Δ_0 − d) + 0.1 · softplus(30 Δ_1 + d) is minimal at σ(30 Δ_0 − d) = 1/9, with Δ_0 = 0.5 / √3.
    common, rare = estimate_learned_prior(LOSSES["ldam"]([900, 100]), np.array([900, 100]))
    assert math.log(common / rare) == pytest.approx(15 / math.sqrt(3) + math.log(8), abs=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "options", "power", "exponent"),
    [
        ("ce", {}, 1, 1),
        ("ce", {}, 0.3, 0.3),
        ("balanced_softmax", {}, 1, 0),
        ("balanced_softmax", {"tau": 0.5}, 1, 0.5),
    ],
)
def test_interpolated_prior_is_exact_for_softmax_losses(loss, options, power, exponent):
    counts = np.random.default_rng(0).permutation(np.geomspace(1000, 2, 600).astype(int))
    prior = estimate_learned_prior(LOSSES[loss](counts, **options), counts**power)
    assert prior == pytest.approx(counts**exponent / (counts**exponent).sum(), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ldam", "focal", "sigmoid_focal"])
def test_interpolated_prior_approximates_the_exact_prior(loss, monkeypatch):
    counts = np.geomspace(1000, 2, 150).astype(int)
    exact_prior = estimate_learned_prior(LOSSES[loss](counts), counts)
    monkeypatch.setattr("longtail.analysis.refit.prior_correction.MAX_EXACT_CLASSES", 10)
    assert np.log(estimate_learned_prior(LOSSES[loss](counts), counts)) == pytest.approx(np.log(exact_prior), abs=0.05)


@pytest.mark.parametrize(
    ("loss", "tau", "effective_tau"), [("ce", 0.5, 0.5), ("ce", "auto", 1), ("balanced_softmax", 1, 0)]
)
def test_logit_adjustment_subtracts_the_log_prior_once(loss, tau, effective_tau):
    problem = make_problem(make_blobs([90, 9, 1], std=0.3), np.eye(3).tolist(), loss=loss)
    features = problem.train.features
    expected = softmax(features - effective_tau * np.log([0.9, 0.09, 0.01]), axis=1)
    assert METHODS["logit_adjustment"](problem, tau=tau).probabilities(features) == pytest.approx(expected, abs=1e-3)


def test_logit_adjustment_selects_tau_on_the_validation_split():
    # Class a is predicted if x − y > τ · log 9, so both predictions are correct only for τ from 0.25 to 0.35.
    holdout = make_examples([[0.35 * math.log(9), 0], [0.25 * math.log(9), 0]], [0, 1])
    problem = make_problem(make_blobs([90, 10]), np.eye(2).tolist(), holdout=holdout, rebalanced_by="glmc")
    assert METHODS["logit_adjustment"](problem).predict(holdout.features).tolist() == [0, 1]
    assert problem.notes[0].startswith("tau = 0.3, selected on the validation split")


@pytest.mark.parametrize("method", ["threshold", "logit_adjustment"])
def test_prior_correction_rejects_a_run_with_an_unknown_prior(method):
    with pytest.raises(UserError, match="glmc may have corrected"):
        METHODS[method](make_problem(make_blobs([5, 2]), rebalanced_by="glmc"))


@pytest.mark.slow
def test_lws_matches_sgd_with_cosine_annealing():
    problem = make_problem(make_blobs([60, 9, 3], std=0.6), np.diag([4.0, 2.0, 1.0]).tolist(), [0.5, 0.0, -0.5])
    features, labels = map(torch.from_numpy, problem.train)
    scales, sample_indices = torch.ones(3, requires_grad=True), problem.create_balanced_sampler()
    optimizer = torch.optim.SGD([scales], lr=0.2, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for _ in range(200):
        indices = sample_indices(512)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(problem.head.linear(features[indices]) * scales, labels[indices]).backward()
        optimizer.step()
        schedule.step()
    head = METHODS["lws"](problem)
    assert head.scales == pytest.approx(scales.detach().numpy(), abs=1e-4)
    assert head.scales[2] > head.scales[0]


@pytest.mark.slow
def test_lws_reduces_lr_if_the_loss_increases():
    problem = make_problem(make_blobs([60, 30], std=0.6), np.eye(2).tolist())
    assert METHODS["lws"](problem, lr=1e4).scales.max() < 20
    assert problem.notes[-1].startswith("lr = 1000,")


def test_nearest_mean_matches_scikit_learn_on_centered_unit_features():
    train, query_features = make_blobs([40, 9, 2], std=0.6), make_blobs([99] * 3, std=1, seed=1).features
    center = train.features.mean(0)
    reference = NearestCentroid().fit(normalize(train.features - center), train.labels)
    head = METHODS["nearest_mean"](make_problem(train))
    assert np.array_equal(head.predict(query_features), reference.predict(normalize(query_features - center)))


@pytest.mark.slow
def test_custom_head_is_rejected_only_by_tau_norm():
    problem = make_problem(make_blobs([9, 3]))
    problem = replace(problem, head=RunHead(torch.nn.Sequential(problem.head.linear), problem.head.loss))
    with pytest.raises(UserError, match="head is a Sequential"):
        METHODS["tau_norm"](problem)
    for method in ("lws", "logit_adjustment", "threshold"):
        assert METHODS[method](problem).predict(np.eye(2, dtype=np.float32)).tolist() == [0, 1]


@pytest.mark.parametrize("method", ["decision_tree", "easy_ensemble", "oversample", "undersample", "smote", "adasyn"])
def test_slow_methods_reject_ten_thousand_classes(method):
    labels = np.repeat(np.arange(10_000), 2)
    problem = Problem(make_examples(labels, labels), None, list(map(str, range(10_000))), 0, None, None)
    with pytest.raises(UserError, match=r"limit is .* have no size limit"):
        METHODS[method](problem)


def test_missing_imbalanced_learn_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "imblearn.over_sampling", None)
    with pytest.raises(UserError, match="pip install imbalanced-learn"):
        METHODS["smote"](make_problem(make_blobs([9, 3])))


def test_resampling_above_the_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(problem_module, "MAX_ARRAY_VALUES", 71)
    with pytest.raises(UserError, match="72 values"):
        METHODS["smote"](make_problem(make_blobs([9, 3])))


@pytest.mark.parametrize(
    ("argv", "directory_names"),
    [
        ([], list(METHODS)),
        (["Tau_Norm", "tau=0.7"], ["tau_norm-tau_0.7"]),
        (["tau_norm", "tau_norm.tau=0.7", "tau=1"], ["tau_norm-tau_0.7"]),
        (["smote", "crt", "smote", "neighbors=5", "lr=1e-1"], ["smote", "crt-lr_0.1"]),
    ],
)
def test_non_default_options_are_in_the_directory_name(argv, directory_names):
    assert [job.directory_name for job in parse_refit_arguments(argv, METHODS)[0]] == directory_names


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["smot"], "mean 'smote'"),
        (["crt", "tau=1"], "Unknown option"),
        (["crt", "smote.neighbors=1"], "not selected"),
        (["tau_norm", "tau=-1"], "tau_norm.tau is -1"),
    ],
)
def test_invalid_arguments_are_rejected(argv, message):
    with pytest.raises(UserError, match=message):
        parse_refit_arguments(argv, METHODS)
