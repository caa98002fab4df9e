"""Requirements for every method in `METHODS`."""

import csv
import io
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from run_helpers import count_trained_epochs, interrupt_run, load_metric_rows, load_result, snapshot_run
from training_helpers import build_trainer, step_with_fake_tensors, train_epochs, write_patterns

from longtail.engine.acceleration.accelerator import GRAPHS
from longtail.methods import METHODS

PARENT = "parent"  # the directory of a finished run with the default method on the same data
# The settings that each method requires in addition to method.name.
SETTINGS = {
    "bcl": {"loss.name": "balanced_softmax", "model.cosine_scale": 30},
    "proco": {"loss.name": "balanced_softmax"},
    "ride": {"model.name": "resnet32_experts"},
    "mislas": {"model.init_from": PARENT},
    "distill": {"method.teacher": PARENT},
}

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", METHODS)]


@pytest.fixture
def prepare_settings(name, tiny, cli):
    """Return a function that adds the method's settings to `shared`, and trains the parent run if one is required."""

    def build_settings(shared=None):
        shared, method_settings = shared or {}, SETTINGS.get(name, {})
        if PARENT in method_settings.values():
            cli(tiny, *format_overrides({"optim.epochs": 1} | shared), "--out", PARENT)
        return shared | {"method.name": name} | method_settings

    return build_settings


def format_overrides(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def test_resume_is_bit_exact_with_sam(prepare_settings, tiny, cli):
    argv = (
        tiny,
        *format_overrides(prepare_settings()),
        "optim.sam=0.05",
        "optim.epochs=3",
        "runtime.checkpoint_seconds=0",
    )
    cli(*argv, "--out", "uninterrupted")
    interrupt_run(cli, *argv, "--out", "run", after=1)
    assert count_trained_epochs(cli(*argv, "--out", "run")) == 2
    assert snapshot_run("run") == snapshot_run("uninterrupted")


def test_step_does_not_synchronize_with_device(prepare_settings):
    trainer = build_trainer(Path("patterns.npz").resolve(), prepare_settings() | {"optim.sam": 0.05})
    assert step_with_fake_tensors(trainer).shape == ()


@pytest.fixture
def build_gpu_trainer(prepare_settings):
    """Yield a factory of GPU trainers for the method, with an image size that the fused kernels support."""
    npz = write_patterns(Path("large.npz").resolve(), counts=(25, 11, 4), side=32)
    settings = prepare_settings({"data.root": str(npz)}) | {"runtime.device": "cuda", "optim.lr": 0.002}
    with torch.cuda.stream(torch.cuda.Stream()):
        yield lambda overrides: build_trainer(npz, settings | overrides)
    torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
@pytest.mark.parametrize("sam", [0, 0.05])
def test_cuda_graphs_match_eager_training(build_gpu_trainer, sam):
    deterministic = {"runtime.deterministic": True, "optim.sam": sam}
    graphed, eager = build_gpu_trainer(deterministic), build_gpu_trainer(deterministic | {"runtime.compile": False})
    assert train_epochs(graphed) == pytest.approx(train_epochs(eager), rel=1e-5)
    torch.testing.assert_close(graphed.state.tensors, eager.state.tensors, rtol=1e-4, atol=1e-5)
    assert graphed.techniques == [GRAPHS]


@pytest.mark.gpu
@pytest.mark.parametrize("sam", [0, 0.05])
def test_default_gpu_path_matches_eager_float32(build_gpu_trainer, sam):
    optimized = build_gpu_trainer({"runtime.precision": "auto", "optim.sam": sam})
    initial_techniques = list(optimized.techniques)
    expected = train_epochs(build_gpu_trainer({"runtime.compile": False, "optim.sam": sam}))
    assert train_epochs(optimized) == pytest.approx(expected, abs=0.05 * max(expected))
    assert optimized.techniques == initial_techniques and GRAPHS in initial_techniques


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_missing_classes_and_single_image_batch_give_finite_losses(prepare_settings, precision):
    npz = write_patterns(
        Path("rare.npz").resolve(), counts=(4, 2, 1, 1, 1)
    )  # A batch of 4 cannot contain all 5 classes.
    settings = prepare_settings({"data.root": str(npz)}) | {"optim.batch_size": 4, "runtime.precision": precision}
    trainer = build_trainer(npz, settings)
    assert all(map(math.isfinite, train_epochs(trainer, range(2))))
    assert all(torch.isfinite(tensor).all() for tensor in trainer.state.tensors.values())


def test_trains_on_digits(prepare_settings, tiny, cli):
    settings = prepare_settings({"data.name": "digits", "data.imbalance": "exp", "data.factor": 50})
    cli(tiny, *format_overrides(settings), "optim.epochs=1", "optim.batch_size=128", "--out", "run")
    assert len(load_result("run")["class_names"]) == 10
    assert math.isfinite(float(load_metric_rows("run")[0]["train_loss"]))


def test_learns_image_directory_and_predicts_new_images(prepare_settings, tiny, cli):
    rng = np.random.default_rng(0)
    for class_name, count, brightness in [("day", 16, 170), ("night", 8, 20)]:
        for split, image_count in [("train", count), ("test", 2), ("new", 1)]:
            directory = Path("new") if split == "new" else Path("photos", split, class_name)
            directory.mkdir(parents=True, exist_ok=True)
            for index in range(image_count):
                pixels = rng.integers(brightness, brightness + 64, (*rng.integers(10, 20, 2), 3), dtype=np.uint8)
                Image.fromarray(pixels).save(directory / f"{class_name}{index}.jpg")
    data = {"data.name": "folder", "data.root": "photos", "data.size": 8}
    settings = prepare_settings(data | {"optim.epochs": 6, "optim.batch_size": 8, "optim.lr": 0.01})
    cli(tiny, *format_overrides(settings), "--out", "run")
    _, *rows = csv.reader(io.StringIO(cli("predict", "run", "new").out))
    assert [(Path(path).stem, class_name) for path, class_name, _ in rows] == [("day0", "day"), ("night0", "night")]
