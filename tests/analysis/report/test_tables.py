"""The columns and notes of one dataset's tables."""

import re

import numpy as np
import pytest
from synthetic_runs import DIGITS, LDAM_DRW, read_csv_rows, run_report, write_synthetic_run

from longtail.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("figure_specs")


def test_balanced_accuracy_comes_first_on_imbalanced_test_set(tmp_path):
    write_synthetic_run(tmp_path, DIGITS, correct=(90, 0, 0), support=(90, 10, 0))
    text = run_report(tmp_path)
    assert "| Seeds | Balanced accuracy | Accuracy |" in text and "| 1 | 50.00 | 90.00 |" in text
    assert "| class2 | 10 | 0 |  |" in text


def test_validation_column_comes_first(tmp_path):
    write_synthetic_run(tmp_path, DIGITS | {"data.holdout": 5})
    text = run_report(tmp_path)
    assert "| Seeds | Val balanced accuracy |" in text and "| 1 | 12.50 |" in text


@pytest.mark.slow
def test_optional_metrics_are_empty_for_runs_without_them(tmp_path):
    write_synthetic_run(tmp_path, DIGITS)
    write_synthetic_run(tmp_path, DIGITS | {"optim.lr": 0.2}, (80, 1), support=(100, 1), with_predictions=True)
    text = run_report(tmp_path)
    # 81 of 101 predictions are correct, and each has a probability of 0.9.
    ece = 90 - 100 * 81 / 101
    nll = -(81 * np.log(0.9) + 20 * np.log(0.1)) / 101
    assert f"| optim.lr=0.2 | 1 | {ece:.2f} | {nll:.3f} |" in text
    assert "| optim.lr=0.1 | 1 |  |  |  |  |" in text
    assert re.search(r"class1 .* 75.0 . 100.0<br>..\d\d?, 100", text)
    minimal, full = read_csv_rows(tmp_path / "out/experiments.csv")
    assert minimal["test_ece"] == minimal["test_auroc"] == minimal["test_balanced_accuracy_low"] == ""
    assert float(full["test_balanced_accuracy_low"]) < 60 and float(full["test_auroc"]) == 0.9


def test_cost_includes_parents_and_passes(tmp_path):
    teacher = {"epochs": 200, "passes": 2, "parameters": 9_000_000, "seconds": 600}
    write_synthetic_run(tmp_path, DIGITS, passes=3, parents=[teacher])
    assert "Parameters" not in run_report(tmp_path)
    text = run_report(tmp_path, cost=True)
    assert "| Parameters (M) | Epochs | Passes | Minutes |" in text and "| 0.46 | 205 | 415 | 11.5 |" in text


def test_cost_note_warns_about_different_hardware(tmp_path):
    write_synthetic_run(tmp_path, DIGITS)
    write_synthetic_run(tmp_path, DIGITS | LDAM_DRW)
    assert "cannot be compared" not in run_report(tmp_path, cost=True)
    environment = {"hardware": "Device B", "precision": "float32"}
    write_synthetic_run(tmp_path, DIGITS | {"loss.name": "focal"}, environment=environment)
    assert "as the hardware differs: Device A in float32; Device B in float32." in run_report(tmp_path, cost=True)


@pytest.mark.slow
def test_comparison_has_no_interval_with_one_seed_or_without_predictions(tmp_path):
    experiments = [(0.1, [50, 51, 52], True), (0.2, [90, 91, 92], True), (0.3, [99], True), (0.4, [99, 99, 99], False)]
    for lr, correct_by_seed, with_predictions in experiments:
        for seed, correct in enumerate(correct_by_seed):
            config = DIGITS | {"optim.lr": lr, "seed": seed}
            write_synthetic_run(tmp_path, config, (correct, correct), with_predictions=with_predictions)
    text = run_report(tmp_path)
    tested, *untested = read_csv_rows(tmp_path / "out/comparisons.csv")
    assert float(tested["low"]) < float(tested["difference"]) == 40 and float(tested["p"]) < 0.001
    assert [(record["difference"], record["low"], record["p"]) for record in untested] == [("48.0", "", "")] * 2
    assert "requires at least two seeds" in text and "lack saved predictions" in text

    run_report(tmp_path, reference="optim.lr=0.3")
    assert {record["p"] for record in read_csv_rows(tmp_path / "out/comparisons.csv")} == {""}
    with pytest.raises(UserError, match=r"--reference 'lr=0\.2' matches no row.*optim\.lr=0\.2"):
        run_report(tmp_path, reference="lr=0.2")

    next(tmp_path.glob("*lr0.2*/seed1/predictions.safetensors")).write_bytes(b"truncated")
    assert "predictions.safetensors is corrupt" in run_report(tmp_path)


def write_compared_runs(root, erm_group_ids, ldam_group_ids):
    """Write two seeds of two methods. LDAM is better on 20 consecutive images of each class."""
    for seed in range(2):
        write_synthetic_run(root, DIGITS | {"seed": seed}, (60, 60), with_predictions=True, group_ids=erm_group_ids)
        config = DIGITS | LDAM_DRW | {"seed": seed}
        write_synthetic_run(root, config, (80, 80), with_predictions=True, group_ids=ldam_group_ids)


@pytest.mark.usefixtures("figure_specs")
def test_comparison_uses_the_groups_that_any_run_recorded(tmp_path):
    group_ids = np.arange(200) // 20
    p_values = {}
    for name, groupings in {"none": (None, None), "one": (None, group_ids), "both": (group_ids, group_ids)}.items():
        write_compared_runs(tmp_path / name, *groupings)
        assert ("(test images: 200; groups: 10)" in run_report(tmp_path / name)) == (name != "none")
        p_values[name] = float(read_csv_rows(tmp_path / name / "out/comparisons.csv")[0]["p"])
    assert p_values["none"] < 0.001 and p_values["one"] == p_values["both"] > 0.1


@pytest.mark.usefixtures("figure_specs")
def test_one_group_gives_no_comparison_interval(tmp_path):
    write_compared_runs(tmp_path, np.zeros(200, int), np.zeros(200, int))
    assert "all test images are in one group" in run_report(tmp_path)
    assert read_csv_rows(tmp_path / "out/comparisons.csv")[0]["p"] == ""


@pytest.mark.usefixtures("figure_specs")
@pytest.mark.parametrize(("overlap_count", "expected"), [(50, "40.0"), (100, "")])
def test_overlap_is_reported_with_the_score_on_the_other_images(tmp_path, overlap_count, expected):
    overlaps_train = np.arange(200) % 100 < overlap_count
    write_synthetic_run(tmp_path, DIGITS, (80, 60), with_predictions=True, overlaps_train=overlaps_train)
    page = run_report(tmp_path)
    assert f"{2 * overlap_count} of the 200 test images are related to training images" in page
    assert ("Without overlap" in page) == ("| 40.00 |" in page) == bool(expected)
    (record,) = read_csv_rows(tmp_path / "out/experiments.csv")
    assert (record["test_accuracy"], record["test_balanced_accuracy_without_overlap"]) == ("70.0", expected)


@pytest.mark.usefixtures("figure_specs")
def test_class_without_test_images_is_named(tmp_path):
    write_synthetic_run(tmp_path, DIGITS, (5, 5, 0), support=[5, 5, 0])
    assert "Excluded from the means, with no test images: class2." in run_report(tmp_path)
