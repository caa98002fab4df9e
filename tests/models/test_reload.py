"""A saved model must be rebuilt, without a download, as the network that was trained."""

import csv
import io

import pytest
import torch
import torchvision
from PIL import Image
from run_helpers import interrupt_run, load_result
from safetensors.torch import save_file

from longtail.analysis.trained import load_run
from longtail.models import create_model, load_weights, read_saved_size
from longtail.models.batch_norm import list_batch_norms

pytestmark = pytest.mark.slow

# The smallest member of each supported family.
TORCHVISION_NAMES = [
    "alexnet",
    "convnext_tiny",
    "densenet121",
    "efficientnet_b0",
    "maxvit_t",
    "mnasnet0_5",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "regnet_y_400mf",
    "resnet18",
    "shufflenet_v2_x0_5",
    "swin_t",
    "vgg11_bn",
    "vit_b_32",
]
TIMM_NAMES = [
    "fbnetc_100",  # The batch norm epsilon depends on `pretrained`.
    "test_byobnet",
    "test_convnext",
    "test_efficientnet_gn",
    "test_nfnet",
    "test_resnet",
    "test_vit",
    "tf_mobilenetv3_small_minimal_100",  # TensorFlow's padding and epsilon
]


def reject_download(*args, **kwargs):
    raise AssertionError("Rebuilding a model must not download weights.")


def mock_timm_download(monkeypatch, name):
    """Serve random weights as the pretrained weights of `name`, and return timm's builder module."""
    timm = pytest.importorskip("timm")
    state = timm.create_model(name).state_dict()
    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", lambda *_, **__: dict(state))
    return timm.models._builder


def list_batch_norm_epsilons(model):
    return [layer.eps for layer in list_batch_norms(model)]


def assert_reloads_to_same_logits(name, model, directory):
    images = torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        # With the initial running statistics, the features of a deep random network vanish.
        if batch_norms := list_batch_norms(model):
            for layer in batch_norms:
                layer.momentum = 1.0
            model(images)
        weights_file = directory / "model.safetensors"
        save_file(model.state_dict(), weights_file)
        reloaded = create_model(name, 3, "linear", {"pretrained": True}, read_saved_size(directory), download=False)
        assert load_weights(reloaded, directory) == []
        weights_file.unlink()  # VGG's file is 500 MB.
        logits = model.eval()(images)
        assert not torch.equal(logits[0], logits[1])
        assert torch.equal(reloaded.eval()(images), logits)
    assert list_batch_norm_epsilons(reloaded) == list_batch_norm_epsilons(model)


def test_every_torchvision_family_is_listed():
    def get_family(name):
        return torchvision.models.get_model_builder(name).__module__.rpartition(".")[2]

    families = set(map(get_family, torchvision.models.list_models(torchvision.models)))
    assert families - set(map(get_family, TORCHVISION_NAMES)) == {"googlenet", "inception", "squeezenet"}


@pytest.mark.parametrize("name", TORCHVISION_NAMES)
def test_torchvision_model_reloads_to_same_logits(name, monkeypatch, tmp_path):
    weights_class = torchvision.models.WeightsEnum
    monkeypatch.setattr(
        weights_class, "get_state_dict", lambda *_, **__: torchvision.models.get_model(name).state_dict()
    )
    model = create_model(f"torchvision/{name}", 3, "linear", {"pretrained": True}, (64, 64))
    monkeypatch.setattr(weights_class, "get_state_dict", reject_download)
    assert_reloads_to_same_logits(f"torchvision/{name}", model, tmp_path)


@pytest.mark.parametrize("name", TIMM_NAMES)
def test_timm_model_reloads_to_same_logits(name, monkeypatch, tmp_path):
    builder = mock_timm_download(monkeypatch, name)
    load_pretrained = builder.load_pretrained
    model = create_model(name, 3, "linear", {"pretrained": True}, (64, 64))
    monkeypatch.setattr(builder, "load_state_dict_from_hf", reject_download)
    assert_reloads_to_same_logits(name, model, tmp_path)
    assert builder.load_pretrained is load_pretrained


@pytest.mark.parametrize("download", [False, True])
@pytest.mark.parametrize(
    ("options", "epsilon"), [({"pretrained": True}, 1e-3), ({"pretrained": False}, 1e-5), ({}, 1e-3)]
)
def test_architecture_follows_pretrained_and_not_download(monkeypatch, options, epsilon, download):
    builder = mock_timm_download(monkeypatch, "fbnetc_100")
    if not download:
        monkeypatch.setattr(builder, "load_state_dict_from_hf", reject_download)
    model = create_model("fbnetc_100", 3, "linear", options, None, download)
    assert set(list_batch_norm_epsilons(model)) == {epsilon}


def test_pretrained_run_is_loaded_with_training_architecture(tiny, cli, monkeypatch):
    builder = mock_timm_download(monkeypatch, "fbnetc_100")
    cli(tiny, "model.name=fbnetc_100", "optim.epochs=1", "--out", "run")
    expected_model = create_model(
        "fbnetc_100", len(load_result("run")["class_names"]), "linear", {"pretrained": True}, None
    )
    load_weights(expected_model, "run")
    monkeypatch.setattr(builder, "load_state_dict_from_hf", reject_download)
    run = load_run("run", {"runtime.device": "cpu"})

    images = torch.randint(256, (4, *run.size, 3), dtype=torch.uint8)
    mean, std = (torch.tensor(run.result["input"][key]) for key in ("mean", "std"))
    with torch.no_grad():
        expected = expected_model.eval().features(((images / 255 - mean) / std).permute(0, 3, 1, 2))
        torch.testing.assert_close(run.network.features(images), expected, rtol=1e-3, atol=1e-4 * expected.abs().max())


def test_mnasnet_resumes_and_predicts(tiny, cli):
    """MNASNet's `load_state_dict` requires the module versions in the state dict's `_metadata`."""
    model_overrides = ["model.name=torchvision/mnasnet0_5", "model.pretrained=false"]
    argv = [tiny, *model_overrides, "optim.epochs=2", "runtime.checkpoint_seconds=0", "--out", "run"]
    interrupt_run(cli, *argv, after=1)
    cli(*argv)
    Image.new("RGB", (8, 8)).save("image.png")
    _header, row = csv.reader(io.StringIO(cli("predict", "run", "image.png").out))
    assert row[0].endswith("image.png")
