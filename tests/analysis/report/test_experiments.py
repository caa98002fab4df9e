"""Which runs a report averages, separates or skips."""

import json
import shutil

import numpy as np
import pytest
from synthetic_runs import DIGITS, LDAM_DRW, run_report, write_synthetic_run

from longtail.analysis.report.experiments import collect_experiments, read_curves
from longtail.engine.runs.provenance import CodeVersion

pytestmark = pytest.mark.usefixtures("figure_specs")


@pytest.fixture
def stub_code_versions(monkeypatch):
    """Take the code digest from result.json as it is. The digest "reused" stands for "new", accepted with --reuse."""

    def get_code_version(directory, result):
        digest = result.digests["code"]
        return CodeVersion("new", True) if digest == "reused" else CodeVersion(digest, False)

    monkeypatch.setattr("longtail.analysis.report.experiments.get_code_version", get_code_version)


def test_duplicate_runs_count_once_and_hidden_or_archived_directories_are_ignored(tmp_path):
    original = write_synthetic_run(tmp_path / "a", DIGITS)
    shutil.copytree(original, tmp_path / "copy")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    conflicting = write_synthetic_run(tmp_path / "b", DIGITS, (10, 10))
    write_synthetic_run(tmp_path / ".trunks", DIGITS | {"seed": 1})
    archived = write_synthetic_run(tmp_path, DIGITS | {"seed": 2})
    archived.rename(archived.with_name("seed2.old12"))
    (experiment,), (message,) = collect_experiments([tmp_path, original])
    assert experiment.headline == (75, None, 1)
    assert message.startswith(f"{conflicting} has the same settings and seed as {original}")


def test_runs_on_changed_images_are_not_averaged(tmp_path):
    write_synthetic_run(tmp_path, DIGITS, data_digest="aaa")
    write_synthetic_run(tmp_path, DIGITS | {"seed": 1}, data_digest="bbb")
    text = run_report(tmp_path)
    assert "(images aaa)" in text and "(images bbb)" in text and "(2)" not in text


@pytest.mark.slow
@pytest.mark.usefixtures("stub_code_versions")
def test_runs_of_different_code_are_not_averaged(tmp_path):
    for factor in (10, 100):
        for seed, (code, correct) in enumerate([("aaa", 14), ("bbb", 47)]):
            config = {"data.factor": factor, "seed": seed}
            write_synthetic_run(tmp_path, config, (correct, correct), digests={"data": "d", "code": code})
    text = run_report(tmp_path)
    assert "| ERM (code aaa) | 1 | 14.00 |" in text and "| ERM (code bbb) | 1 | 47.00 |" in text
    assert "| ERM (code bbb) | 53.00 (1)<br>29.64, +23.36 | 53.00 (1)" in text
    assert "30.50" not in text and "equal settings but different code" in text


def test_runs_from_replaced_initial_weights_are_not_averaged(tmp_path):
    for seed, weights_digest in enumerate(["aaa", "bbb", "bbb"]):
        digests = {"data": "d", "code": "c", "initial weights": weights_digest}
        write_synthetic_run(tmp_path, DIGITS | {"model.init_from": "first", "seed": seed}, digests=digests)
    text = run_report(tmp_path)
    assert "(weights aaa) | 1 |" in text and "(weights bbb) | 2 |" in text


@pytest.mark.slow
@pytest.mark.usefixtures("stub_code_versions")
def test_reused_runs_are_averaged_and_marked(tmp_path):
    write_synthetic_run(tmp_path, {}, (70, 70), digests={"data": "d", "code": "reused"})
    write_synthetic_run(tmp_path, {"seed": 1}, (72, 72), digests={"data": "d", "code": "new"})
    write_synthetic_run(tmp_path, LDAM_DRW, digests={"data": "d", "code": "new"})
    text = run_report(tmp_path)
    assert "| ERM † | 2 | 71.00 ± 1.41 |" in text and "| ERM | 29.00 ± 1.41 (2) †<br>" in text
    assert "| LDAM-DRW | 1 |" in text and "--reuse accepted the change" in text


def test_outdated_refit_is_skipped(tmp_path):
    write_synthetic_run(tmp_path, DIGITS)
    write_synthetic_run(tmp_path, DIGITS, (90, 90), refit="crt", digests={"data": "d", "code": "previous"})
    text = run_report(tmp_path)
    assert "90.00" not in text and "Run the refit crt again" in text


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda result: json.dumps(result)[:100],
        lambda result: "[]",
        lambda result: json.dumps(result | {"test": result["test"] | {"accuracy": float("nan")}}),
        lambda result: json.dumps(result | {"class_counts": [1]}),
        lambda result: json.dumps(result | {"config": {"loss": {"name": "unknown"}}}),
        lambda result: json.dumps(result | {"config": {"loss": 3}}),
    ],
)
def test_corrupt_run_is_skipped_and_listed(tmp_path, capsys, corrupt):
    write_synthetic_run(tmp_path, DIGITS)
    path = write_synthetic_run(tmp_path, DIGITS | {"seed": 1}) / "result.json"
    path.write_text(corrupt(json.loads(path.read_text())))
    text = run_report(tmp_path)
    assert "Runs: 1." in text and "seed1" in text.partition("## Skipped")[2]
    assert "seed1" in capsys.readouterr().err


def test_corrupt_metrics_file_is_listed_and_result_is_shown(tmp_path):
    (write_synthetic_run(tmp_path, DIGITS) / "metrics.csv").write_text("epoch,train_loss\n1")
    text = run_report(tmp_path)
    assert "75.00" in text and "metrics.csv is missing or corrupt" in text


def test_curves_of_second_stage_start_after_first_stage(tmp_path):
    write_synthetic_run(tmp_path, DIGITS | {"model.init_from": {"optim": {"epochs": 7}}})
    (experiment,), _ = collect_experiments([tmp_path])
    losses, accuracies = read_curves(experiment.first, "accuracy")
    assert np.isnan(losses[:7]).all() and accuracies[7:].tolist() == [50] * 5
