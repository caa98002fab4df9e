"""Models with a fixed input size."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import save_file

from longtail.engine.training.network import get_inference_batch_size
from longtail.models import create_model, find_model, load_weights, read_saved_size

pytestmark = pytest.mark.slow

timm = pytest.importorskip("timm")
FROM_SCRATCH = {"pretrained": False}


def create_meta_model(name, size):
    with torch.device("meta"):
        return create_model(name, 3, "linear", FROM_SCRATCH, size)


@pytest.mark.parametrize(
    ("name", "size", "expected_size"),
    [
        ("vit_small_patch14_dinov2.lvd142m", (112, 112), (112, 112)),
        ("vit_small_patch14_dinov2.lvd142m", None, (518, 518)),
        ("test_vit", (40, 100), (48, 112)),
        ("eva02_tiny_patch14_224", (64, 64), (70, 70)),
        ("swin_tiny_patch4_window7_224", (112, 112), (112, 112)),
        ("torchvision/vit_b_32", (100, 100), (128, 128)),
        ("mixer_s32_224", (64, 64), (224, 224)),  # Its weights cannot be resized.
    ],
)
def test_network_input_size(name, size, expected_size):
    model, shapes = create_meta_model(name, size), []
    model.body.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    model.body.forward = lambda images: images
    model.features(torch.zeros(1, 3, *(size or (32, 32))))
    assert shapes == [(1, 3, *expected_size)]


@pytest.mark.parametrize(
    ("name", "size", "batch_size"),
    [
        ("resnet32", None, 2000),
        ("test_resnet", None, 2000),
        ("vit_tiny_patch16_224", (32, 32), 2000),
        ("vit_tiny_patch16_224", (128, 128), 125),
        ("vit_tiny_patch16_224", None, 40),
        ("swin_tiny_patch4_window7_224", None, 40),
        ("vit_small_patch14_dinov2", None, 8),
    ],
)
def test_inference_batch_size_depends_on_network_input_size(name, size, batch_size):
    with torch.device("meta"):
        model = create_model(name, 3, "linear", {} if name == "resnet32" else FROM_SCRATCH, size)
    assert get_inference_batch_size(model, torch.device("cuda"), (32, 32)) == batch_size


def test_vit_without_saved_size_upsamples_to_native_size(tmp_path):
    body, head = timm.create_model("test_vit", num_classes=0).eval(), torch.nn.Linear(64, 3)
    save_file(torch.nn.ModuleDict({"body": body, "linear": head}).state_dict(), tmp_path / "model.safetensors")
    model = create_model("test_vit", 3, "linear", FROM_SCRATCH, read_saved_size(tmp_path)).eval()
    assert load_weights(model, tmp_path) == []
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(model(images), head(body(torch.nn.Upsample(160, mode="bilinear")(images))))


@pytest.mark.parametrize("name", ["test_vit", "test_vit_relpos"])  # The latter's shapes do not depend on the size.
def test_model_is_rebuilt_at_saved_size(tmp_path, name):
    trained = create_model(name, 3, "linear", FROM_SCRATCH, (48, 64)).eval()
    save_file(trained.state_dict(), tmp_path / "model.safetensors")
    model = create_model(name, 3, "linear", FROM_SCRATCH, read_saved_size(tmp_path)).eval()
    assert load_weights(model, tmp_path) == []
    images = torch.randn(2, 3, 48, 64)
    assert torch.equal(model(images), trained(images))


def test_weights_are_adapted_to_new_size(tmp_path):
    trained = find_model("test_vit")(3, "linear", pretrained=False)
    save_file(trained.state_dict(), tmp_path / "model.safetensors")
    model = create_model("test_vit", 3, "linear", FROM_SCRATCH, (64, 64))
    (message,) = load_weights(model, tmp_path)
    assert "another image size" in message
    grid = trained.body.pos_embed[:, 1:].mT.unflatten(2, (10, 10))
    expected = F.interpolate(grid, (4, 4), mode="bicubic", antialias=True).flatten(2).mT
    torch.testing.assert_close(model.body.pos_embed[:, 1:], expected)
    assert torch.equal(model.linear.weight, trained.linear.weight)
    assert model.built_for.tolist() == [64, 64]


def test_torchvision_vit_loads_pretrained_weights_at_custom_size(monkeypatch):
    def create_small_vit(name, image_size):
        return torchvision.models.VisionTransformer(image_size, 32, 1, num_heads=2, hidden_dim=8, mlp_dim=8)

    original = create_small_vit("vit_b_32", 224)
    monkeypatch.setattr(torchvision.models, "get_model", create_small_vit)
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: original.state_dict())
    model = create_model("torchvision/vit_b_32", 3, "linear", {"pretrained": True}, (64, 64))
    assert model(torch.randn(2, 3, 64, 64)).shape == (2, 3)
    # torchvision's interpolation preserves the class token and the corners of the grid.
    expected = original.encoder.pos_embedding[0, [0, 1, 7, 43, 49]]
    torch.testing.assert_close(model.body.encoder.pos_embedding[0], expected)
