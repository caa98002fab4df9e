"""The optimizer and the loss scaler, compared with `torch.optim` and `torch.amp.GradScaler`."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from training_helpers import build_trainer, get_first_views, write_patterns

from longtail.engine.training import optim
from longtail.engine.training.optim import LossScaler
from longtail.methods import METHODS, ParameterGroup
from longtail.methods.plain import Plain

CPU = torch.device("cpu")


class SeparateHeadGroup(Plain):
    def parameter_groups(self):
        head_group = ParameterGroup(self.network.model.linear.parameters(), lr_factor=3, weight_decay=0)
        return [*super().parameter_groups(), head_group]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "build_reference"),
    [
        ({}, lambda groups: torch.optim.SGD(groups, momentum=0.9)),
        ({"nesterov": True}, lambda groups: torch.optim.SGD(groups, momentum=0.9, nesterov=True)),
        ({"name": "adamw", "beta2": 0.9}, lambda groups: torch.optim.AdamW(groups, betas=(0.9, 0.9))),
    ],
    ids=["sgd", "nesterov", "adamw"],
)
def test_parameter_groups_match_torch_optim(tmp_path, monkeypatch, settings, build_reference):
    monkeypatch.setitem(METHODS, "plain", SeparateHeadGroup)
    trainer = build_trainer(write_patterns(tmp_path / "data.npz"), {"optim": settings | {"weight_decay": 0.3}})
    (batch,) = get_first_views(trainer)
    reference_model = copy.deepcopy(trainer.model)
    backbone = [parameter for name, parameter in reference_model.named_parameters() if not name.startswith("linear.")]
    reference_optimizer = build_reference(
        [
            {"params": backbone, "lr": 0.01, "weight_decay": 0.3},
            {"params": reference_model.linear.parameters(), "lr": 0.03, "weight_decay": 0},
        ]
    )
    trainer.optimizer.set_lr(0.01)
    for _ in range(3):
        # Both get the same gradients, since AdamW would amplify any rounding difference.
        trainer.optimizer.zero_grad()
        F.cross_entropy(trainer.network(batch.images), batch.labels).backward()
        for actual, reference in zip(trainer.model.parameters(), reference_model.parameters(), strict=True):
            reference.grad = actual.grad.clone()
        trainer.optimizer.step()
        reference_optimizer.step()
    torch.testing.assert_close(list(trainer.model.parameters()), list(reference_model.parameters()))


@pytest.mark.parametrize("initial_scale", [2.0**16, 2.0**127])
def test_loss_scaler_matches_grad_scaler_exactly(monkeypatch, initial_scale):
    monkeypatch.setattr(optim, "INITIAL_LOSS_SCALE", initial_scale)
    monkeypatch.setattr(optim, "LOSS_SCALE_GROWTH_INTERVAL", 2)
    scaler = LossScaler(CPU)
    reference_scaler = torch.amp.GradScaler("cpu", init_scale=initial_scale, growth_interval=2)
    parameter, reference_parameter = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    reference_optimizer = SimpleNamespace(param_groups=[{"params": [reference_parameter]}])
    for value in [1, 2, 3, torch.inf, 4, torch.nan, -torch.inf, 5, 6, 7, 8, 3e38]:
        assert reference_scaler.scale(torch.ones(())) == scaler.scale
        parameter.grad, reference_parameter.grad = torch.tensor([0.3, value]), torch.tensor([0.3, value])
        scaler.unscale([parameter], zero_non_finite=False)
        reference_scaler.unscale_(reference_optimizer)
        torch.testing.assert_close(parameter.grad, reference_parameter.grad, rtol=0, atol=0, equal_nan=True)
        scaler.update()
        reference_scaler.update()
        assert scaler.growth_tracker == reference_scaler.state_dict()["_growth_tracker"]


@pytest.mark.slow
def test_loss_scaler_does_not_synchronize():
    with FakeTensorMode():  # fake tensors have no values, so reading one raises
        scaler, parameter = LossScaler(CPU), nn.Parameter(torch.zeros(2))
        parameter.grad = torch.ones(2)
        scaler.unscale([parameter], zero_non_finite=True)
        scaler.update()


@pytest.mark.slow
@pytest.mark.parametrize("optim_settings", [{}, {"name": "adamw"}, {"sam": 0.05}], ids=str)
def test_float16_skips_a_step_on_overflow_and_otherwise_matches_float32(tmp_path, optim_settings):
    npz_path, settings = write_patterns(tmp_path / "data.npz"), {"optim": optim_settings, "data.augment": "none"}
    trainer = build_trainer(npz_path, settings | {"runtime.precision": "float16"})
    reference_trainer = build_trainer(npz_path, settings | {"runtime.precision": "float32"})
    initial_parameters, views = copy.deepcopy(list(trainer.model.parameters())), get_first_views(trainer)
    trainer.optimizer.set_lr(0.01)
    trainer.optimizer.scaler.scale.fill_(2.0**40)
    trainer.step(*views)
    assert trainer.optimizer.scaler.scale == 2.0**39
    assert all(tensor.isfinite().all() for tensor in trainer.state.tensors.values())
    torch.testing.assert_close(list(trainer.model.parameters()), initial_parameters, rtol=0, atol=0)

    trainer.optimizer.scaler.scale.fill_(256)
    trainer.step(*views)
    reference_trainer.step(*views)
    gradient, reference_gradient = trainer.model.linear.weight.grad, reference_trainer.model.linear.weight.grad
    assert (gradient - reference_gradient).norm() < 0.05 * reference_gradient.norm()
    assert not torch.equal(trainer.model.linear.weight, initial_parameters[-2])
    assert "scaler.scale" in trainer.state.state_dict()
