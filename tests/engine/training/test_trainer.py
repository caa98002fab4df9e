"""The trainer, compared with a plain PyTorch loop in float64, and its edge cases."""

import copy
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from training_helpers import build_trainer, predict_labels, run_to_completion, train_epochs, write_patterns

CLASS_COUNTS = np.array([14, 7, 3])
INVERSE_EFFECTIVE_NUMBERS = (1 - 0.9999) / (1 - 0.9999**CLASS_COUNTS)
CLASS_WEIGHTS = torch.tensor(3 * INVERSE_EFFECTIVE_NUMBERS / INVERSE_EFFECTIVE_NUMBERS.sum())


def compute_ldam_loss(outputs, labels, weights):
    margins = torch.tensor(0.5 * (CLASS_COUNTS.min() / CLASS_COUNTS) ** 0.25)
    return F.cross_entropy(30 * (outputs - F.one_hot(labels, 3) * margins), labels, weights)


def compute_class_balanced_sigmoid_loss(outputs, labels, weights):
    terms = F.binary_cross_entropy_with_logits(outputs, F.one_hot(labels, 3).double(), reduction="none")
    return (CLASS_WEIGHTS[labels] * terms.sum(1)).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "criterion", "lr", "first_weighted_epoch"),
    [
        ({}, F.cross_entropy, 0.005, 99),
        ({"schedule.name": "reweight"}, F.cross_entropy, 0.005, 0),
        ({"loss.name": "ldam", "schedule": {"name": "drw", "start": 3}}, compute_ldam_loss, 0.0001, 3),
        ({"loss": {"name": "cb", "form": "sigmoid"}}, compute_class_balanced_sigmoid_loss, 0.005, 0),
    ],
)
def test_full_batch_training_matches_a_plain_loop(tmp_path, overrides, criterion, lr, first_weighted_epoch):
    npz_path = write_patterns(tmp_path / "data.npz", side=16)
    optim = {"epochs": 6, "batch_size": 128, "lr": lr, "weight_decay": 0.5, "warmup": 2, "milestones": [4, 5]}
    data = {"augment": "none", "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3]}
    trainer = build_trainer(npz_path, overrides | {"optim": optim, "data": data})

    model = copy.deepcopy(trainer.model).double()
    arrays = np.load(npz_path)
    images = torch.tensor((arrays["train_images"] / 255 - data["mean"]) / data["std"]).permute(0, 3, 1, 2)
    labels = torch.tensor(arrays["train_labels"])
    no_decay_names = ["linear.bias"] if criterion is compute_class_balanced_sigmoid_loss else []
    groups = [
        {"params": [parameter], "weight_decay": 0.0 if name in no_decay_names else 0.5}
        for name, parameter in model.named_parameters()
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    expected = []
    for epoch, lr_factor in enumerate([0.5, 1, 1, 1, 0.1, 0.01]):
        for group in optimizer.param_groups:
            group["lr"] = lr * lr_factor
        loss = criterion(model(images), labels, CLASS_WEIGHTS if epoch >= first_weighted_epoch else None)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())

    assert train_epochs(trainer) == pytest.approx(expected, rel=2e-3)
    if no_decay_names:
        torch.testing.assert_close(trainer.model.linear.bias, model.linear.bias.float(), rtol=0, atol=1e-4)


class LossCall(NamedTuple):
    labels: torch.Tensor
    class_weights: list[float]
    loss: float
    predicted: torch.Tensor


def record_loss_calls(trainer):
    """Return a list that receives a `LossCall` for every step."""
    calls, sum_and_divisor = [], trainer.loss.sum_and_divisor

    def record_call(outputs, labels, shares):
        total, divisor = sum_and_divisor(outputs, labels, shares)
        calls.append(
            LossCall(labels.clone(), trainer.loss.weights.tolist(), (total / divisor).item(), outputs.argmax(1))
        )
        return total, divisor

    trainer.loss.sum_and_divisor = record_call
    return calls


@pytest.mark.slow
def test_resampling_draws_each_class_equally_often(tmp_path):
    npz_path = write_patterns(tmp_path / "data.npz", counts=(900, 90, 10), side=2)
    trainer = build_trainer(
        npz_path, {"schedule.name": "resample", "class_weights.rule": "inverse", "optim.batch_size": 1000}
    )
    calls = record_loss_calls(trainer)
    train_epochs(trainer)
    labels = [call.labels for call in calls]
    assert (torch.cat(labels).bincount() / 4000).tolist() == pytest.approx([1 / 3] * 3, abs=0.03)
    assert not torch.equal(labels[0], labels[1])
    assert all(call.class_weights == [1, 1, 1] for call in calls)


@pytest.mark.slow
def test_deferred_class_weights_apply_from_schedule_start(tmp_path):
    npz_path = write_patterns(tmp_path / "data.npz", counts=(5000, 50), side=1)
    trainer = build_trainer(npz_path, {"schedule": {"name": "drw", "start": 2}, "optim.batch_size": 5050})
    calls = record_loss_calls(trainer)
    train_epochs(trainer)
    np.testing.assert_allclose([call.class_weights for call in calls], [[1, 1]] * 2 + [[0.025, 1.975]] * 2, atol=1e-4)


def test_epoch_metrics_count_every_image_once(tmp_path):
    trainer = build_trainer(write_patterns(tmp_path / "data.npz"))
    calls = record_loss_calls(trainer)
    metrics = run_to_completion(trainer.train_epoch(0, lambda fraction: None))
    labels = torch.cat([call.labels for call in calls]).numpy()
    predicted = torch.cat([call.predicted for call in calls]).numpy()
    assert metrics.loss == pytest.approx((16 * calls[0].loss + 8 * calls[1].loss) / 24)
    assert metrics.per_class == pytest.approx(
        [100 * np.mean(predicted[labels == label] == label) for label in range(3)]
    )


@pytest.mark.slow
def test_ema_is_bias_corrected_and_leaves_the_trained_model_unchanged(tmp_path):
    trainer = build_trainer(write_patterns(tmp_path / "data.npz"), {"optim.ema": 0.5, "optim.batch_size": 24})
    states = []
    for epoch in range(3):
        train_epochs(trainer, [epoch])
        states.append(copy.deepcopy(trainer.model.state_dict()))
    predict_labels(trainer, 3)
    for name in "conv1.weight", "bn1.running_var":
        expected = (states[0][name] + 2 * states[1][name] + 4 * states[2][name]) / 7
        torch.testing.assert_close(trainer.eval_network.model.state_dict()[name], expected)
        assert torch.equal(trainer.model.state_dict()[name], states[2][name])


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(1, 9), st.sampled_from([1, 3, 4, 9]))
def test_any_image_count_batch_size_and_image_size_trains(tmp_path_factory, counts, batch_size, side):
    npz_path = write_patterns(tmp_path_factory.mktemp("data") / "data.npz", counts, side)
    trainer = build_trainer(npz_path, {"optim.batch_size": batch_size, "optim.lr": 1e-9})
    calls = record_loss_calls(trainer)
    train_epochs(trainer, [0])
    assert len(calls) == math.ceil(sum(counts) / batch_size)
    assert torch.cat([call.labels for call in calls]).bincount().tolist() == counts
    assert len(predict_labels(trainer, 1)["test"]) == 4 * len(counts)
