"""The progress messages of a grid, and its ETA on a simulated clock."""

import numpy as np
import pytest

from longtail.engine.launch.progress import RunTimer, estimate_remaining_seconds

SETUP_SECONDS = 5
WARMUP_SECONDS = 3


def create_timer(workload="a", epoch_cost=1, restored_epochs=0, **kwargs):
    return RunTimer(workload, epoch_cost, total_epochs=10, restored_epochs=restored_epochs, **kwargs)


def sample_mixed_grid(rng):
    """Return the timer and the true seconds per epoch of each run, for three seeds of eight rows.

    The epoch costs are in an arbitrary unit, and those of each workload have an error of about 15%.
    """
    rows = [(f"workload{index % 5}", rng.uniform(0.5, 8), int(rng.choice([20, 50, 100]))) for index in range(8)]
    cost_errors = {workload: rng.lognormal(0, 0.15) for workload, _, _ in rows}
    return [
        (RunTimer(workload, 37 * cost_errors[workload] * epoch_seconds, epochs, 0), epoch_seconds)
        for workload, epoch_seconds, epochs in rows * 3
    ]


def measure_eta_error(runs):
    """Simulate the runs in sequence, and return the relative error of the ETA after 10% of the total time."""
    total_seconds = sum(SETUP_SECONDS + WARMUP_SECONDS + timer.total_epochs * seconds for timer, seconds in runs)
    now = 0.0
    for timer, epoch_seconds in runs:
        timer.start_time = now
        now += SETUP_SECONDS
        timer.record_progress(now, 0)
        now += WARMUP_SECONDS
        for epoch in range(1, timer.total_epochs + 1):
            now += epoch_seconds
            timer.record_progress(now, epoch)
            if now >= total_seconds / 10:
                eta_seconds = estimate_remaining_seconds([[timer] for timer, _ in runs], concurrency=1)
                return abs(eta_seconds / (total_seconds - now) - 1)
        timer.end_time = now


def test_eta_of_mixed_grid_is_usually_within_25_percent():
    rng = np.random.default_rng(0)
    errors = [measure_eta_error(sample_mixed_grid(rng)) for _ in range(20)]
    assert np.quantile(errors, 0.9) < 0.25


def test_eta_during_long_first_epoch_excludes_first_step():
    running, pending = create_timer(start_time=0), create_timer("b", epoch_cost=2, restored_epochs=6)
    for now, completed_epochs in [(0, 0), (45, 0.001)]:
        running.record_progress(now, completed_epochs)
        assert estimate_remaining_seconds([[running], [pending]], concurrency=1) is None
    running.record_progress(47, 0.003)
    assert estimate_remaining_seconds([[running], [pending]], concurrency=1) == pytest.approx(9997 + 8000)


def test_eta_uses_measured_throughput_of_each_workload():
    fast, slow = create_timer("fast", start_time=0), create_timer("slow", start_time=0)
    for timer, epoch_seconds in [(fast, 1), (slow, 5)]:
        timer.record_progress(0, 0)
        timer.record_progress(epoch_seconds, 1)
    timers = [fast, slow, create_timer("slow"), create_timer("unmeasured")]
    assert estimate_remaining_seconds([timers], concurrency=1) == 9 * 1 + 9 * 5 + 10 * 5 + 10 * 3


def test_groups_are_concurrent_but_runs_within_group_are_sequential():
    timers = [create_timer() for _ in range(8)]
    for now, completed_epochs in [(0, 0), (101, 1), (102, 2)]:
        timers[0].record_progress(now, completed_epochs)
    assert estimate_remaining_seconds([[timer] for timer in timers], concurrency=4) == 78 / 4
    assert estimate_remaining_seconds([timers], concurrency=4) == 78


def test_eta_excludes_failed_runs_and_restored_epochs():
    failed, resumed = create_timer(start_time=0, end_time=1), create_timer(start_time=1)
    resumed.record_progress(1, 7)
    resumed.record_progress(3, 8)
    assert estimate_remaining_seconds([[failed, resumed]], concurrency=1) == 4


@pytest.mark.slow
def test_progress_shows_validation_accuracy_instead_of_test_accuracy(tiny, cli):
    output = cli(tiny, "optim.epochs=1", "data.holdout=1", "grid.optim.sam=[0,0.05]").out
    assert output.count("val accuracy") == 4
    assert "test accuracy" not in output
