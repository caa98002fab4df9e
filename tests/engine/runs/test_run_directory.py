"""The content of a run directory, and when a command reuses, rejects or archives it."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from run_helpers import count_trained_epochs, interrupt_run, load_metric_rows, load_result, read_files, snapshot_run
from training_helpers import write_patterns

from longtail.engine.runs import code_identity
from longtail.engine.runs.provenance import get_code_version
from longtail.engine.training.data_setup import load_cached_data
from longtail.engine.training.evaluator import Evaluator
from longtail.engine.training.trainer import Trainer
from longtail.storage import run_directory
from longtail.storage.result import RunResult, write_result
from longtail.storage.run_directory import lock_directory
from longtail.utils.predictions import Predictions

pytestmark = pytest.mark.slow

OVERRIDES = "optim.epochs=2", "runtime.checkpoint_seconds=0"


@pytest.fixture
def run(tiny, cli):
    """Return a function that trains into the directory `run`."""
    return lambda *arguments, status=0: cli(tiny, *OVERRIDES, *arguments, "--out", "run", status=status)


@pytest.fixture(params=["finished", "unfinished"])
def remaining_epochs(request, tiny, cli, run):
    """Store a run in `run`, and return the number of epochs that remain to be trained."""
    if request.param == "finished":
        run()
        return 0
    interrupt_run(cli, tiny, *OVERRIDES, "--out", "run", after=1)
    return 1


def get_error_message(output):
    assert not output.out and output.err.startswith("error: ") and output.err.count("\n") <= 2
    return output.err


def test_finished_run_is_printed_again_and_its_config_reproduces_it(tiny, cli):
    first = cli(tiny, *OVERRIDES)
    (directory,) = Path("runs").glob("patterns-resnet20-ce-erm-*/seed0")
    assert snapshot_run(directory).keys() == {
        "config.yaml",
        "metrics.csv",
        "model.safetensors",
        "method.safetensors",
        "predictions.safetensors",
        "reference.safetensors",
        "trained_images.safetensors",
        "result.json",
        "curves",
    }
    before = read_files("runs")
    again = cli(tiny, *OVERRIDES, "runtime.checkpoint_seconds=5")
    assert "Test accuracy" in again.out and first.out.endswith(again.out) and count_trained_epochs(again) == 0
    assert read_files("runs") == before
    cli(directory / "config.yaml", "--out", "repeated")
    assert snapshot_run("repeated") == snapshot_run(directory)


def test_result_is_from_the_last_epoch(run, monkeypatch):
    write_patterns("patterns.npz", counts=(6, 3), tests=5)

    epochs = itertools.count(1)

    def predict(evaluator):
        epoch = next(epochs)
        yield
        labels = np.repeat([0, 1], 5)
        return {"test": np.where(np.arange(10) < [4, 6, 5][epoch - 1], labels, 1 - labels)}

    def predict_last(evaluator, loss, merged_size):
        return {"test": Predictions(np.repeat([0, 1], 5), (yield from predict(evaluator))["test"])}

    monkeypatch.setattr(Evaluator, "predict", predict)
    monkeypatch.setattr(Evaluator, "predict_with_probabilities", predict_last)
    run("optim.epochs=3")
    assert [float(row["test_accuracy"]) for row in load_metric_rows("run")] == [40, 60, 50]
    assert load_result("run")["test"]["accuracy"] == 50
    assert load_result("run")["best_test_epoch"] == {"epoch": 2, "accuracy": 60}


def test_diverged_run_has_no_result(run):
    error = run("optim.lr=1e30", status=1).err
    assert "diverged" in error and "optim.lr" in error and "Traceback" not in error
    assert not Path("run/result.json").exists() and not Path("run/model.safetensors").exists()


def test_oom_error_suggests_smaller_batch_size(run, monkeypatch):
    def step(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Trainer, "step", step)
    error = run(status=1).err
    assert "optim.batch_size" in error and "Traceback" not in error


def test_directory_of_another_experiment_is_rejected(run, remaining_epochs):
    before = read_files("run")
    assert "its seed is 0, not 1" in get_error_message(run("seed=1", status=2))
    assert "its optim.lr is 0.02, not 0.5" in get_error_message(run("optim.lr=0.5", "--fresh", status=2))
    assert read_files("run") == before


def test_config_edited_in_the_run_directory_is_rejected(cli, remaining_epochs):
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("lr: 0.02", "lr: 0.5"))
    assert "its optim.lr is 0.02, not 0.5" in get_error_message(cli(config, "--out", "run", status=2))


@pytest.mark.parametrize("name", ["metrics.csv", "model.safetensors", "config.yaml", "events.out.tfevents.1"])
def test_foreign_files_are_not_overwritten(run, name):
    Path("run").mkdir()
    Path("run", name).write_text("theirs: 1")
    assert name in get_error_message(run(status=2))
    assert read_files("run") == {Path("run", name): b"theirs: 1"}


def test_out_pointing_to_a_file_is_rejected(run):
    Path("run").write_text("mine")
    assert "not a writable directory" in get_error_message(run(status=2))


def test_locked_directory_is_rejected(tiny, cli, run):
    interrupt_run(cli, tiny, *OVERRIDES, "--out", "run", after=1)
    before = read_files("run")
    with lock_directory(Path("run")):
        for flags in [], ["--fresh"]:
            assert "Another process is writing" in get_error_message(run(*flags, status=2))
    assert read_files("run") == before


@pytest.mark.parametrize("digest_name", ["data", "code"])
def test_changed_digest_requires_reuse_or_fresh(run, remaining_epochs, monkeypatch, digest_name):
    if digest_name == "data":
        write_patterns("patterns.npz", seed=1)
        load_cached_data.cache_clear()  # as in a new process
    else:
        monkeypatch.setattr(code_identity, "NUMERICS_VERSION", 2)
    error = get_error_message(run(status=2))
    assert f"The {digest_name} changed" in error and "--fresh" in error and "--reuse" in error

    assert count_trained_epochs(run("--reuse")) == remaining_epochs
    assert count_trained_epochs(run()) == 0  # the accepted change is recorded, but no other
    with monkeypatch.context() as patch:
        patch.setattr(code_identity, "NUMERICS_VERSION", 3)
        assert "The code changed" in get_error_message(run(status=2))
    assert get_code_version(Path("run"), RunResult(**load_result("run"))).reused
    old = snapshot_run("run")
    assert count_trained_epochs(run("--fresh")) == 2
    assert (
        snapshot_run("run.old1") == old
        and load_result("run")["digests"][digest_name] != old["result.json"]["digests"][digest_name]
    )
    assert count_trained_epochs(run()) == 0


def test_restarted_run_inherits_no_accepted_digest(tiny, cli, run, monkeypatch):
    interrupt_run(cli, tiny, *OVERRIDES, "--out", "run", after=1)
    monkeypatch.setattr(code_identity, "NUMERICS_VERSION", 2)
    run("--reuse")
    Path("run/result.json").unlink()
    monkeypatch.setattr(code_identity, "NUMERICS_VERSION", 3)
    run()
    assert get_code_version(Path("run"), RunResult(**load_result("run"))) == ("v3", False)


def test_changed_initial_weights_are_rejected(tiny, cli, run):
    cli(tiny, "optim.epochs=1", "--out", "first")
    run("model.init_from=first")
    shutil.copy("run/model.safetensors", "first")
    assert "The initial weights changed" in get_error_message(run("model.init_from=first", status=2))


def test_fresh_archives_every_run_and_follows_a_symlink(run):
    Path("elsewhere").mkdir()
    Path("run").symlink_to("elsewhere")
    for _ in range(3):
        assert count_trained_epochs(run("optim.epochs=1", "--fresh")) == 1
    assert snapshot_run("run") == snapshot_run("elsewhere.old1") == snapshot_run("elsewhere.old2")


def test_rejected_fresh_command_moves_nothing(tiny, cli, run):
    run()
    Path("patterns.npz").rename("away.npz")
    load_cached_data.cache_clear()
    get_error_message(run("--fresh", status=2))
    assert Path("run/result.json").exists()
    cli(tiny, *OVERRIDES, "data.root=away.npz", "--out", ".")
    assert "would move" in get_error_message(
        cli(tiny, *OVERRIDES, "data.root=away.npz", "--out", ".", "--fresh", status=2)
    )


def test_corrupt_file_is_named(run, remaining_epochs):
    file = Path("run", "checkpoint.safetensors" if remaining_epochs else "result.json")
    original = file.read_bytes()
    for content in b"", original[: len(original) // 2], b"[]", bytes(len(original)):
        file.write_bytes(content)
        assert f"{file} is corrupt" in get_error_message(run(status=2))
    file.write_bytes(original.replace(b'"format": 2', b'"format": 3').replace(b'format\\": 2', b'format\\": 3'))
    assert "from a later longtail" in get_error_message(run(status=2))
    assert count_trained_epochs(run("--fresh")) == 2


def test_result_without_metrics_is_reported_as_corrupt(run):
    run()
    write_result(Path("run"), load_result("run") | {"test": {}})
    assert "result.json is corrupt" in get_error_message(run(status=2))


def test_zero_epochs_evaluate_the_initial_weights(tiny, cli):
    cli(tiny, "--out", "trained")
    cli(tiny, "optim.epochs=0", "model.init_from=trained", "schedule=drw", "mix=cmo", "optim.ema=0.9", "--out", "same")
    assert snapshot_run("same")["model.safetensors"] == snapshot_run("trained")["model.safetensors"]
    assert load_result("same")["test"] == load_result("trained")["test"] and load_result("same")["epochs"] == 0
    assert [(row["epoch"], row["train_loss"]) for row in load_metric_rows("same")] == [("0", "")]
    cli("refit", "same", "tau_norm")
    cli("report", "same", "--out", "report")


def test_test_every_changes_only_the_logged_metrics(tiny, cli):
    cli(tiny, "--out", "every_epoch")
    cli(tiny, "runtime.test_every=3", "--out", "sparse")
    all_rows, sparse_rows = load_metric_rows("every_epoch"), load_metric_rows("sparse")
    assert [row["test_accuracy"] for row in sparse_rows[:2]] == ["", ""] and sparse_rows[2:] == all_rows[2:]
    assert snapshot_run("sparse")["model.safetensors"] == snapshot_run("every_epoch")["model.safetensors"]
    assert cli(tiny, "runtime.test_every=3", "--folders").out == cli(tiny, "--folders").out


def test_fresh_releases_the_lock_before_renaming_on_windows(run, monkeypatch):
    run()
    rename = Path.rename

    def rename_as_on_windows(directory, target):
        with lock_directory(directory):  # raises while the lock is held
            pass
        return rename(directory, target)

    monkeypatch.setattr(run_directory, "CAN_RENAME_WHILE_LOCKED", False)
    monkeypatch.setattr(Path, "rename", rename_as_on_windows)
    assert count_trained_epochs(run("--fresh")) == 2 and Path("run.old1/result.json").exists()


def test_host_oom_error_suggests_smaller_batch_size(run, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    error = run(status=1).err
    assert "optim.batch_size" in error and "Traceback" not in error
