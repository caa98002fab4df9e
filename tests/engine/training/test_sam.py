"""Sharpness-aware minimization (`optim.sam`)."""

import numpy as np
import pytest
import torch
from torch import nn
from training_helpers import build_trainer, get_first_views, train_epochs, write_patterns

from longtail.models import MODELS, Classifier
from longtail.models.heads import HEADS

LDAM_DRW = {
    "model.name": "small",
    "loss.name": "ldam",
    "schedule": {"name": "drw", "start": 3},
    "data": {"augment": "none", "mean": [0.5] * 3, "std": [0.25] * 3},
    "optim": {"epochs": 5, "batch_size": 128, "lr": 0.005, "warmup": 0, "milestones": [], "weight_decay": 0.1},
}


class SmallNet(Classifier):
    """Uses tanh, since ReLU's discontinuous derivative would let a rounding error change a gradient."""

    def __init__(self, num_classes, head="linear"):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 6, 8, bias=False), nn.BatchNorm2d(6), nn.Tanh(), nn.Flatten())
        self.linear = HEADS[head](6, num_classes)
        rng = np.random.RandomState(0)
        for parameter in self.parameters():
            parameter.data.copy_(torch.from_numpy(rng.normal(0, 0.5, parameter.shape)))

    def features(self, images):
        return self.layers(images)


def project_state_dict(model):
    """Project each tensor of `model`, including the batch-norm statistics, onto a fixed random direction."""
    rng = np.random.RandomState(1)
    return [(rng.normal(size=tensor.shape) * tensor.numpy()).sum() for tensor in model.state_dict().values()]


# From val-iisc/Saddle-LongTail at 48328fb. By radius: each step's first-pass loss, and the final projections.
REFERENCE_VALUES = {
    0.05: (
        [19.067076, 16.807905, 13.308662, 16.201948, 14.937971],
        [8.67575, 1.07336, 0.271646, 0.835709, 18.869641, -9.889645, -1.464638],
    ),
    0.8: (
        [19.067076, 17.430857, 14.804664, 16.042469, 14.832685],
        [8.559524, 0.969333, 0.465497, 0.810469, 19.274175, -9.889645, -2.139633],
    ),
}


@pytest.mark.parametrize("radius", REFERENCE_VALUES)
def test_ldam_drw_with_sam_matches_the_reference_implementation(tmp_path, monkeypatch, radius):
    monkeypatch.setitem(MODELS, "small", SmallNet)
    trainer = build_trainer(write_patterns(tmp_path / "patterns.npz"), LDAM_DRW | {"optim.sam": radius})
    expected_losses, expected_projections = REFERENCE_VALUES[radius]
    assert train_epochs(trainer) == pytest.approx(expected_losses, abs=1e-4)
    assert project_state_dict(trainer.model) == pytest.approx(expected_projections, abs=1e-4)


@pytest.mark.slow
def test_method_buffers_are_updated_once_at_the_unperturbed_weights(tmp_path):
    npz_path, states = write_patterns(tmp_path / "patterns.npz"), []
    for radius in (0, 0.5):
        trainer = build_trainer(npz_path, {"method.name": "proco", "optim.sam": radius})
        trainer.step(*get_first_views(trainer))
        states.append([trainer.method.means, trainer.method.counts])
    assert all(map(torch.equal, *states)) and states[1][1][0].sum() == 2 * 16
