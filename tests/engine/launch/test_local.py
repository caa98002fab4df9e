"""Concurrent runs on one machine do not affect each other."""

import pytest
import torch
from run_helpers import count_trained_epochs, snapshot_run

from longtail.engine.launch.local import train_groups, train_in_processes
from longtail.engine.launch.scheduling import group_jobs
from longtail.engine.training.distributed import DistributedContext
from longtail.engine.training.trainer import Trainer
from longtail.losses import LDAMLoss
from longtail.models import CifarResNet
from longtail.storage.run_directory import lock_directory

pytestmark = pytest.mark.slow


def read_snapshots(jobs):
    return [snapshot_run(job.directory) for job in jobs]


def test_interleaved_runs_equal_sequential_runs(create_jobs, capsys, monkeypatch):
    original_features = CifarResNet.features

    def compute_features_with_dropout(model, images):  # dropout uses the global RNG
        return torch.dropout(original_features(model, images), 0.5, model.training)

    monkeypatch.setattr(CifarResNet, "features", compute_features_with_dropout)
    overrides = "optim.epochs=2", "grid.seed=[0,1,2]", "grid.schedule.name=[erm,drw]"
    interleaved_jobs, sequential_jobs = create_jobs("interleaved", *overrides), create_jobs("sequential", *overrides)

    assert train_groups(group_jobs(interleaved_jobs), 2, DistributedContext()) == {}
    first_lines = capsys.readouterr().out.splitlines()[:4]
    assert [line.split()[0][-5:] for line in first_lines] == ["seed0", "seed1"] * 2
    assert train_groups(group_jobs(sequential_jobs), 1, DistributedContext()) == {}
    assert len(interleaved_jobs) == 6
    assert read_snapshots(interleaved_jobs) == read_snapshots(sequential_jobs)


def test_worker_processes_equal_single_process(tiny, cli, create_jobs):
    overrides = "optim.epochs=2", "grid.optim.lr=[1e30,0.01,0.02]", "grid.schedule.name=[erm,drw]"
    jobs = create_jobs("workers", *overrides)
    events = []
    failures = train_in_processes(group_jobs(jobs), 2, [None, None], events.append)

    ended_directories = [event.directory for event in events if event.stage == "ended"]
    assert sorted(ended_directories) == sorted(job.directory for job in jobs)
    assert failures.keys() == {job.directory for job in jobs[:2]}
    assert all("diverged" in str(error) for error in failures.values())
    cli(tiny, *overrides, "--out", "reference", status=1)
    assert read_snapshots(jobs[2:]) == read_snapshots(create_jobs("reference", *overrides)[2:])


def test_failed_run_does_not_stop_other_runs(tiny, cli, create_jobs, monkeypatch):
    overrides = "optim.epochs=1", "grid.loss.name=[ldam,focal,ce]"
    failing_job, locked_job, valid_job = create_jobs("runs", *overrides)
    original_step = Trainer.step

    def step_or_raise(trainer, *views):
        if isinstance(trainer.loss, LDAMLoss):
            raise ZeroDivisionError
        return original_step(trainer, *views)

    with monkeypatch.context() as patch, lock_directory(locked_job.directory):
        patch.setattr(Trainer, "step", step_or_raise)
        error = cli(tiny, *overrides, status=1).err.partition("error: 2 of 3 runs failed:\n")[2]
    assert f"{failing_job.directory}: ZeroDivisionError" in error
    assert f"{locked_job.directory}: Another process" in error
    assert valid_job.is_finished
    assert count_trained_epochs(cli(tiny, *overrides)) == 2
