import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss

from longtail.analysis.trained import load_run
from longtail.commands.result_table import format_interval
from longtail.storage.refits import is_refit_outdated
from longtail.storage.result import read_result, write_result
from longtail.utils.predictions import read_predictions

pytestmark = pytest.mark.slow

REFIT_DIRECTORY = Path("run/refit/tau_norm")


@pytest.fixture
def refitted_run(tiny, cli):
    """The run `run` with a tau_norm refit, and the run `other` with different weights."""
    cli(tiny, "optim.epochs=1", "--out", "run")
    cli(tiny, "optim.epochs=1", "seed=1", "--out", "other")
    cli("refit", "run", "tau_norm")


def is_outdated():
    return is_refit_outdated(REFIT_DIRECTORY, read_result(REFIT_DIRECTORY))


def test_refits_save_predictions_and_print_within_80_columns(tiny, cli):
    cli(tiny, "data.holdout=0.34", "--out", "run")
    head_methods = ["lws", "nearest_mean", "logit_adjustment"]
    other_arguments = ["decision_tree", "one_class_svm", "tau_norm", "tau_norm.tau=0.123456789"]
    output = cli("refit", "run", *head_methods, *other_arguments).out
    assert max(map(len, output.splitlines())) <= 80

    images = np.load("patterns.npz")["test_images"]
    for method in head_methods:
        directory = Path("run/refit", method)
        predictions, scores = read_predictions(directory), read_result(directory)["test"]
        assert predictions.keys() == {"test", "val"}
        labels, probabilities = predictions["test"].labels, predictions["test"].probabilities
        assert probabilities == pytest.approx(load_run(directory).probabilities(images), abs=1e-4)
        assert scores["nll"] == pytest.approx(log_loss(labels, probabilities), abs=1e-4)
        assert format_interval(scores["balanced_accuracy_interval"]) in output
    assert read_result(Path("run/refit/decision_tree"))["test"]["auroc"] is not None
    assert read_result(Path("run/refit/one_class_svm"))["test"]["ece"] is None
    assert read_predictions("run/refit/one_class_svm")["test"].predicted.shape == (12,)


def test_refit_is_outdated_after_the_weights_change(refitted_run, cli):
    assert not is_outdated()
    shutil.copy("other/model.safetensors", "run")
    assert is_outdated()
    shutil.copytree("other", "run", dirs_exist_ok=True)
    cli("refit", "run", "threshold")  # replaces the cached features
    assert is_outdated()
    cli("refit", "run", "tau_norm")
    assert not is_outdated()


def test_refit_without_a_weights_hash_is_outdated_after_retraining(refitted_run, cli):
    # Only refits of format 1 lack the hash. Retraining always writes the current format.
    write_result(Path("run"), read_result(Path("run")) | {"format": 1})
    refit_result = read_result(REFIT_DIRECTORY) | {"format": 1}
    del refit_result["refit"]["weights"]
    write_result(REFIT_DIRECTORY, refit_result)
    assert not is_outdated()

    shutil.copy("other/model.safetensors", "run")
    assert is_outdated()  # detected by the metadata of the cached features
    shutil.copytree("other", "run", dirs_exist_ok=True)
    cli("refit", "run", "threshold")  # replaces the cached features
    assert is_outdated()  # detected by the keys inherited from the run's result
    cli("refit", "run", "tau_norm")
    assert not is_outdated()
