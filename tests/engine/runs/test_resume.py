"""A run that is killed or runs out of disk space resumes to exactly the result of an uninterrupted run."""

import errno
import json
import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from run_helpers import (
    ENVIRONMENT,
    count_trained_epochs,
    interrupt_run,
    load_curves,
    load_metric_rows,
    load_result,
    snapshot_run,
)
from training_helpers import write_patterns

from longtail.datasets import ImageFiles
from longtail.datasets.images import image_files
from longtail.engine.config.resolver import resolve_config
from longtail.engine.training.data_setup import load_run_data
from longtail.engine.training.trainer import Trainer

pytestmark = pytest.mark.slow

CHECKPOINT_EVERY_EPOCH = "runtime.checkpoint_seconds=0"

# Imports torch once and forks for each case. The child sends itself SIGKILL at the given call of the target function.
KILL_SCRIPT = """
import itertools, json, os, pkgutil, signal, sys
import longtail.engine.runs.runner, longtail.train
from longtail.datasets.images import image_files
from longtail.engine.runs.checkpoint import Checkpoint

image_files.MAX_DECODED_IMAGES = 0
for argv, target, fatal_call, last_checkpoint_epoch in json.loads(sys.argv[1]):
    if child_pid := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == -signal.SIGKILL, argv
        continue
    owner, _, name = target.rpartition(".")
    call_numbers, original, save = itertools.count(1), pkgutil.resolve_name(target), Checkpoint.save

    def kill_or_call(*arguments):
        if next(call_numbers) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    setattr(pkgutil.resolve_name(owner), name, kill_or_call)
    Checkpoint.save = lambda self, path: len(self.history) <= last_checkpoint_epoch and save(self, path)
    os._exit(longtail.train.main(argv))
"""
STEP = "longtail.engine.training.optim.Optimizer.step"  # called twice per epoch
FSYNC = "os.fsync"  # called once per file


class KillCase(NamedTuple):
    overrides: list[str]
    target: str
    fatal_call: int
    remaining_epochs: int
    last_checkpoint_epoch: int = 9


def write_image_directories(npz_path, root):
    with np.load(npz_path) as arrays:
        for split in ("train", "test"):
            for index, label in enumerate(arrays[f"{split}_labels"]):
                class_directory = root / split / str(label)
                class_directory.mkdir(parents=True, exist_ok=True)
                Image.fromarray(arrays[f"{split}_images"][index]).save(class_directory / f"{index}.png")


def test_killed_run_resumes_to_the_uninterrupted_result(tiny, cli, tmp_path, monkeypatch):
    write_image_directories(tmp_path / "patterns.npz", tmp_path / "photos")
    monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 0)
    data_settings = {"name": "folder", "root": "photos", "size": 8}
    assert isinstance(load_run_data(resolve_config({"data": data_settings})).train.images, ImageFiles)
    drw = ["loss=ldam", "schedule.name=drw", "schedule.start=4", "optim.epochs=6"]
    combined = ["schedule=drs", "mix=cmo", "optim.ema=0.9", "data.augment=autoaugment", "data.holdout=1"]
    streamed = [f"data.{key}={value}" for key, value in data_settings.items()] + ["schedule=resample", "mix=mixup"]
    cases = {
        "checkpoint before drw": KillCase(drw, STEP, 12, remaining_epochs=3, last_checkpoint_epoch=3),
        "checkpoint during drw": KillCase(drw, STEP, 12, remaining_epochs=1),
        "combined": KillCase(combined, STEP, 4, remaining_epochs=3),
        "streamed": KillCase(streamed, STEP, 6, remaining_epochs=2),
        "no checkpoint": KillCase([], STEP, 2, remaining_epochs=4),
        # A run writes its config, an empty metrics table, its list of training images, three checkpoints, four tensor
        # files and its result.
        "writing the config": KillCase([], FSYNC, 1, remaining_epochs=4),
        "writing a checkpoint": KillCase([], FSYNC, 5, remaining_epochs=3),
        "writing the result": KillCase([], FSYNC, 11, remaining_epochs=1),
    }
    base_argv = [str(tiny), CHECKPOINT_EVERY_EPOCH]
    script_input = [
        ([*base_argv, *case.overrides, "--out", name], case.target, case.fatal_call, case.last_checkpoint_epoch)
        for name, case in cases.items()
    ]
    command = [sys.executable, "-c", KILL_SCRIPT, json.dumps(script_input)]
    subprocess.run(command, env=ENVIRONMENT, check=True, timeout=300)
    assert len(load_metric_rows("checkpoint before drw")) == 5

    for name, case in cases.items():
        reference_directory = tmp_path / "-".join(["uninterrupted", *case.overrides])
        cli(*base_argv, *case.overrides, "--out", reference_directory)
        assert count_trained_epochs(cli(*base_argv, *case.overrides, "--out", name)) == case.remaining_epochs, name
        assert snapshot_run(name) == snapshot_run(reference_directory), name
        epochs = list(range(1, load_result(name)["epochs"] + 1))
        assert [int(row["epoch"]) for row in load_metric_rows(name)] == epochs
        assert all([epoch for epoch, _ in points] == epochs for points in load_curves(name).values()), name


def test_deferred_class_weights_start_in_the_same_epoch_after_resuming(tiny, cli, monkeypatch):
    write_patterns("two.npz", counts=(5000, 50), side=1)
    overrides = "data.root=two.npz", "schedule=drw", "schedule.start=2", "optim.batch_size=5050"
    argv = tiny, *overrides, CHECKPOINT_EVERY_EPOCH, "--out", "run"
    class_weights, step = [], Trainer.step

    def record_step(trainer, *views):
        class_weights.append(trainer.loss.weights.tolist())
        return step(trainer, *views)

    monkeypatch.setattr(Trainer, "step", record_step)
    interrupt_run(cli, *argv, after=1)
    interrupt_run(cli, *argv, after=3)
    cli(*argv)
    np.testing.assert_allclose(class_weights, [[1, 1], [1, 1], [0.0250, 1.9750], [0.0250, 1.9750]], atol=5e-5)


@pytest.mark.parametrize(("successful_writes", "remaining_epochs"), [(4, 3), (7, 1)], ids=["checkpoint", "weights"])
def test_full_disk_preserves_the_last_checkpoint(tiny, cli, tmp_path, monkeypatch, successful_writes, remaining_epochs):
    allowed_writes = iter(range(successful_writes))

    def mock_fsync(descriptor):
        if next(allowed_writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", mock_fsync)
        stderr = cli(tiny, CHECKPOINT_EVERY_EPOCH, "--out", "run", status=1).err
    assert "No space left" in stderr and "same command" in stderr and "Traceback" not in stderr
    assert not list(tmp_path.glob("run/.*partial")) and not (tmp_path / "run/result.json").exists()
    assert count_trained_epochs(cli(tiny, CHECKPOINT_EVERY_EPOCH, "--out", "run")) == remaining_epochs
    cli(tiny, CHECKPOINT_EVERY_EPOCH, "--out", "uninterrupted")
    assert snapshot_run("run") == snapshot_run("uninterrupted")


def test_no_checkpoint_is_written_before_checkpoint_seconds(tiny, cli, tmp_path):
    interrupt_run(cli, tiny, "runtime.checkpoint_seconds=3600", "--out", "run", after=2)
    assert len(load_metric_rows("run")) == 2 and not (tmp_path / "run/checkpoint.safetensors").exists()
