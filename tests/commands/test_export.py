import json
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from torch import nn

from longtail.analysis.export import check_destination
from longtail.analysis.trained import TrainedRun, load_run
from longtail.commands.inference import run_export
from longtail.models import HEADS, MODELS, Classifier
from longtail.utils.errors import UserError
from longtail.utils.files import PACKAGE_ROOT


@pytest.fixture
def train_argv(tiny, monkeypatch):
    """The arguments that train a one-layer network, which exports much faster than a ResNet."""

    class SmallNet(Classifier):
        def __init__(self, num_classes, head="linear"):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(3, 6, 8), nn.Flatten())
            self.linear = HEADS[head](6, num_classes)

        def features(self, images):
            return self.body(images)

    monkeypatch.setitem(MODELS, "small", SmallNet)
    return tiny, "model.name=small", "optim.epochs=1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "refit"),
    [("sigmoid", None), ("ldam", "crt"), ("ldam", "lws"), ("ce", "threshold"), ("ce", "nearest_mean")],
)
def test_onnx_probabilities_match_predict(train_argv, cli, loss, refit):
    onnxruntime = pytest.importorskip("onnxruntime")
    cli(*train_argv, f"loss.name={loss}", "--out", "run")
    if refit:
        cli("refit", "run", refit)
    directory = f"run/refit/{refit}" if refit else "run"
    run_export([directory, "--onnx", "model.onnx"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, images = onnxruntime.InferenceSession("model.onnx", options), np.load("patterns.npz")["test_images"]
    for batch_size in (1, 7, 12):
        (actual,) = session.run(["probabilities"], {"images": images[:batch_size]})
        assert actual == pytest.approx(load_run(directory).probabilities(images[:batch_size]), abs=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == load_run(directory).class_names
    assert str(PACKAGE_ROOT).encode() not in Path("model.onnx").read_bytes()
    check_destination(Path("model.onnx"))


@pytest.mark.slow
def test_onnx_export_fails_on_a_mismatch_or_a_missing_dependency(train_argv, cli, monkeypatch):
    pytest.importorskip("onnxruntime")
    cli(*train_argv, "--out", "run")
    probabilities = TrainedRun.probabilities
    monkeypatch.setattr(TrainedRun, "probabilities", lambda *arguments: probabilities(*arguments) + 2e-4)
    with pytest.raises(UserError, match="was not written"):
        run_export(["run", "--onnx", "model.onnx"])
    assert not Path("model.onnx").exists()
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UserError, match="pip install onnx"):
        run_export(["run", "--onnx", "model.onnx"])


@pytest.mark.slow
def test_exported_features_reproduce_the_saved_predictions(train_argv, cli):
    cli(*train_argv, "data.holdout=0.34", "--out", "run")
    run_export(["run", "--features", "features"])
    arrays, weights = np.load("features"), load_file("run/model.safetensors")
    keys = [f"{split}_{name}" for split in ("train", "val", "test") for name in ("features", "logits", "labels")]
    assert set(arrays) == {"class_names", *keys}
    logits = arrays["test_features"] @ weights["linear.weight"].T + weights["linear.bias"]
    assert arrays["test_logits"] == pytest.approx(logits, abs=1e-5)
    predictions = load_file("run/predictions.safetensors")
    assert np.exp(logits) / np.exp(logits).sum(1, keepdims=True) == pytest.approx(
        predictions["test_probabilities"], abs=1e-4
    )
    assert np.array_equal(arrays["test_labels"], predictions["test_labels"])
    assert not Path("run/refit").exists()


@pytest.mark.slow
def test_only_an_unmodified_export_is_overwritten(train_argv, cli):
    cli(*train_argv, "--out", "run")
    for _ in range(2):
        run_export(["run", "--features", "exported.npz"])
    Path("edited.npz").write_bytes(Path("exported.npz").read_bytes().replace(b"test_logits", b"best_logits"))
    Path("empty").touch()
    Path("link").symlink_to("patterns.npz")
    for name in ("patterns.npz", "edited.npz", "empty", "link", "run/result.json"):
        original_content = Path(name).read_bytes()
        for option in ("--features", "--onnx"):
            with pytest.raises(UserError, match="not an unmodified longtail export"):
                run_export(["run", option, name])
        assert Path(name).read_bytes() == original_content


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "Pass --onnx"),
        (["--onnx", "a", "--features", "./a"], "same file"),
        (["--onnx", "missing/a"], "does not exist"),
        (["--onnx", "."], "exists and is not"),
    ],
)
def test_invalid_destination_is_rejected_before_loading_the_run(tiny, argv, message):
    with pytest.raises(UserError, match=message):
        run_export(["run", *argv])
