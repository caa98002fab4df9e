"""Run directories that earlier releases wrote: format 1 by commit 1b4444d, and format 2 by commit 6d27402.

Each archive has configs with their data. In runs/, seed 0 of each config is finished, and another seed was interrupted
after epoch 2. unbroken/ has that seed as the same commit finished it. expected.json has what commit 6d27402 predicts
and refits from the finished runs. All residual blocks but the first start at zero, to keep the archives small.
"""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from run_helpers import count_trained_epochs, load_metric_rows, load_result, read_files
from safetensors.torch import load_file

from longtail.analysis.trained import load_run
from longtail.datasets.splitting import assignment, splitter
from longtail.engine.training.data_setup import load_cached_data

pytestmark = pytest.mark.slow

EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
RUNS = [(archive, name) for archive, configs in EXPECTED.items() for name in configs]


@pytest.fixture(autouse=True)
def extracted_archive(archive, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{archive}.tar.xz")) as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    load_cached_data.cache_clear()


def find_directory(cli, name, *overrides):
    return Path(cli(f"{name}.yaml", *overrides, "--folders").out.strip())


def assert_resumes_like_the_release(cli, name):
    seed = f"seed={load_result(Path('unbroken', name))['config']['seed']}"
    assert count_trained_epochs(cli(f"{name}.yaml", seed)) == 2
    directories = resumed, unbroken = find_directory(cli, name, seed), Path("unbroken", name)
    # The tolerances allow for another processor than the one that wrote the archive.
    torch.testing.assert_close(*(load_file(path / "model.safetensors") for path in directories), rtol=1e-3, atol=1e-4)
    actual_losses, expected_losses = ([float(row["train_loss"]) for row in load_metric_rows(d)] for d in directories)
    assert actual_losses == pytest.approx(expected_losses, rel=1e-3)
    assert load_result(resumed)["test"]["confusion"] == load_result(unbroken)["test"]["confusion"]
    assert count_trained_epochs(cli(f"{name}.yaml", seed)) == 0


@pytest.mark.parametrize(("archive", "name"), RUNS)
def test_finished_run_is_current_and_unmodified(cli, name):
    files = read_files("runs")
    output = cli(f"{name}.yaml")
    assert count_trained_epochs(output) == 0 and str(find_directory(cli, name)) in output.err
    assert read_files("runs") == files


@pytest.mark.parametrize(("archive", "name"), RUNS)
def test_unfinished_run_resumes_to_the_weights_of_the_release(cli, name):
    assert_resumes_like_the_release(cli, name)


@pytest.mark.parametrize(("archive", "name"), RUNS)
def test_finished_run_evaluates_refits_and_predicts_like_the_release(cli, archive, name):
    directory, expected = find_directory(cli, name), EXPECTED[archive][name]
    assert f"accuracy {load_result(directory)['test']['accuracy']:.2f}%" in cli("evaluate", directory).out
    cli("refit", directory, "crt")
    assert load_result(directory / "refit/crt")["test"]["confusion"] == expected["crt_confusion"]
    rows = list(csv.DictReader(cli("predict", directory, "photos").out.splitlines()))[::4]
    classes, probabilities = zip(*expected["predictions"], strict=True)
    assert tuple(row["class"] for row in rows) == classes
    assert [float(row["probability"]) for row in rows] == pytest.approx(probabilities, abs=1e-4)


@pytest.mark.parametrize("archive", EXPECTED)
def test_stored_refit_evaluates(cli):
    refit = find_directory(cli, "tiny") / "refit/tau_norm"
    assert f"accuracy {load_result(refit)['test']['accuracy']:.2f}%" in cli("evaluate", refit).out


@pytest.mark.parametrize(("archive", "name"), [("format1", "tiny"), ("format2", "tiny"), ("format2", "student")])
def test_report_averages_stored_and_new_seeds(cli, name):
    experiment = find_directory(cli, name).parent
    stored_count = len(list(experiment.glob("seed*/result.json")))
    cli(f"{name}.yaml", "seed=5")
    cli("report", experiment, "--out", "report")
    with Path("report/experiments.csv").open(encoding="utf-8-sig") as file:
        assert max(int(row["seeds"]) for row in csv.DictReader(file)) == stored_count + 1


@pytest.mark.parametrize(("archive", "name"), [("format2", "photos"), ("format2", "folds")])
def test_split_file_overrides_a_changed_heuristic(cli, name, monkeypatch):
    compute_ranks = assignment.compute_ranks
    for module in assignment, splitter:
        monkeypatch.setattr(module, "compute_ranks", lambda keys, seed: compute_ranks(keys, seed + 7))
    directory = find_directory(cli, name)
    cli(f"{name}.yaml", "--out", "new")
    assert load_result("new")["digests"]["data"] != load_result(directory)["digests"]["data"]

    assert count_trained_epochs(cli(f"{name}.yaml")) == 0
    assert_resumes_like_the_release(cli, name)
    shutil.move("photos", "moved")
    assert load_run(directory, {"data.root": "moved"}).load_data().digest == load_result(directory)["digests"]["data"]
