"""The checks that detect a difference between an optimized backbone and the eager model."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from longtail.engine.acceleration.equivalence import EquivalenceError, verify_equivalence
from longtail.engine.acceleration.kernels.reference import verify_matches_reference
from longtail.models import CifarResNet
from longtail.models.resnet import Block


@pytest.mark.slow
def test_different_rounding_passes_but_different_activation_fails():
    torch.manual_seed(0)
    model, images = CifarResNet(20, 10), torch.randn(32, 3, 16, 16).bfloat16()
    autocast_features = torch.autocast("cpu", torch.bfloat16)(model.features)
    verify_equivalence(lambda x: model.features(x.float()), autocast_features, model, images)

    def compute_gelu_features(x):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(F, "relu", lambda x, inplace: F.gelu(x))
            return autocast_features(x)

    with pytest.raises(EquivalenceError, match="outputs"):
        verify_equivalence(compute_gelu_features, autocast_features, model, images)


def test_difference_is_detected_when_squared_outputs_overflow_float32():
    model, images = nn.Identity(), torch.full((2, 3), 1e25)
    with pytest.raises(EquivalenceError):
        verify_equivalence(lambda x: 2 * x, model, model, images)


def make_activation_edit(activation):
    def forward(self, x):
        return activation(self.bn2(self.conv2(activation(self.bn1(self.conv1(x))))) + self.skip(x))

    return lambda model, patch: patch.setattr(Block, "forward", forward)


# Each edit, and the message that must report it.
EDITS = {
    "gelu": (make_activation_edit(F.gelu), "outputs differ"),
    "leaky relu": (make_activation_edit(lambda x: F.leaky_relu(x, 0.001)), "outputs differ"),
    "clipped relu": (make_activation_edit(F.relu6), "outputs differ"),
    "dropout in a block": (make_activation_edit(lambda x: F.dropout(F.relu(x), 0.1)), "outputs differ"),
    "dropout module in a stage": (
        lambda model, patch: model.layer3.append(nn.Dropout(0.1)),
        r"layer3\.1 to be a residual block, got Dropout",
    ),
    "rare stochastic depth": (
        make_activation_edit(lambda x: F.relu(x) * (random.random() > 1e-9)),
        "draws random numbers",
    ),
    "read-only hook": (lambda model, patch: model.layer2.register_forward_hook(lambda *_: None), "has a hook"),
    "one norm in eval mode": (
        lambda model, patch: model.layer3[0].bn2.eval(),
        r"layer3\.0\.bn2\.training == model\.training, got False and True",
    ),
    "cumulative running statistics": (lambda model, patch: setattr(model.bn1, "momentum", None), "momentum=None"),
    "unused buffer": (
        lambda model, patch: model.layer1.register_buffer("ramp", torch.zeros(())),
        r"buffer layer1\.ramp",
    ),
    "reflection padding": (lambda model, patch: setattr(model.conv1, "padding_mode", "reflect"), "outputs differ"),
    "5x5 convolution": (
        lambda model, patch: setattr(model, "conv1", nn.Conv2d(3, 16, 5, padding=2, bias=False)),
        r"shape \(16, 3, 3, 3\), got \(16, 3, 5, 5\)",
    ),
}


@pytest.mark.parametrize("edit_name", EDITS)
def test_edited_model_does_not_match_kernel_reference(monkeypatch, edit_name):
    apply_edit, message = EDITS[edit_name]
    torch.manual_seed(0)
    model = CifarResNet(8, 10)
    apply_edit(model, monkeypatch)
    with pytest.raises(EquivalenceError, match=message):
        verify_matches_reference(model)


@pytest.mark.parametrize("shortcut", ["subsample", "average"])
@pytest.mark.parametrize("is_training", [True, False])
def test_shipped_model_matches_kernel_reference_and_remains_unchanged(shortcut, is_training):
    model = CifarResNet(8, 10, shortcut=shortcut).train(is_training)
    saved_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    verify_matches_reference(model)
    torch.testing.assert_close(model.state_dict(), saved_state, rtol=0, atol=0)
