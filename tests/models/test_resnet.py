import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

from longtail.models import CifarResNet, CosineHead, InputSpec, find_model, get_input_spec

both_shortcuts = pytest.mark.parametrize("shortcut", ["subsample", "average"])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def compute_reference_features(state, images, shortcut):
    """Compute ResNet-20's training-mode features from a state dict with the keys of published checkpoints."""

    def apply_conv_bn(x, prefix, number, stride=1):
        x = F.conv2d(x, state[f"{prefix}conv{number}.weight"], stride=stride, padding=1)
        x = (x - x.mean((0, 2, 3), keepdim=True)) / (x.var((0, 2, 3), keepdim=True, correction=0) + 1e-5).sqrt()
        return x * state[f"{prefix}bn{number}.weight"][:, None, None] + state[f"{prefix}bn{number}.bias"][:, None, None]

    x = apply_conv_bn(images, "", 1).relu()
    for stage, block in np.ndindex(3, 3):
        prefix, downsamples = f"layer{stage + 1}.{block}.", stage > 0 and block == 0
        out = apply_conv_bn(apply_conv_bn(x, prefix, 1, 2 if downsamples else 1).relu(), prefix, 2)
        if downsamples:
            window = 2 if shortcut == "average" else 1
            padding = x.shape[1] // 2
            for i, j in np.ndindex(out.shape[2:]):
                out[:, padding:-padding, i, j] += x[:, :, 2 * i : 2 * i + window, 2 * j : 2 * j + window].mean((2, 3))
        x = (out if downsamples else out + x).relu()
    return x.mean((2, 3))


@both_shortcuts
@pytest.mark.parametrize("size", [(8, 8), (7, 10), (1, 1)])
def test_resnet_matches_reference_at_any_size(shortcut, size):
    model = find_model("resnet20")(4, "linear", shortcut=shortcut).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    images, state = torch.randn(5, 3, *size, dtype=torch.float64), model.state_dict()
    expected = compute_reference_features(state, images, shortcut) @ state["linear.weight"].T + state["linear.bias"]
    torch.testing.assert_close(model(images), expected)


@pytest.mark.parametrize(
    ("name", "classes", "head", "parameters"),
    [
        ("resnet32", 10, "linear", 464_154),
        ("resnet32", 10, "cosine", 464_144),
        ("resnet32", 100, "linear", 470_004),
        ("ResNet32", 100, "cosine", 469_904),
        ("resnet20", 10, "linear", 269_722),
        ("resnet44", 10, "linear", 658_586),
        ("resnet56", 10, "linear", 853_018),
        ("resnet110", 10, "linear", 1_727_962),
    ],
)
def test_parameter_counts(name, classes, head, parameters):
    assert sum(parameter.numel() for parameter in find_model(name)(classes, head).parameters()) == parameters
    assert get_input_spec(name, {}) == InputSpec(32, None, None)


def test_default_initialization_is_kaiming_normal():
    model = CifarResNet(20, 100)
    for weight, fan_in in [(model.layer3[0].conv1.weight, 32 * 9), (model.linear.weight, 64)]:
        assert weight.std().item() == pytest.approx(math.sqrt(2 / fan_in), rel=0.03)
        assert weight.abs().max() > 3 * weight.std()
    assert 0.1 < model.linear.bias.abs().max() <= 1 / 8


def test_glorot_initialization_is_uniform_with_zero_bias():
    model = CifarResNet(20, 100, init="glorot")
    for weight, fans in [(model.layer3[0].conv1.weight, (32 + 64) * 9), (model.linear.weight, 64 + 100)]:
        assert weight.abs().max().item() == pytest.approx(math.sqrt(6 / fans), rel=0.01)
    assert not model.linear.bias.any()


@pytest.mark.parametrize("init", ["kaiming", "glorot"])
def test_cosine_head_is_initialized_with_unit_columns(init):
    state = CifarResNet(20, 10, "cosine", init=init).linear.state_dict()
    assert {name: tensor.shape for name, tensor in state.items()} == {"weight": (64, 10)}
    torch.testing.assert_close(state["weight"].norm(dim=0), torch.ones(10))


def test_cosine_head_matches_reference_outputs_and_gradients():
    head = CosineHead(64, 10)
    nn.init.normal_(head.weight)
    features = (torch.randn(4, 64) * torch.tensor([[1e-4], [1], [30], [1e4]])).requires_grad_()
    actual, expected = head(features), F.normalize(features, dim=1) @ F.normalize(head.weight, dim=0)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(z.square().sum(), [features, head.weight]) for z in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


def test_cosine_head_has_finite_gradients_for_zero_features():
    head, features = CosineHead(64, 10), torch.zeros(1, 64, requires_grad=True)
    outputs = head(features)
    outputs.sum().backward()
    assert not outputs.any()
    assert features.grad.isfinite().all() and head.weight.grad.isfinite().all()


@both_shortcuts
@pytest.mark.parametrize("side", [8, 5])
def test_shortcuts_keep_channels_last(shortcut, side):
    block = CifarResNet(20, 2, shortcut=shortcut).layer2[0].to(memory_format=torch.channels_last)
    x = torch.randn(2, 16, side, side).contiguous(memory_format=torch.channels_last)
    skipped = block.skip(x.requires_grad_())
    for tensor in (skipped, *torch.autograd.grad(skipped, x, skipped), block(x)):
        assert tensor.is_contiguous(memory_format=torch.channels_last)


@both_shortcuts
def test_resnet_can_be_traced(shortcut):
    model, images = CifarResNet(8, 3, "cosine", shortcut=shortcut).eval(), torch.randn(2, 3, 5, 5)
    torch.testing.assert_close(fx.symbolic_trace(model)(images), model(images))


def test_batch_of_one_small_image_trains():
    model = CifarResNet(8, 3)
    model(torch.randn(1, 3, 4, 4)).sum().backward()
    assert model.conv1.weight.grad.isfinite().all() and model.conv1.weight.grad.any()
    assert all(module.training for module in model.modules())
    # Only the last stage has a 1×1 feature map, and it updates its statistics again with the next batch.
    first, last = model.bn1, model.layer3[0].bn2
    assert (first.num_batches_tracked, last.num_batches_tracked) == (1, 0)
    model(torch.randn(2, 3, 4, 4))
    assert (first.num_batches_tracked, last.num_batches_tracked) == (2, 1)


def test_invalid_depth_is_rejected():
    with pytest.raises(ValueError, match="got 30"):
        CifarResNet(30, 10)
