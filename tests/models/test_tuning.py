import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from longtail.models import CifarResNet, create_model, load_weights
from longtail.models.tuning import compute_adapter_width

pytestmark = pytest.mark.slow

timm = pytest.importorskip("timm")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def create_vit(monkeypatch):
    """Return a factory for timm's `test_vit`. It adds noise to all weights, so that none is exactly 0 or 1."""
    create = timm.create_model

    def make(tune="adapters", **arguments):
        monkeypatch.setattr(timm, "create_model", lambda *a, **k: create(*a, **k, depth=2, **arguments))
        model = create_model("test_vit", 20, "cosine", {"pretrained": False}, (48, 48), tune=tune)
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.05 * torch.randn_like(weight)
        return model

    return make


def get_trainable_parameters(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def compute_adapter_gradient(model, features):
    weights = [weight for name, weight in get_trainable_parameters(model).items() if "adapter" in name]
    return torch.cat([part.flatten() for part in torch.autograd.grad(features.float().sin().sum(), weights)])


def compute_reference_features(model, images):
    """Pass all tokens through timm's layers, and add each adapter in parallel to the MLP, as LIFT defines it."""
    body = model.body
    x = body.norm_pre(body._pos_embed(body.patch_embed(images)))
    for block in body.blocks:
        x, adapter = x + block.ls1(block.attn(block.norm1(x))), block.adapter
        x = x + block.ls2(block.mlp(block.norm2(x))) + adapter.scale * adapter.up(adapter.down(adapter.norm(x)).relu())
    return body.forward_head(body.norm(x))


def compute_bfloat16_features(model, images):
    with torch.autocast("cpu", torch.bfloat16):
        return model.features(images).float()


def compute_relative_error(actual, reference):
    return (actual - reference).norm() / reference.norm()


@pytest.mark.parametrize(
    "arguments",
    [
        {"global_pool": "token", "class_token": True, "init_values": 0.5},
        {"global_pool": "token", "class_token": True, "reg_tokens": 2, "qkv_bias": False, "init_values": None},
        {"global_pool": "avg", "qk_norm": True, "pre_norm": True},
        {"global_pool": "map", "class_token": False},
        {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU},
        {"patch_size": 1, "embed_dim": 8},  # enough tokens for the fused attention kernel
    ],
)
def test_adapters_match_reference_features_and_gradients(create_vit, arguments):
    model = create_vit(**arguments)
    images = torch.randn(1 if "patch_size" in arguments else 20, 3, 48, 48)
    reference = compute_reference_features(model, images)
    reference_gradient = compute_adapter_gradient(model, reference)
    for features, tolerance in ((model.features(images), 1e-4), (compute_bfloat16_features(model, images), 0.05)):
        assert compute_relative_error(features, reference) < tolerance
        assert compute_relative_error(compute_adapter_gradient(model, features), reference_gradient) < 2 * tolerance


@pytest.mark.parametrize(("classes", "width"), [(2, 1), (10, 1), (100, 4), (365, 8), (1000, 32), (8142, 256)])
def test_adapter_width_follows_lift(classes, width):
    assert compute_adapter_width(classes, 12) == width


@pytest.mark.parametrize(
    ("name", "scale"), [("vit_small_patch14_dinov2", 0.1), ("vit_tiny_patch16_224", 1), ("test_vit", 0.1)]
)
def test_initial_scale_depends_on_weights_tag(name, scale):
    model = create_model(name, 100, "cosine", {"pretrained": False}, (28, 28), tune="adapters")
    assert all(block.adapter.scale.item() == pytest.approx(scale) for block in model.body.blocks)


def test_new_adapters_preserve_outputs_and_trained_adapters_load(create_vit, tmp_path):
    base_model, file, images = create_vit("all").eval(), tmp_path / "model.safetensors", torch.randn(2, 3, 48, 48)
    save_file(base_model.state_dict(), file)
    model = create_model("test_vit", 20, "cosine", {"pretrained": False}, (48, 48), tune="adapters")
    assert load_weights(model, file) == []
    torch.testing.assert_close(model(images), base_model(images))
    assert set(get_trainable_parameters(model)) == set(model.state_dict()) - set(base_model.state_dict()) | {
        "linear.weight"
    }

    trained = create_vit()
    save_file(trained.state_dict(), file)
    assert load_weights(model, file) == []
    assert torch.equal(model(images), trained(images))
    with pytest.raises(ValueError, match=r"model\.tune=adapters"):
        load_weights(base_model, file)


@pytest.mark.parametrize("edit", ["load", "hook", "swap", "unfreeze"])
def test_fast_path_reflects_model_changes(create_vit, edit):
    model, images = create_vit(init_values=1.0), torch.randn(2, 3, 48, 48)
    with torch.inference_mode():
        before = compute_bfloat16_features(model, images)
    assert compute_adapter_gradient(model, compute_bfloat16_features(model, images)).any()
    mlp = model.body.blocks[0].mlp
    if edit == "load":
        mlp.fc2.load_state_dict({"weight": -mlp.fc2.weight}, strict=False)
    elif edit == "hook":
        mlp.fc1.register_forward_hook(lambda layer, inputs, output: -output)
    elif edit == "swap":
        mlp.fc2 = nn.Sequential(mlp.fc2, nn.ReLU())
    else:
        (gradient,) = torch.autograd.grad(
            compute_bfloat16_features(model.requires_grad_(), images).sin().sum(), mlp.fc1.weight
        )
        assert gradient.any()
        return
    assert (
        compute_relative_error(compute_bfloat16_features(model, images), compute_reference_features(model, images))
        < 0.02
    )
    assert compute_relative_error(before, compute_reference_features(model, images)) > 0.1


@pytest.mark.parametrize("name", ["resnet20", "test_resnet", "test_vit"])
def test_tune_head_updates_only_the_head(name):
    options = {} if name == "resnet20" else {"pretrained": False}
    base_model = create_model(name, 3, "linear", options, (32, 32))
    original = create_model(name, 3, "linear", options, (32, 32), tune="head")
    model, before = copy.deepcopy(original), copy.deepcopy(original.state_dict())
    assert type(model) is type(base_model)
    assert list(before) == list(base_model.state_dict())

    original.eval()
    nn.Sequential(model).eval().train()
    assert model.linear.training
    assert not original.linear.training
    F.cross_entropy(model(torch.randn(4, 3, 32, 32)), torch.tensor([0, 1, 2, 0])).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    changed = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert changed == {"linear.weight", "linear.bias"}


def test_tune_mode_does_not_modify_the_class():
    create_model("resnet20", 3, "linear", {}, None, tune="head")
    assert CifarResNet(8, 3).train().bn1.training


@pytest.mark.parametrize("name", ["resnet20", "test_resnet", "test_vit_relpos", "torchvision/shufflenet_v2_x0_5"])
def test_adapters_reject_unsupported_models(name):
    with pytest.raises(ValueError, match=f"{name} is not one"):
        create_model(name, 3, "linear", {} if name == "resnet20" else {"pretrained": False}, None, tune="adapters")


@pytest.mark.parametrize(("tune", "mode"), [("all", "bilinear"), ("head", "bicubic"), ("adapters", "bicubic")])
def test_frozen_transformer_upsamples_with_bicubic(create_vit, tune, mode):
    model, images = create_vit(tune).eval(), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(model.features(images), model.features(F.interpolate(images, 48, mode=mode)))
