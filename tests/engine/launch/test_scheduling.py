"""A grid trains no epoch twice, counts its epochs correctly, and gives the same results as separate runs."""

import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from run_helpers import count_trained_epochs, interrupt_run, snapshot_run
from training_helpers import write_patterns

from longtail.engine.config.rebalancing import is_resampled, is_weighted
from longtail.engine.config.resolver import resolve_config
from longtail.engine.launch.scheduling import count_epochs_to_train, create_job, group_jobs
from longtail.engine.training.data_setup import load_cached_data

SCHEDULES = "grid.schedule.name=[drw,drs,erm]"  # these share 2 of their 4 epochs
CHECKPOINT_EVERY_EPOCH = "runtime.checkpoint_seconds=0"


def count_dry_run_epochs(cli, *argv):
    return yaml.safe_load(cli(*argv, "--dry-run").out)["epochs_to_train"]


def assert_epoch_count(output, expected):
    """Assert that a grid announced `expected` epochs and trained as many."""
    assert re.findall(r"(\d+) of their \d+ epochs", output.err) == [str(expected)]
    assert count_trained_epochs(output) == expected


def replace_dataset():
    write_patterns("patterns.npz", seed=1)
    load_cached_data.cache_clear()  # as in a new process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "run_count", "epoch_count"),
    [
        ([SCHEDULES, "optim.epochs=5", "optim.milestones=[0.8]", "loss=ldam", "optim.ema=0.9", "mix=mixup"], 3, 7),
        (["schedule=drw", "grid.class_weights.beta=[0.9,0.999]", "grid.schedule.start=[1,3]"], 4, 4 + 1 + 3 + 3),
        (["loss=cb", "grid.schedule.name=[erm,drw,drs,reweight]"], 3, 4 + 4 + 2),
    ],
    ids=["schedules", "betas and starts", "cb"],
)
def test_shared_prefix_gives_same_results_as_separate_runs(tiny, cli, overrides, run_count, epoch_count):
    assert count_dry_run_epochs(cli, tiny, *overrides) == epoch_count
    assert_epoch_count(cli(tiny, *overrides), epoch_count)
    snapshots = {directory: snapshot_run(directory) for directory in Path("runs").glob("[!.]*/seed?")}
    assert len({snapshot["model.safetensors"] for snapshot in snapshots.values()}) == run_count
    for directory, snapshot in snapshots.items():
        cli(directory / "config.yaml", "--out", "separate" / directory)
        assert snapshot_run("separate" / directory) == snapshot
    assert count_dry_run_epochs(cli, tiny, *overrides) == 0
    assert_epoch_count(cli(tiny, *overrides), 0)


def test_erm_drw_and_drs_share_160_of_200_epochs(tmp_path):
    configs = [resolve_config({"schedule": {"name": name}}) for name in ("drs", "erm", "drw")]
    assert count_epochs_to_train(create_job(tmp_path, config) for config in configs) == 200 + 40 + 40


@st.composite
def draw_config(draw):
    schedule = {"name": draw(st.sampled_from(["erm", "reweight", "resample", "drw", "drs"]))}
    if schedule["name"] in ("drw", "drs"):
        schedule["start"] = draw(st.integers(0, 3))
    return resolve_config(
        {
            "loss": {"name": draw(st.sampled_from(["ce", "cb"]))},
            "class_weights": {"beta": draw(st.sampled_from([0.9, 0.99]))},
            "schedule": schedule,
            "optim": {"epochs": 4},
        }
    )


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(draw_config(), min_size=12, max_size=12))
def test_only_identically_trained_epochs_are_shared(configs):
    def describe_epoch(config, epoch):
        rebalancing = is_weighted(config, epoch), is_resampled(config, epoch)
        return repr((config.loss, rebalancing, config.class_weights.beta if any(rebalancing) else None))

    for group in group_jobs([create_job(Path("runs"), config) for config in configs]):
        for epoch in range(4):
            sharing_jobs = [job for job in group if epoch < max(job.shared_epochs, default=0)]
            assert len({describe_epoch(job.config, epoch) for job in sharing_jobs}) <= 1


@pytest.mark.slow
def test_later_command_uses_prefix_only_with_same_origin(tiny, cli, edit_loss_code):
    cli(tiny)
    assert count_dry_run_epochs(cli, tiny, SCHEDULES) == 2 + 2
    assert count_trained_epochs(cli(tiny, "schedule=drw")) == 2
    assert count_trained_epochs(cli(tiny, "schedule=drw", "--fresh")) == 4
    replace_dataset()
    assert count_trained_epochs(cli(tiny, "schedule=drs")) == 4
    edit_loss_code("ce")
    assert count_dry_run_epochs(cli, tiny, "schedule=drw", "grid.class_weights.beta=[0.9]") == 4


@pytest.mark.slow
def test_reused_run_saves_no_prefix(tiny, cli, edit_loss_code):
    interrupt_run(cli, tiny, CHECKPOINT_EVERY_EPOCH, after=1)
    edit_loss_code("ce")
    assert count_trained_epochs(cli(tiny, "--reuse")) == 3
    assert count_trained_epochs(cli(tiny, "schedule=drw")) == 4


@pytest.mark.slow
def test_grid_resumes_from_latest_checkpoint(tiny, cli):
    argv = tiny, CHECKPOINT_EVERY_EPOCH
    interrupt_run(cli, *argv, "schedule=drw", after=1)
    interrupt_run(cli, *argv, SCHEDULES, after=3)  # during the ERM run, which is trained first
    assert count_dry_run_epochs(cli, *argv, SCHEDULES) == 1 + 2 + 2
    output = cli(*argv, SCHEDULES)
    assert_epoch_count(output, 5)
    assert "5 of their 12 epochs" in output.err
    lines = [line for line in output.out.splitlines() if "  epoch " not in line]
    assert lines[0] == "schedule.name=erm, seed 0: 1 of 3"
    assert re.fullmatch(r"schedule.name=erm, seed 0: finished with test accuracy [\d.]+%", lines[1])
    assert re.fullmatch(r"1 of 3 runs have ended. Grid ETA: 0:\d\d:\d\d", lines[2])


@pytest.mark.slow
@pytest.mark.parametrize("change", ["code", "data"])
@pytest.mark.parametrize(("flag", "epoch_count"), [("--fresh", 4), ("--reuse", 0)])
def test_epoch_count_of_outdated_grid(tiny, cli, edit_loss_code, change, flag, epoch_count):
    argv = tiny, "optim.epochs=2", "seed=[0,1]"
    cli(*argv)
    if change == "code":
        edit_loss_code("ce")
    else:
        replace_dataset()
    assert "of their" not in cli(*argv, status=2).err
    assert_epoch_count(cli(*argv, flag), epoch_count)


@pytest.mark.slow
def test_epoch_count_expects_no_prefix_from_reused_run(tiny, cli):
    interrupt_run(cli, tiny, CHECKPOINT_EVERY_EPOCH, after=1)
    replace_dataset()
    # ERM resumes, DRW starts from scratch, and DRS uses the prefix of DRW.
    assert_epoch_count(cli(tiny, SCHEDULES, "--reuse"), 3 + 4 + 2)


@pytest.mark.slow
def test_epoch_count_ignores_prefix_trained_on_other_data(tiny, cli):
    cli(tiny)
    replace_dataset()
    assert_epoch_count(cli(tiny, "grid.schedule.name=[drw,drs]"), 4 + 2)
    # There are now two prefixes of the same length, of which one is current.
    assert_epoch_count(cli(tiny, "schedule=drw", "grid.class_weights.beta=[0.9,0.99]"), 2 + 2)


@pytest.mark.slow
def test_dry_run_count_with_fresh_ignores_stored_runs(tiny, cli, create_jobs):
    interrupt_run(cli, tiny, SCHEDULES, CHECKPOINT_EVERY_EPOCH, after=3)
    assert count_epochs_to_train(create_jobs("runs", SCHEDULES), fresh=True) == 4 + 2 + 2
    assert_epoch_count(cli(tiny, SCHEDULES, "--fresh"), 4 + 2 + 2)
    assert count_epochs_to_train(create_jobs("runs", SCHEDULES), fresh=True) == 4 + 2 + 2
