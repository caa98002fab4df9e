"""Accelerated training against eager training on a GPU. 40 images in batches of 16 leave a partial last batch."""

import numpy as np
import pytest
import torch
from training_helpers import build_trainer, predict_labels, train_epochs, write_patterns

from longtail.engine.acceleration.accelerator import COMPILE, GRAPHS, KERNELS
from longtail.engine.runs.checkpoint import Checkpoint, EpochRecord
from longtail.losses import LOSSES, CrossEntropyLoss
from longtail.storage.result import read_result

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

DRW = {"runtime.device": "cuda", "schedule": {"name": "drw", "start": 2}, "optim.lr": 0.002}
DETERMINISTIC = DRW | {"runtime.deterministic": True}
BFLOAT16 = DRW | {"runtime.precision": "bfloat16"}
EAGER = {"runtime.compile": False}
requires_bfloat16 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="the kernels require bfloat16"
)


@pytest.fixture
def npz(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        yield write_patterns(tmp_path / "data.npz", counts=(25, 11, 4), side=32)
    torch.use_deterministic_algorithms(False)


def assert_same_state(actual_trainer, expected_trainer):
    torch.testing.assert_close(actual_trainer.state.tensors, expected_trainer.state.tensors, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"loss.name": name} for name in LOSSES]
    + [{"mix.name": "mixup", "optim.ema": 0.9}, {"loss": {"name": "cb", "form": "focal"}, "optim.warmup_by": "step"}]
    + [{"runtime.precision": "float16"}],
    ids=str,
)
def test_graphs_match_eager_training_before_and_after_reweighting(npz, settings):
    graphed = build_trainer(npz, DETERMINISTIC | settings)
    eager = build_trainer(npz, DETERMINISTIC | settings | EAGER)
    assert train_epochs(graphed) == pytest.approx(train_epochs(eager), rel=1e-5)
    assert_same_state(graphed, eager)
    np.testing.assert_array_equal(predict_labels(graphed, 4)["test"], predict_labels(eager, 4)["test"])
    assert (graphed.techniques, eager.techniques) == ([GRAPHS], [])


@requires_bfloat16
@pytest.mark.parametrize("loss", LOSSES)
def test_kernels_and_graphs_approximate_eager_float32(npz, loss):
    accelerated = build_trainer(npz, BFLOAT16 | {"loss.name": loss})
    eager = build_trainer(npz, DRW | EAGER | {"loss.name": loss})
    expected = train_epochs(eager)
    assert train_epochs(accelerated) == pytest.approx(expected, abs=0.05 * max(expected))
    predict_labels(accelerated, 4)
    assert accelerated.techniques == [KERNELS, GRAPHS]


def test_compiled_backbone_approximates_eager_training(npz):
    compiled, eager = build_trainer(npz, DRW | {"runtime.compile": True}), build_trainer(npz, DRW | EAGER)
    assert train_epochs(compiled) == pytest.approx(train_epochs(eager), rel=5e-3)
    assert compiled.techniques == [COMPILE, GRAPHS]


def test_graphs_resume_from_checkpoint(npz, tmp_path):
    uninterrupted, interrupted, resumed = (build_trainer(npz, DETERMINISTIC | {"loss.name": "ldam"}) for _ in range(3))
    expected = train_epochs(uninterrupted)
    train_epochs(interrupted, [0])
    history = [EpochRecord({}, np.zeros(3), np.zeros(3), 0.0)]
    Checkpoint(interrupted.state.tensors, history, {}).save(tmp_path / "saved")
    resumed.state.restore(Checkpoint.load(tmp_path / "saved").state)
    assert train_epochs(resumed, [1, 2, 3]) == pytest.approx(expected[1:], rel=1e-5)
    assert_same_state(resumed, uninterrupted)


class SynchronizingLoss(CrossEntropyLoss):
    def per_image(self, outputs, labels):
        return super().per_image(outputs, labels) * (1 + labels.max().item())


class CountingLoss(CrossEntropyLoss):
    steps = 0

    def per_image(self, outputs, labels):
        self.steps += 1
        return super().per_image(outputs, labels) * (1 + self.steps / 1000)


@pytest.mark.parametrize(("loss", "reason"), [(SynchronizingLoss, "synchroniz"), (CountingLoss, "loss.steps")])
def test_uncapturable_loss_trains_without_graphs(npz, monkeypatch, capsys, loss, reason):
    monkeypatch.setitem(LOSSES, "ce", loss)
    trainer = build_trainer(npz, DETERMINISTIC)
    losses = train_epochs(trainer)
    assert losses == pytest.approx(train_epochs(build_trainer(npz, DETERMINISTIC | EAGER)), rel=1e-5)
    assert trainer.techniques == []
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("method", ["plain", "glmc"])  # GLMC draws random numbers inside its graphs
def test_concurrent_runs_equal_sequential_runs(npz, tiny, cli, method):
    argv = tiny, f"data.root={npz}", "runtime.device=cuda", "runtime.deterministic=true", "grid.seed=[0,1,2]"
    argv += f"method.name={method}", "optim.batch_size=4"
    weights = []
    for stream_count in "1", "3":
        cli(*argv, "--out", stream_count, "--per-gpu", stream_count)
        paths = sorted(tiny.parent.glob(f"{stream_count}/*/seed*/model.safetensors"))
        assert [read_result(path.parent)["environment"]["acceleration"] for path in paths] == [[GRAPHS]] * 3
        weights.append([path.read_bytes() for path in paths])
    assert weights[0] == weights[1]
