"""The saved probabilities and their metrics, compared with scikit-learn."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from sklearn import metrics
from sklearn.calibration import calibration_curve

from longtail.analysis.trained import load_run
from longtail.engine.training import evaluator
from longtail.engine.training.evaluator import summarize_probabilities
from longtail.metrics.probabilities import compute_probability_metrics
from longtail.storage.result import read_result
from longtail.utils import predictions as predictions_module
from longtail.utils.errors import UserError
from longtail.utils.files import PACKAGE_ROOT
from longtail.utils.predictions import Predictions, read_predictions, write_predictions


def compute_expected_metrics(labels, probabilities):
    confidences, is_correct = probabilities.max(1).astype(float), probabilities.argmax(1) == labels
    accuracy, confidence = calibration_curve(is_correct, confidences, n_bins=15, pos_label=True)
    bin_counts = np.unique(np.digitize(confidences, np.linspace(0, 1, 16), right=True), return_counts=True)[1]
    columns = [(labels == label, probabilities[:, label]) for label in np.unique(labels)]
    return {
        "ece": 100 * np.average(abs(accuracy - confidence), weights=bin_counts),
        "nll": torch.nn.functional.nll_loss(torch.tensor(probabilities).log(), torch.tensor(labels)).item(),
        "auroc": np.mean([metrics.roc_auc_score(*column) for column in columns]),
        "auprc": np.mean([metrics.average_precision_score(*column) for column in columns]),
    }


def build_predictions(scores, labels):
    summary = summarize_probabilities(torch.tensor(scores), torch.tensor(labels), len(labels))
    return Predictions(labels, scores.argmax(1), **{name: rows.numpy() for name, rows in summary.items()})


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(2, 7), st.integers(0, 60), st.sampled_from([2, 1000]))
def test_metrics_match_scikit_learn_with_ties_and_missing_classes(seed, num_classes, image_count, level_count):
    rng = np.random.default_rng(seed)
    labels = np.array([0, 1, *rng.integers(num_classes, size=image_count)])
    predictions = build_predictions(rng.integers(1, level_count + 1, (len(labels), num_classes)) ** 3.0, labels)
    assert compute_probability_metrics(predictions) == pytest.approx(
        compute_expected_metrics(labels, predictions.probabilities), abs=1e-5
    )


def test_zero_label_probability_gives_finite_nll_and_single_class_gives_no_auc():
    scores = compute_probability_metrics(build_predictions(np.array([[0.0, 1.0]]), np.array([0])))
    assert scores == {"ece": 100, "nll": pytest.approx(87.3365), "auroc": None, "auprc": None}


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ldam", "sigmoid"])
def test_result_metrics_match_the_saved_probabilities(tiny, cli, loss, monkeypatch):
    monkeypatch.setattr(evaluator, "MAX_OUTPUTS_PER_CHUNK", 15)
    stdout = cli(tiny, f"loss.name={loss}", "optim.epochs=2", "data.holdout=0.34", "--out", "run").out
    saved, result = load_file("run/predictions.safetensors"), read_result(tiny.parent / "run")
    reloaded = load_run("run").probabilities(np.load("patterns.npz")["test_images"])
    assert saved["test_probabilities"].dtype == np.float32
    assert saved["test_probabilities"] == pytest.approx(reloaded / reloaded.sum(1, keepdims=True), abs=1e-4)
    for split in ("test", "val"):
        expected = compute_expected_metrics(saved[f"{split}_labels"], saved[f"{split}_probabilities"])
        assert {key: result[split][key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert f"ECE {result['test']['ece']:.2f}%" in stdout


def test_many_classes_keep_only_top_k_probabilities_and_exact_metrics(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    scores, labels = rng.random((50, 40)) ** 9, rng.integers(40, size=50)
    full = build_predictions(scores, labels)
    monkeypatch.setattr(evaluator, "MAX_PROBABILITIES_IN_MEMORY", 1999)
    monkeypatch.setattr(predictions_module, "MAX_PROBABILITIES_IN_FILE", 1999)
    missing = {"auroc": None, "auprc": None}
    assert compute_probability_metrics(build_predictions(scores, labels)) == compute_probability_metrics(full) | missing
    write_predictions(tmp_path, {"test": full})
    loaded = read_predictions(tmp_path)["test"]
    assert loaded.probabilities is None and np.array_equal(loaded.top_classes, np.argsort(-scores)[:, :5])
    assert compute_probability_metrics(loaded) == compute_probability_metrics(full) | missing


@pytest.mark.slow
def test_probability_metrics_do_not_import_torch():
    program = "import sys, longtail.metrics.probabilities; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=PACKAGE_ROOT, check=True)


def test_missing_predictions_are_empty_and_corrupt_ones_are_rejected(tmp_path):
    assert read_predictions(tmp_path) == {}
    (tmp_path / "predictions.safetensors").write_bytes(b"truncated")
    with pytest.raises(UserError, match="corrupt"):
        read_predictions(tmp_path)
