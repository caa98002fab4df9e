"""The groups of the test images reach result.json, the predictions file, refits and `evaluate`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from image_helpers import get_list_row, write_noise_images, write_table
from safetensors import safe_open

from longtail.analysis.evaluate import evaluate
from longtail.metrics.classification import score_labels
from longtail.storage.result import read_result
from longtail.utils.predictions import read_predictions

pytestmark = pytest.mark.slow

ARGUMENTS = ("data.name=list", "data.root=images.csv", "data.size=8", "optim.epochs=1", "--out", "run")


def write_patient_list(get_split=None):
    """Write 2 classes of 10 patients with 3 images each. `get_split` maps an image's number to its split."""
    rows = []
    for path in write_noise_images(Path("photos").absolute(), cat=30, dog=30):
        number = int(path.stem)
        rows.append(
            f"{get_list_row(path)},{path.parent.name}{number // 3}" + (f",{get_split(number)}" if get_split else "")
        )
    write_table(Path("images.csv"), "path,label,patient" + (",split" if get_split else ""), rows)


def assert_intervals_use_groups_of_three(directory, split):
    result, predictions = read_result(Path(directory)), read_predictions(directory)[split]
    expected_groups = np.arange(len(predictions.labels)) // 3
    assert np.array_equal(
        predictions.group_ids[:, None] == predictions.group_ids, expected_groups[:, None] == expected_groups
    )
    expected, ungrouped = (
        score_labels(predictions.labels, predictions.predicted, result["class_counts"], group_ids)
        for group_ids in (expected_groups, None)
    )
    for key in ("balanced_accuracy_interval", "per_class_interval"):
        assert result[split][key] == expected[key] != ungrouped[key]


@pytest.mark.parametrize("folds", [0, 2])
def test_runs_refits_and_evaluate_use_the_groups(tiny, cli, folds):
    write_patient_list()
    assert "groups of related images" in cli(tiny, f"data.folds={folds}", "data.holdout=0.2", *ARGUMENTS).out
    cli("refit", "run", "nearest_mean")
    for directory in ("run", "run/refit/nearest_mean"):
        for split in ("test", "val"):
            assert_intervals_use_groups_of_three(directory, split)
    assert evaluate(Path("run"))["test"]["per_class_interval"] == read_result(Path("run"))["test"]["per_class_interval"]
    with safe_open("run/model.safetensors", "np") as file:
        assert json.loads(file.metadata()["class_names"]) == ["cat", "dog"]


def test_overlap_of_a_predefined_split_is_recorded(tiny, cli):
    write_patient_list(lambda number: "train" if number < 22 else "test")  # images 21 to 23 are of one patient
    assert "4 of the 16 images are related to training images" in cli(tiny, *ARGUMENTS).out
    assert evaluate(Path("run"))["test"]["overlap"] == read_result(Path("run"))["test"]["overlap"]
    cli("refit", "run", "tau_norm")
    shutil.rmtree("photos")
    assert "On the other 12" in cli("refit", "run", "nearest_mean").err  # from the cached features

    is_other = np.arange(16) % 8 >= 2
    for directory in ("run", "run/refit/tau_norm", "run/refit/nearest_mean"):
        scores, predictions = read_result(Path(directory))["test"], read_predictions(directory)["test"]
        assert np.array_equal(predictions.overlaps_train, ~is_other)
        assert (scores["overlap"]["image_count"], scores["group_count"]) == (4, 6)
        expected = 100 * np.mean((predictions.labels == predictions.predicted)[is_other])
        assert scores["overlap"]["other_images"]["balanced_accuracy"] == pytest.approx(expected)
