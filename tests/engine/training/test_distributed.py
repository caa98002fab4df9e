"""One run on two CPU processes. A single `torchrun` executes this file as its script, which runs all the commands."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
from run_helpers import CHECKOUT, ENVIRONMENT, load_metric_rows, load_result, snapshot_run
from safetensors.torch import load_file
from torch import nn
from training_helpers import write_patterns

from longtail.engine.launch import launcher
from longtail.engine.training.distributed import init_distributed
from longtail.engine.training.trainer import Trainer
from longtail.losses import LOSSES, CrossEntropyLoss
from longtail.models import HEADS, MODELS, Classifier
from longtail.train import main

pytestmark = pytest.mark.slow

# 25 training images in batches of 8 leave a last batch of one. The 15 test images do not divide by two either.
BASE_ARGV = ["tiny.yaml", "model=no_batch_norm", "optim.epochs=3", "optim.batch_size=8", "optim.lr=0.05"]
# Without batch norm, each of these must give the same result on two processes as on one.
EQUIVALENCE_CASES = {
    "plain": [],
    "weighted": ["loss=ldam", "schedule=drw", "optim.lr=0.002"],
    "by batch size": ["loss=cb", "optim.batch_size=5", "data.holdout=1"],
    "trainable loss": ["loss=temperature"],
    "mixed": ["mix=mixup", "schedule=reweight", "optim.ema=0.5"],
    "resampled": ["schedule=drs", "optim.batch_size=1", "optim.lr=0.01"],
}
BATCH_NORM_ARGV = ["tiny.yaml", "optim.epochs=2", "schedule=drw", "runtime.checkpoint_seconds=0"]
RESAMPLING = ["data.root=two.npz", "schedule=resample", "class_weights.rule=inverse", "optim.batch_size=500"]


class NetWithoutBatchNorm(Classifier):
    def __init__(self, num_classes, head):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 6, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
        self.linear = HEADS[head](24, num_classes)

    def features(self, images):
        return self.layers(images)


class TemperatureLoss(CrossEntropyLoss):
    def __init__(self, class_counts, weights=None, normalize="auto"):
        super().__init__(class_counts, weights, normalize)
        self.temperature = nn.Parameter(torch.ones(()))

    def per_image(self, outputs, labels):
        return super().per_image(outputs / self.temperature, labels)


def run_command(*argv, status=0):
    assert main(argv) == status, argv


def run_until_second_epoch(*argv):
    train_epoch = Trainer.train_epoch

    def train_first_epoch(trainer, epoch, report_progress):
        if epoch > 0:
            raise KeyboardInterrupt
        return train_epoch(trainer, epoch, report_progress)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", train_first_epoch)
        run_command(*argv, status=130)


def run_worker(world):
    for name, overrides in EQUIVALENCE_CASES.items():
        run_command(*BASE_ARGV, *overrides, "--out", name)
    run_command(*BATCH_NORM_ARGV, "--out", "uninterrupted")
    run_until_second_epoch(*BATCH_NORM_ARGV, "--out", "resumed")
    run_command(*BATCH_NORM_ARGV, "--out", "resumed")
    run_command(*BATCH_NORM_ARGV, "--out", "resumed")
    run_command(*BATCH_NORM_ARGV, "seed=1", "--out", "resumed", status=2)
    # Only rank 0 reports a divergence.
    run_command(*BASE_ARGV, "optim.lr=1e38", "--out", "diverged", status=1 if world.is_rank_zero else 0)

    sampled_labels, step = [], Trainer.step
    Trainer.step = lambda trainer, batch: sampled_labels.extend(batch.labels.tolist()) or step(trainer, batch)
    run_command(*BASE_ARGV, *RESAMPLING, "--out", "resample")
    Path(f"labels{world.rank}.json").write_text(json.dumps(sampled_labels))

    # Only rank 0 writes files and gets this error. Rank 1 must neither hang nor continue with the next run.
    os.fsync = lambda descriptor: os.close(-1)
    return main([*BASE_ARGV, "grid.seed=[0,1]"])


def assert_equivalent_runs(distributed_directory, single_directory):
    directories = distributed_directory, single_directory
    weights = [load_file(f"{directory}/model.safetensors") for directory in directories]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4, msg=distributed_directory)
    for actual_row, expected_row in zip(*map(load_metric_rows, directories), strict=True):
        assert float(actual_row.pop("train_loss")) == pytest.approx(float(expected_row.pop("train_loss")), rel=1e-4)
        assert actual_row == expected_row
    actual_scores, expected_scores = (load_result(directory)["test"] for directory in directories)
    for key in ("ece", "nll", "auroc", "auprc"):
        assert actual_scores.pop(key) == pytest.approx(expected_scores.pop(key), abs=1e-2)
    assert actual_scores == expected_scores and actual_scores["support"] == [5] * 3


def test_two_processes_train_one_run(tiny, cli, monkeypatch):
    monkeypatch.setitem(MODELS, "no_batch_norm", NetWithoutBatchNorm)
    monkeypatch.setitem(LOSSES, "temperature", TemperatureLoss)
    write_patterns("patterns.npz", counts=(15, 7, 3), tests=5)
    write_patterns("two.npz", counts=(900, 100), side=4)
    loopback_options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback_options, __file__]
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 1 and "error: [Errno 9]" in process.stderr, process.stderr
    assert len(list(Path("runs").glob("*/seed?"))) == 1 and f"{CHECKOUT}/engine/" not in process.stderr
    assert Path("stdout0").read_text().count("Test accuracy") == len(EQUIVALENCE_CASES) + 4
    assert not Path("stdout1").read_text()

    for name, overrides in EQUIVALENCE_CASES.items():
        cli(*BASE_ARGV, *overrides, "--out", f"{name} single")
        assert_equivalent_runs(name, f"{name} single")
        assert load_result(name)["environment"]["processes"] == 2 and len(list(Path(name).glob("events.*"))) == 1

    assert snapshot_run("resumed") == snapshot_run("uninterrupted") and "resuming after epoch 1" in process.stderr
    rank0_labels, rank1_labels = (json.loads(Path(f"labels{rank}.json").read_text()) for rank in (0, 1))
    assert len(rank0_labels) == 3 * 1000 and rank0_labels == rank1_labels
    assert np.mean(rank0_labels) == pytest.approx(0.5, abs=0.04)


if __name__ == "__main__":
    MODELS["no_batch_norm"], LOSSES["temperature"] = NetWithoutBatchNorm, TemperatureLoss
    with (
        init_distributed(on_gpu=False) as world,
        Path(f"stdout{world.rank}").open("w", buffering=1) as stdout_file,
        redirect_stdout(stdout_file),
    ):
        launcher.init_distributed = lambda on_gpu: nullcontext(world)
        sys.exit(run_worker(world))
