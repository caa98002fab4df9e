"""Trains the examples of docs/extending.md, in a copy of the checkout that is edited as the page describes."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from run_helpers import CHECKOUT, ENVIRONMENT, load_curves, load_metric_rows, load_result, snapshot_run
from safetensors.torch import load_file

from longtail.datasets import augment

CODE_BLOCKS = re.findall(r"```\w+\n(.*?)```", (CHECKOUT / "docs/extending.md").read_text(encoding="utf-8"), re.DOTALL)
REGISTRATIONS = {
    "methods/__init__.py": 'from .centres import Centres\nMETHODS["centres"] = Centres',
    "models/__init__.py": 'from .small import SmallNet\nMODELS["small"] = SmallNet',
    "datasets/sources.py": 'from .arrays import read_arrays\nSOURCES["arrays"] = Source(read_arrays)',
    "analysis/refit/__init__.py": 'from .neighbours import neighbours\nMETHODS["neighbours"] = neighbours',
    # The loss registers itself in the file that defines it.
    "losses/smoothed.py": 'from . import LOSSES\nLOSSES["smoothed"] = SmoothedLoss',
    "losses/__init__.py": "from . import smoothed",
}
DATA_OVERRIDES = ["data.name=arrays", "data.root=arrays", "data.augment=crop_flip", "data.imbalance=none"]
TRAINING_OVERRIDES = ["optim.epochs=4", "optim.batch_size=16", "runtime.precision=float32"]
OVERRIDES = [*DATA_OVERRIDES, *TRAINING_OVERRIDES, "runtime.checkpoint_seconds=0"]
RESNET_ARGV = ["configs/cifar10/centres.yaml", *OVERRIDES, "model=resnet20"]
# Batch norm statistics are local to a rank. Without batch norm, two ranks equal one. The last batch has one image.
SMALL_NET_ARGV = ["configs/cifar10/centres.yaml", *OVERRIDES, "model=small", "optim.sam=0.05", "mix=mixup"]
SMOOTHED_ARGV = ["configs/cifar10/smoothed_drw.yaml", *OVERRIDES, "model=small", "optim.epochs=20"]

# Imports torch once, and forks for each command. With `should_kill`, the child gets SIGKILL during its third epoch.
FORK_PROGRAM = """
import itertools, json, os, signal, sys
import longtail.commands.training_plans, longtail.train
from longtail.engine.training.optim import Optimizer

for argv, should_kill in json.loads(sys.argv[1]):
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL * should_kill, argv
        continue
    if should_kill:
        steps, step = itertools.count(), Optimizer.step
        Optimizer.step = lambda self: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == 9 else step(self)
    os._exit(longtail.train.main(argv))
"""


def get_code_block(prefix):
    return next(code for code in CODE_BLOCKS if code.startswith(prefix))


@pytest.mark.slow
def test_custom_training_loop_learns_rare_classes():
    torch.manual_seed(0)
    namespace = {}
    exec(get_code_block("import torch"), namespace)
    is_correct = namespace["model"](namespace["inputs"]).argmax(1) == namespace["labels"]
    assert all(is_correct[namespace["labels"] == label].float().mean() >= 0.8 for label in range(3))


def test_custom_transform_flips_sampled_images():
    namespace = vars(augment) | {"AUGMENTATIONS": {}}  # the page adds the block to datasets/augment.py
    exec(get_code_block("class UpsideDown"), namespace)
    transform = namespace["UpsideDown"]()
    images = torch.arange(16 * 4 * 3, dtype=torch.uint8).view(16, 2, 2, 3)
    is_flipped = transform.draw(np.random.default_rng(0), len(images), (2, 2))
    assert 0 < is_flipped.sum() < len(images) and "aerial" in namespace["AUGMENTATIONS"]
    outputs = transform.apply(images, is_flipped)
    assert torch.equal(outputs[is_flipped], images[is_flipped].flip(1))
    assert torch.equal(outputs[~is_flipped], images[~is_flipped])


def create_extended_checkout(clone):
    """Copy the source to `clone`, add each code block whose first line names a file, and register the components."""
    for name in ["configs", *(path.parent.name for path in CHECKOUT.glob("*/__init__.py"))]:
        shutil.copytree(CHECKOUT / name, clone / name)
    for name in "train.py", "longtail.py":
        shutil.copy(CHECKOUT / name, clone)
    for code in CODE_BLOCKS:
        if path_comment := re.match(r"# (\S+\.(py|yaml))\n", code):
            (clone / path_comment[1]).write_text(code, encoding="utf-8")
    for name, lines in REGISTRATIONS.items():
        with (clone / name).open("a") as stream:
            stream.write(f"\n{lines}\n")


def write_array_dataset(directory):
    directory.mkdir()
    (directory / "classes.txt").write_text("dark\nlight\n")
    for seed, (split, counts) in enumerate({"train": [40, 9], "test": [10, 10]}.items()):
        labels = np.repeat([0, 1], counts)
        noise = np.random.default_rng(seed).integers(100, size=(len(labels), 8, 8, 3))
        np.save(directory / f"x_{split}.npy", (noise + 150 * labels[:, None, None, None]).astype(np.uint8))
        np.save(directory / f"y_{split}.npy", labels)


@pytest.mark.slow
def test_examples_train_resume_and_run_in_two_processes(tmp_path, monkeypatch):
    create_extended_checkout(tmp_path)
    write_array_dataset(tmp_path / "arrays")
    monkeypatch.chdir(tmp_path)
    environment = ENVIRONMENT | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    commands = [
        ([*RESNET_ARGV, "--out", "uninterrupted"], False),
        ([*RESNET_ARGV, "--out", "killed"], True),
        ([*RESNET_ARGV, "--out", "killed"], False),
        ([*SMALL_NET_ARGV, "--out", "one_rank"], False),
        ([*SMALL_NET_ARGV, "optim.epochs=0", "--out", "untrained"], False),
        ([*SMOOTHED_ARGV, "--out", "smoothed"], False),
        (["refit", "smoothed", "neighbours", "k=3"], False),
    ]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *loopback,
        "train.py",
        *SMALL_NET_ARGV,
        "--out",
        "two_ranks",
    ]
    stderr = ""
    for argv in ["-c", FORK_PROGRAM, json.dumps(commands)], torchrun:
        process = subprocess.run([sys.executable, *argv], env=environment, capture_output=True, text=True, timeout=600)
        assert process.returncode == 0, process.stderr
        stderr += process.stderr

    assert "resuming after epoch 2" in stderr and snapshot_run("killed") == snapshot_run("uninterrupted")
    for row in load_metric_rows("uninterrupted"):
        terms = [float(row[f"train_loss_{name}"]) for name in ("classification", "centres", "agreement")]
        assert min(terms) > 0 and sum(terms) == pytest.approx(float(row["train_loss"]))
    assert len(load_curves("uninterrupted")["loss_terms/centres"]) == 4

    assert load_result("two_ranks")["environment"]["processes"] == 2
    for name in "model.safetensors", "method.safetensors":
        torch.testing.assert_close(
            load_file(Path("two_ranks", name)), load_file(Path("one_rank", name)), rtol=1e-4, atol=1e-5
        )
    trained, initial = (load_file(f"{name}/method.safetensors")["method.centres"] for name in ("one_rank", "untrained"))
    assert (trained - initial).abs().max() > 1e-4

    # With ε = 0.2 the loss cannot fall below the entropy of the target (0.9, 0.1).
    assert 0.325 < float(load_metric_rows("smoothed")[-1]["train_loss"]) < 0.6
    assert load_result("smoothed")["class_names"] == ["dark", "light"]
    assert load_result("smoothed")["test"]["accuracy"] == 100
    assert load_result("smoothed/refit/neighbours-k_3")["test"]["accuracy"] == 100
