"""`--slurm` with mocks of SLURM's commands. The tasks run in this process."""

import os
import shlex
from pathlib import Path

import pytest
from run_helpers import count_trained_epochs, interrupt_run, snapshot_run

from longtail.engine.launch import slurm

submitit = pytest.importorskip("submitit")

GRID = "optim.epochs=2", "grid.seed=[0,1]", "grid.schedule.name=[erm,drw]", "runtime.checkpoint_seconds=0"
MOCK_COMMANDS = {
    "sbatch": 'cat "$1" >> submitted; printf "7\\n7_0\\n7_1\\n" > queue; echo Submitted batch job 7',
    "squeue": "cat queue",
    "srun": "",
}


@pytest.fixture(autouse=True)
def mock_cluster(tiny, tmp_path, monkeypatch):
    for name, body in MOCK_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "queue").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", "")


def patch_sleep(monkeypatch, action):
    """Call `action` instead of sleeping between two polls of the queue."""
    monkeypatch.setattr(slurm, "sleep", lambda seconds: action())


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


def run_task(task_id):
    job = submitit.SlurmJob("runs/.slurm", task_id)
    outcome = job.submission().function.checkpoint().result()  # as after a requeue
    submitit.core.utils.cloudpickle_dump(("success", outcome), job.paths.result_pickle)


@pytest.mark.slow
def test_grid_is_submitted_once_and_preempted_task_resumes(tiny, cli, monkeypatch):
    argv = tiny, *GRID, "--slurm", "partition=a,b,time=30,mem=16G"
    patch_sleep(monkeypatch, raise_keyboard_interrupt)
    assert "scancel 7" in cli(*argv, status=130).err
    script = Path("submitted").read_text()
    assert all(f"#SBATCH --{flag}" in script for flag in ("partition=a,b", "time=30", "mem=16G", "array=0-1"))
    assert "gpus" not in script  # the config sets runtime.device=cpu

    with pytest.raises(KeyboardInterrupt):
        interrupt_run(lambda status: run_task("7_0"), after=1)
    patch_sleep(monkeypatch, lambda: [run_task("7_0"), run_task("7_1")])
    output = cli(*argv)
    assert "4 of these runs are in SLURM's queue" in output.err
    assert "resuming after epoch 1" in output.err
    assert Path("submitted").read_text() == script

    cli(tiny, *GRID, "--out", "local")
    for directory in Path("local").glob("*/seed?"):
        assert snapshot_run(directory) == snapshot_run(Path("runs", *directory.parts[1:]))
    assert count_trained_epochs(cli(*argv)) == 0
    assert Path("submitted").read_text() == script


@pytest.mark.slow
def test_cancelled_task_is_reported_as_failed(tiny, cli, monkeypatch):
    patch_sleep(monkeypatch, lambda: [run_task("7_0"), Path("queue").write_text("")])
    error = cli(tiny, *GRID, "--slurm", status=1).err
    assert "2 of 4 runs failed" in error
    assert error.count("SLURM job 7_1 ended early") == 2


@pytest.mark.slow
def test_queued_task_does_not_resume_with_changed_code(tiny, cli, monkeypatch, edit_loss_code):
    interrupt_run(cli, tiny, *GRID, after=1)

    def run_task_with_edited_code():
        edit_loss_code("ce")
        run_task("7_0")
        Path("queue").write_text("")

    patch_sleep(monkeypatch, run_task_with_edited_code)
    assert "The code changed" in cli(tiny, *GRID, "--slurm", status=1).err


@pytest.mark.parametrize(
    ("parameters", "expected_flags"),
    [("", ["--gpus-per-node=1"]), ("gres=gpu:a100:1", ["--gres=gpu:a100:1"]), ("gpus_per_node=0", [])],
)
def test_gpu_is_requested_once_from_login_node_without_gpu(tiny, cli, monkeypatch, parameters, expected_flags):
    patch_sleep(monkeypatch, raise_keyboard_interrupt)
    cli(tiny, *GRID, "runtime.device=cuda", "--slurm", parameters, status=130)
    flags = [line.split()[1] for line in Path("submitted").read_text().splitlines() if line.startswith("#SBATCH")]
    assert [flag for flag in flags if flag.startswith(("--gpus", "--gres"))] == expected_flags


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("partiton=a", "partition"),
        ("time=1:00:00", "integer number of minutes"),
        ("gpu", "key=value"),
        ("setup=x", "in the form"),
        ("qos=a\nb", "key=value"),
    ],
)
def test_invalid_parameter_submits_nothing(tiny, cli, parameters, message):
    error = cli(tiny, "--slurm", parameters, status=2).err
    assert message in error
    assert error.count("\n") == 1
    assert not Path("submitted").exists()


def test_sbatch_receives_verbatim_values_and_requeue_flag(tiny, cli, monkeypatch):
    patch_sleep(monkeypatch, raise_keyboard_interrupt)
    parameters = (
        "account=0123,constraint=[a|b],cpus-per-task=6,qos=no,comment=1e3 #2,nodelist=n[1,3], --mem=010,wckey='1.0',"
        "exclusive=false,setup=[export A=1,B=2],array-parallelism=1"
    )
    cli(tiny, *GRID, "--slurm", parameters, status=130)
    lines = Path("submitted").read_text().splitlines()
    flags = {shlex.split(line.removeprefix("#SBATCH"))[0] for line in lines if line.startswith("#SBATCH")}
    assert flags >= {"--account=0123", "--constraint=[a|b]", "--cpus-per-task=6", "--qos=no", "--comment=1e3 #2"}
    assert flags >= {"--nodelist=n[1,3]", "--mem=010", "--wckey=1.0", "--array=0-1%1", "--requeue"}
    assert "export A=1" in lines
    assert not any("exclusive" in flag for flag in flags)
