"""Model names of the Hugging Face Hub. The client is offline, and reads a cache directory that the tests write."""

import json

import pytest
import torch
from safetensors.torch import save_file

from longtail.models import InputSpec, create_model, find_model, get_input_spec, normalize_model_name

pytestmark = pytest.mark.slow

timm = pytest.importorskip("timm")
huggingface_hub = pytest.importorskip("huggingface_hub")


@pytest.fixture(autouse=True)
def add_cached_repository(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def add_repository(repository, hub_config):
        directory, commit = tmp_path / f"models--{repository.replace('/', '--')}", "a" * 40
        (directory / "refs").mkdir(parents=True)
        (directory / "refs/main").write_text(commit)
        (snapshot := directory / "snapshots" / commit).mkdir(parents=True)
        (snapshot / "config.json").write_text(json.dumps(hub_config))
        return snapshot

    return add_repository


def test_timm_repository_needs_no_hub_request():
    name = "hf-hub:timm/resnet18.a1_in1k"
    assert get_input_spec(name, {"pretrained": True}) == InputSpec(
        224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.95, "bicubic"
    )
    assert find_model(name)(3, "linear", pretrained=False).linear.in_features == 512


def test_other_repository_provides_weights_arguments_and_normalization(add_cached_repository):
    original = timm.create_model("test_vit", depth=2, img_size=32, num_classes=5).eval()
    pretrained_config = original.pretrained_cfg | {
        "input_size": [3, 32, 32],
        "mean": [0.1] * 3,
        "std": [0.2] * 3,
        "num_classes": 5,
    }
    hub_config = {"architecture": "test_vit", "model_args": {"depth": 2}, "pretrained_cfg": pretrained_config}
    save_file(original.state_dict(), add_cached_repository("Lab/Tiny-ViT", hub_config) / "model.safetensors")

    name, images = normalize_model_name("HF-Hub:Lab/Tiny-ViT"), torch.randn(2, 3, 32, 32)
    assert name == "hf-hub:Lab/Tiny-ViT"
    assert get_input_spec(name, {"pretrained": True}) == InputSpec(32, (0.1,) * 3, (0.2,) * 3, 0.95, "bicubic")
    model = create_model(name, 3, "linear", {"pretrained": True}, (32, 32)).eval()
    assert torch.equal(original.head(model.features(images)), original(images))
    rebuilt = create_model(name, 3, "linear", {"pretrained": True}, (32, 32), download=False).eval()
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt(images), model(images))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("facebook/dinov2-small", "vit_small_patch14_dinov2.lvd142m"),
        ("hf-hub:facebook/dinov2-small", "not a timm model.*vit_small_patch14_dinov2.lvd142m"),
        ("facebook/dinov2-with-registers-base", "vit_base_patch14_reg4_dinov2"),
        ("openai/clip-vit-base-patch16", r"vit_base_patch16_clip_224\.openai"),
        ("facebook/convnext-tiny-224", r"is convnext_tiny\."),
        ("hf-hub:nobody/nothing", "Could not download config.json"),
        ("hf-hub:resnet18", "Use hf-hub:OWNER/NAME"),
        ("hf-hub:timm/resnet_18", "mean 'resnet18'"),
    ],
)
def test_unsupported_name_error_has_hint(add_cached_repository, name, message):
    add_cached_repository("facebook/dinov2-small", {"architectures": ["Dinov2Model"]})
    with pytest.raises(ValueError, match=message):
        find_model(name)
