import json
import sys

import pytest
import torch
import torchvision
from run_helpers import CHECKOUT, load_result
from safetensors.torch import save_file

from longtail.models import (
    InputSpec,
    create_model,
    find_model,
    get_input_spec,
    is_deprecated_timm_name,
    is_pretrained,
    load_weights,
)

pytestmark = pytest.mark.slow

IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SMALL_MODEL = "shufflenet_v2_x0_5"


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


def raise_connection_error(*args, **kwargs):
    raise ConnectionError("no route\nto host")


def test_pretrained_torchvision_weights_load_and_model_rebuilds_offline(monkeypatch):
    original, images = torchvision.models.get_model(SMALL_MODEL), torch.randn(2, 3, 32, 32)
    original(images)  # Update the running statistics.
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: original.state_dict())
    model = find_model(f"torchvision/{SMALL_MODEL}")(3, "cosine").eval()
    assert torch.equal(original.fc(model.features(images)), original.eval()(images))

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", raise_connection_error)
    rebuilt = find_model(f"torchvision/{SMALL_MODEL}")(3, "cosine", pretrained=False).eval()
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt(images), model(images))


def test_failed_download_suggests_alternatives(monkeypatch):
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", raise_connection_error)
    with pytest.raises(OSError, match=r"no route\n.*model\.pretrained=false"):
        find_model(f"torchvision/{SMALL_MODEL}")(3, "linear")


@pytest.mark.parametrize("head", ["linear", "cosine"])
@pytest.mark.parametrize("name", ["torchvision/mobilenet_v3_small", "timm/mobilenetv3_small_050", "test_vit"])
def test_single_small_image_trains_with_either_head(timm, name, head):
    model = find_model(name)(3, head, pretrained=False)
    outputs = model(torch.randn(1, 3, 16, 16))
    outputs.sum().backward()
    assert outputs.shape == (1, 3)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_library_checkpoint_loads(timm, tmp_path):
    original, images = timm.create_model("test_resnet", num_classes=3).eval(), torch.randn(2, 3, 32, 32)
    torch.save(original.state_dict(), tmp_path / "library.pth")
    model = find_model("test_resnet")(3, "linear", pretrained=False).eval()
    assert load_weights(model, tmp_path / "library.pth") == []
    assert torch.equal(model(images), original(images))


@pytest.mark.parametrize("frozen", [False, True])
def test_freeze_batch_norm_keeps_running_statistics(frozen):
    model = find_model(f"torchvision/{SMALL_MODEL}")(3, "linear", pretrained=False, freeze_batch_norm=frozen)
    model(torch.randn(2, 3, 32, 32))
    model.eval().train()(torch.randn(2, 3, 32, 32))
    assert model.training
    assert any(tensor.any() for name, tensor in model.named_buffers() if name.endswith("running_mean")) != frozen


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("resnet18.a1_in1k", InputSpec(224, *IMAGENET_MEAN_STD)),
        ("TIMM/resnet18.a1_in1k", InputSpec(224, *IMAGENET_MEAN_STD)),
        ("timm/vit_base_patch16_384", InputSpec(384, (0.5,) * 3, (0.5,) * 3)),
        ("xception", InputSpec(299, (0.5,) * 3, (0.5,) * 3)),  # a deprecated timm name
        ("torchvision/efficientnet_b3", InputSpec(300, *IMAGENET_MEAN_STD)),
        ("torchvision/vit_b_16.IMAGENET1K_SWAG_E2E_V1", InputSpec(384, *IMAGENET_MEAN_STD)),
    ],
)
def test_input_spec_matches_pretrained_weights(timm, name, spec):
    assert get_input_spec(name, {"pretrained": True})[:3] == spec[:3]
    assert get_input_spec(name, {"pretrained": False}) == InputSpec(spec.size, None, None)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet_32", "Did you mean 'resnet32'"),
        ("torchvison/resnet18", "mean 'torchvision'"),
        ("torchvision/resnet_18", "mean 'resnet18'"),
        ("torchvision/resnet18.v1", "imagenet1k_v1"),
        ("torchvision/googlenet", "timm"),
        ("timm/resnet_18", "mean 'resnet18'"),
        ("resnet18.a1_in1", "mean 'resnet18.a1_in1k'"),
    ],
)
def test_unknown_name_suggests_closest_match(timm, name, message):
    with pytest.raises(ValueError, match=message):
        find_model(name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("xception", True),
        ("timm/xception", True),
        ("legacy_xception", False),
        ("torchvision/resnet18", False),
        ("ResNet32", False),
    ],
)
def test_is_deprecated_timm_name(timm, name, expected):
    assert is_deprecated_timm_name(name) is expected


@pytest.mark.parametrize("name", ["timm/resnet18", "resnet18.a1_in1k", "resnet18"])
def test_missing_timm_error_has_install_command(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises((ImportError, ValueError), match="pip install timm"):
        find_model(name)


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "test_vit.r160_in1k"])
def test_weights_file_gives_same_initialization_as_download(timm, monkeypatch, tmp_path, name):
    state, file = timm.create_model(name).state_dict(), str(tmp_path / "model.safetensors")
    save_file(state, file)
    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", lambda *_, **__: dict(state))
    torch.manual_seed(0)
    downloaded = create_model(name, 3, "cosine", {"pretrained": True}, (64, 64))
    torch.manual_seed(0)
    from_file = create_model(name, 3, "cosine", {"pretrained": False}, (64, 64))
    load_weights(from_file, file)
    torch.testing.assert_close(from_file.state_dict(), downloaded.state_dict(), rtol=0, atol=0)
    assert is_pretrained(name, {"pretrained": False}, file)
    assert get_input_spec(name, {"pretrained": False}, file) == get_input_spec(name, {"pretrained": True})
    assert not is_pretrained("resnet32", {}, file)


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("file_name", ["", "model.safetensors"])
def test_init_from_run_keeps_recorded_normalization(timm, tmp_path, file_name, pretrained):
    save_file(find_model("test_resnet")(3, "linear", pretrained=False).state_dict(), tmp_path / "model.safetensors")
    result = load_result(next(CHECKOUT.glob("results/runs/*/seed0")))
    input_record = {"size": [32, 32], "mean": [0.1] * 3, "std": [0.2] * 3}
    input_record["crop"] = {"share": 0.9, "interpolation": "lanczos"}
    (tmp_path / "result.json").write_text(json.dumps(result | {"input": input_record}))
    arguments = "test_resnet", {"pretrained": pretrained}, str(tmp_path / file_name)
    assert get_input_spec(*arguments) == InputSpec(160, (0.1,) * 3, (0.2,) * 3, 0.9, "lanczos")
    assert is_pretrained(*arguments) == pretrained


@pytest.mark.parametrize(("name", "size"), [("deit_tiny_distilled_patch16_224", (224, 224)), ("levit_128s", None)])
def test_two_head_checkpoint_loads_backbone_only(timm, tmp_path, name, size):
    original, images = timm.create_model(name, num_classes=3).eval(), torch.randn(1, 3, 224, 224)
    torch.save(original.state_dict(), tmp_path / "library.pth")
    model = create_model(name, 3, "linear", {"pretrained": False}, size).eval()
    (message,) = load_weights(model, tmp_path / "library.pth")
    assert "Initializing a new head" in message
    features = original.forward_head(original.forward_features(images), pre_logits=True)
    torch.testing.assert_close(model.features(images), features)


def test_library_network_may_have_submodule_named_body(timm):
    with torch.device("meta"):
        model, state = find_model("tresnet_m")(1000, pretrained=False), timm.create_model("tresnet_m").state_dict()
    assert model.convert_state_dict(state).keys() == model.state_dict().keys()
