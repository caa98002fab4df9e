"""End-to-end tests of the custom data examples on a GPU, from training to prediction."""

import csv
import io

import numpy as np
import pytest
from image_helpers import save_image
from run_helpers import CHECKOUT, interrupt_run, load_result

from longtail.analysis.trained import load_run

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
DEVICE = "cuda"


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """Two classes of bright and dark noise, which even a randomly initialized network can separate."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for class_name, count, brightness in ("day", 40, 170), ("night", 20, 20):
        for path in [f"new/{class_name}.png", *(f"photos/{class_name}/{index}.png" for index in range(count))]:
            save_image(tmp_path / path, rng.integers(brightness, brightness + 64, (32, 32, 3), dtype=np.uint8))


@pytest.mark.parametrize(
    ("config", "model"), [("folder", "test_vit"), ("folder_adapters", "test_vit"), ("folder_finetune", "test_resnet")]
)
def test_example_resumes_converges_and_matches_cpu_predictions(image_directory, cli, config, model):
    pytest.importorskip("timm")
    argv = [CHECKOUT / f"configs/examples/{config}.yaml", f"model.name={model}", "model.pretrained=false"]
    argv += ["data.size=32", "optim.epochs=10", "optim.batch_size=8", "optim.lr=0.01", "runtime.checkpoint_seconds=0"]
    argv += [f"runtime.device={DEVICE}", "--out", "run"]
    interrupt_run(cli, *argv, after=2)
    assert "Running without" not in cli(*argv).err
    result = load_result("run")
    assert result["environment"]["device"] == DEVICE and result["test"]["balanced_accuracy"] == 100

    assert "100.00" in cli("evaluate", "run").out
    cli("refit", "run", "crt")
    for run in "run", "run/refit/crt":
        _, *rows = csv.reader(io.StringIO(cli("predict", run, "new").out))
        assert [class_name for _, class_name, _ in rows] == ["day", "night"]

    images = np.random.default_rng(1).integers(0, 256, (4, 32, 32, 3), dtype=np.uint8)
    gpu_run, cpu_run = (
        load_run("run", {"runtime.device": name, "runtime.precision": "float32"}) for name in (DEVICE, "cpu")
    )
    np.testing.assert_allclose(gpu_run.probabilities(images), cpu_run.probabilities(images), atol=1e-3)
