"""scripts/record.py, on plans of tiny runs."""

import json
import os
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest
from run_helpers import CHECKOUT, load_result, snapshot_run

from longtail.engine.config.yaml_io import dump_yaml
from longtail.engine.launch import launcher
from longtail.engine.runs.recorder import RunRecorder
from longtail.scripts import record, records
from longtail.utils.errors import UserError

pytestmark = pytest.mark.slow

RESULTS = Path("results")
DEFAULT_OVERRIDES = ["optim.epochs=2", "runtime.checkpoint_seconds=0"]
SEARCH_STEP = {"overrides": ["data.holdout=1", "grid.optim.lr=[0.01,0.02]"]}


@pytest.fixture
def report_builds(tiny, monkeypatch):
    """Replace the report build with a stub that writes only the index. The list has the record count of each build."""
    record_counts = []

    def write_report_index():
        record_names = records.list_reported_records(RESULTS)
        (RESULTS / "report").mkdir(exist_ok=True)
        (RESULTS / records.REPORT_INDEX_FILE).write_text("\n".join(record_names))
        record_counts.append(len(record_names))

    monkeypatch.setattr(record, "rebuild_report", write_report_index)
    return record_counts


@pytest.fixture
def write_plan(tiny, report_builds, monkeypatch):
    """A function that writes a plan to an empty results directory in a git repository."""
    RESULTS.mkdir()
    subprocess.run(["git", "init", "-q"], check=True)
    monkeypatch.setattr(record, "RESULTS_DIRECTORY", RESULTS.absolute())

    def write_steps(*steps):
        steps = [
            step | {"config": str(tiny), "overrides": DEFAULT_OVERRIDES + step.get("overrides", [])} for step in steps
        ]
        (RESULTS / "plan.yaml").write_text(dump_yaml({"steps": steps}))

    return write_steps


@pytest.fixture
def gpu_launches(monkeypatch):
    """Batch the steps as on a GPU, but train on the CPU. The list has the job count of each launch."""
    job_counts = []
    launch_jobs = launcher.launch_jobs

    def count_and_launch(jobs, options):
        job_counts.append(len(jobs))
        return launch_jobs(jobs, options)

    monkeypatch.setattr(record, "_uses_gpu", lambda job: True)
    monkeypatch.setattr(launcher, "launch_jobs", count_and_launch)
    return job_counts


def train_plan(*argv):
    return record.main(["--minutes", "60", *argv])


def list_records(collection="runs"):
    return sorted((RESULTS / collection).glob("*/*"))


def schedule_alarm(monkeypatch, epoch_count):
    """Raise SIGALRM after `epoch_count` epochs in total. Return a list that grows by one item per epoch."""
    add_epoch, epochs = RunRecorder.add_epoch, []

    def add_epoch_and_signal(*args):
        add_epoch(*args)
        epochs.append(1)
        if len(epochs) == epoch_count:
            signal.raise_signal(signal.SIGALRM)

    monkeypatch.setattr(RunRecorder, "add_epoch", add_epoch_and_signal)
    return epochs


def test_stops_at_deadline_resumes_and_skips_recorded_runs(write_plan, report_builds, tiny, cli, capsys, monkeypatch):
    write_plan({}, {"overrides": ["loss=focal"], "seeds": [0, 1]})
    epochs = schedule_alarm(monkeypatch, epoch_count=3)
    assert train_plan() == 0
    (first_record,) = list_records()
    assert "-ce-" in first_record.parent.name
    assert {path.name for path in first_record.iterdir()} == set(records.RECORD_FILES)

    assert train_plan() == 0
    assert len(epochs) == 6 and len(list_records()) == 3 and report_builds == [1, 3]
    cli(tiny, *DEFAULT_OVERRIDES, "loss=focal", "--out", "uninterrupted")
    assert snapshot_run("uninterrupted") == snapshot_run(next(Path("runs").glob("*-focal-*/seed0")))

    epochs.clear()
    assert train_plan("--out", "another machine") == 0
    assert not epochs and report_builds == [1, 3]
    record.main(["--list"])
    assert "seeds [0, 1]: 0 of 2 to run" in capsys.readouterr().out


def test_failed_step_does_not_stop_next_step(write_plan):
    write_plan({"overrides": ["optim.lr=1e30"]}, {})
    assert train_plan() == 1
    assert len(list_records()) == 1


def test_stale_report_is_rebuilt_without_new_records(write_plan, report_builds):
    write_plan({})
    train_plan()
    train_plan()
    assert len(report_builds) == 1
    index_path = RESULTS / records.REPORT_INDEX_FILE

    index_path.unlink()
    train_plan()
    assert len(report_builds) == 2

    os.utime(index_path, (0, 0))
    train_plan()
    assert len(report_builds) == 3

    index_path.write_text("")  # newer than the record, but does not list it
    train_plan()
    assert len(report_builds) == 4


@pytest.mark.parametrize("table_status", [0, 1])
def test_results_script_marks_report_current_only_on_success(tmp_path, table_status):
    shutil.copytree(CHECKOUT / "scripts", tmp_path / "scripts")
    for name in "runs/a/seed0", "runs/a/seed0-2", "holdout/b/seed1":
        (tmp_path / "results" / name).mkdir(parents=True)
        (tmp_path / "results" / name / "result.json").touch()
    fake_python = tmp_path / "python"
    fake_python.write_text(f'#!/usr/bin/env bash\n[[ $2 == report ]] || exit {table_status}\nmkdir -p "$5"\n')
    fake_python.chmod(0o755)
    process = subprocess.run([tmp_path / "scripts/results.sh"], env=os.environ | {"PYTHON": str(fake_python)})
    assert process.returncode == table_status
    assert records.is_report_stale(tmp_path / "results") == bool(table_status)


def test_gpu_launches_steps_together_and_records_finished_runs_at_deadline(write_plan, gpu_launches, monkeypatch):
    write_plan({}, {}, {"overrides": ["loss=focal"], "into": "holdout"}, {"overrides": ["loss=ldam"]})
    schedule_alarm(monkeypatch, epoch_count=5)
    assert train_plan() == 0
    assert gpu_launches == [3]
    assert [load_result(path)["config"]["loss"]["name"] for path in list_records()] == ["ce"]
    assert [load_result(path)["config"]["loss"]["name"] for path in list_records("holdout")] == ["focal"]


def test_gpu_batch_ends_where_launcher_would_reorder_steps(write_plan, gpu_launches):
    write_plan({}, {"seeds": [1]}, {"overrides": ["loss=focal"]}, {"overrides": ["loss=ldam"]})
    assert [len(batch) for batch in record.iter_step_batches(record.read_plan(), Path("runs"))] == [2, 2]


def test_gpu_winner_step_waits_for_search(write_plan, gpu_launches):
    write_plan(SEARCH_STEP | {"into": "holdout"}, SEARCH_STEP | {"winner_on": ["npz"]}, {"overrides": ["loss=focal"]})
    assert train_plan() == 0
    assert gpu_launches == [2, 2] and len(list_records()) == 2


def test_gpu_step_rejected_by_preflight_does_not_stop_other_steps(write_plan, gpu_launches, capsys):
    write_plan({}, {"overrides": ["data.root=missing.npz"]})
    assert train_plan() == 1
    assert gpu_launches == [2, 1, 1] and len(list_records()) == 1
    assert "missing.npz" in capsys.readouterr().err


def test_winner_is_selected_on_validation_and_trained_without_holdout(write_plan):
    write_plan(SEARCH_STEP | {"into": "holdout"})
    train_plan()
    for record_directory in list_records("holdout"):
        result = load_result(record_directory)
        is_winner = result["config"]["optim"]["lr"] == 0.02
        result["val"]["balanced_accuracy"], result["test"]["balanced_accuracy"] = (90, 10) if is_winner else (10, 90)
        (record_directory / "result.json").write_text(json.dumps(result))
    write_plan(SEARCH_STEP | {"winner_on": ["npz"]})
    train_plan()
    (config,) = (load_result(path)["config"] for path in list_records())
    assert (config["optim"]["lr"], config["data"]["holdout"]) == (0.02, 0)


def test_merge_adds_records_and_replaces_none(write_plan):
    write_plan({"seeds": [0, 1]})
    train_plan()
    record.main(["--pack", "new.zip"])
    with pytest.raises(UserError, match="already exists"):
        record.main(["--pack", "new.zip"])
    merged_records = records.merge_records(Path("other"), Path("new.zip"))
    assert list(map(load_result, merged_records)) == list(map(load_result, list_records()))
    assert records.merge_records(Path("other"), Path("new.zip")) == []

    local_record = list_records()[0]
    edited_result = load_result(local_record) | {"seconds": 123}
    (local_record / "result.json").write_text(json.dumps(edited_result))
    record.main(["--merge", "new.zip"])
    assert [path.name for path in list_records()] == ["seed0", "seed0-2", "seed1"]
    assert load_result(local_record) == edited_result


@pytest.mark.parametrize(
    ("member_names", "message"),
    [
        (["../outside.txt"], "not a record file"),
        ([f"runs/other/seed0/{name}" for name in records.RECORD_FILES], "another experiment"),
    ],
)
def test_invalid_archive_adds_nothing(write_plan, member_names, message):
    write_plan({})
    train_plan()
    record.main(["--pack", "new.zip"])
    with zipfile.ZipFile("new.zip", "a") as archive:
        for member_name, file_name in zip(member_names, records.RECORD_FILES, strict=False):
            archive.writestr(member_name, (list_records()[0] / file_name).read_bytes())
    with pytest.raises(UserError, match=message):
        records.merge_records(Path("other"), Path("new.zip"))
    assert not Path("other").exists()


def test_shipped_plan_is_valid(tmp_path):
    steps = record.read_plan()
    assert steps
    for step in steps:
        assert record.create_step_jobs(step, tmp_path) or step.winner_on, str(step)
