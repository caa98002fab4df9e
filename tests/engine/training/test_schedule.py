"""The learning-rate schedule, and the epochs in which class weights and resampling apply."""

import pytest

from longtail.engine.config.rebalancing import is_resampled, is_weighted
from longtail.engine.config.resolver import resolve_config
from longtail.engine.config.schema import OptimConfig
from longtail.engine.training.optim import compute_learning_rate


def compute_lrs(epoch_numbers, step=0, **settings):
    """Compute the learning rate at `step` of 10 in each of the one-based `epoch_numbers`."""
    return [compute_learning_rate(OptimConfig(**settings), number - 1, step, 10) for number in epoch_numbers]


def test_default_schedule_matches_cao_et_al():
    assert compute_lrs([1, 2, 5, 6, 160, 161, 180, 181, 200]) == pytest.approx(
        [0.02, 0.04, 0.1, 0.1, 0.1, 1e-3, 1e-3, 1e-5, 1e-5]
    )


def test_per_step_warmup_starts_at_zero_and_lr_scales_with_batch_size():
    assert compute_lrs([1, 2, 6], warmup_by="step") == pytest.approx([0, 0.02, 0.1])
    assert compute_lrs([1, 5], step=5, warmup_by="step") == pytest.approx([0.01, 0.09])
    assert compute_lrs([6], batch_size=64, scale_lr_from=128) == pytest.approx([0.05])


def test_warmup_may_exceed_the_run_and_overrides_milestones():
    assert compute_lrs([1, 2, 3], epochs=3) == pytest.approx([0.02, 0.04, 0.06])


def test_fractional_milestone_is_floored_in_decimal_arithmetic():
    assert compute_lrs([63, 64], epochs=90, milestones=[0.7], decay=0.1) == pytest.approx([0.1, 0.01])


def test_cosine_decay_starts_after_warmup():
    assert compute_lrs([5, 6, 56, 105], epochs=105, curve="cosine") == pytest.approx(
        [0.1, 0.1, 0.05, 2.4672e-5], rel=1e-4
    )


@pytest.mark.parametrize(
    ("loss", "schedule", "weighted", "resampled"),
    [
        ("ce", "erm", [False, False], [False, False]),
        ("ce", "reweight", [True, True], [False, False]),
        ("ce", "resample", [False, False], [True, True]),
        ("ce", "drw", [False, True], [False, False]),
        ("ce", "drs", [False, False], [False, True]),
        ("cb", "erm", [True, True], [False, False]),
        ("cb", "reweight", [True, True], [False, False]),
        ("cb", "resample", [True, True], [True, True]),
        ("cb", "drw", [False, True], [False, False]),
        ("cb", "drs", [True, True], [False, True]),
    ],
)
def test_weighting_and_resampling_in_epochs_160_and_161(loss, schedule, weighted, resampled):
    config = resolve_config({"loss": {"name": loss}, "schedule": {"name": schedule}})
    assert [is_weighted(config, epoch) for epoch in (159, 160)] == weighted
    assert [is_resampled(config, epoch) for epoch in (159, 160)] == resampled
