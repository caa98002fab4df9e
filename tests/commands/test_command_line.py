import io
import re
import subprocess
import sys

import numpy as np
import pytest
import yaml

from longtail.train import main
from longtail.utils.files import PACKAGE_ROOT


def test_dry_run_prints_the_plan_and_writes_nothing(tiny, cli):
    paths_before = set(tiny.parent.iterdir())
    dry_run = yaml.safe_load(cli(tiny, "class_weights.rule=inverse", "--dry-run", "optim.weight_decay=1e-5").out)
    assert dry_run["config"]["optim"]["weight_decay"] == 0.00001
    assert (dry_run["plan"]["class_counts"], dry_run["plan"]["steps"]) == ([14, 7, 3], 8)
    assert dry_run["plan"]["class_weights"] == pytest.approx([9 / 23, 18 / 23, 42 / 23])
    assert set(tiny.parent.iterdir()) == paths_before


def test_dry_run_of_a_grid_counts_shared_epochs_once(tiny, cli):
    dry_run = yaml.safe_load(cli(tiny, "grid.schedule.name=[erm,drw,drs]", "--dry-run").out)
    assert [run["schedule"]["name"] for run in dry_run["runs"]] == ["erm", "drw", "drs"]
    assert dry_run["epochs_to_train"] == 4 + 2 + 2


@pytest.mark.slow
def test_dry_run_with_fresh_counts_the_epochs_of_finished_runs(tiny, cli):
    cli(tiny, "optim.epochs=1")
    argv = tiny, "optim.epochs=1", "grid.seed=[0,1]", "--dry-run"
    assert yaml.safe_load(cli(*argv).out)["epochs_to_train"] == 1
    assert yaml.safe_load(cli(*argv, "--fresh").out)["epochs_to_train"] == 2


@pytest.mark.slow
def test_saved_config_resolves_to_the_same_run_directory(tiny, cli):
    argv = tiny, "loss=ldam", "schedule=drw", "optim.weight_decay=2e-5", "seed=3"
    cli(*argv)
    run_directory = cli(*argv, "--folders").out.strip()
    assert run_directory.endswith("seed3")
    assert f"Finished earlier in {run_directory}" in cli(f"{run_directory}/config.yaml").err


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("", "required: config"),
        ("tiny.yml", "Did you mean 'tiny.yaml'?"),
        ("tiny.yaml --epochs 3", "key=value"),
        ("tiny.yaml --fresh --reuse", "not allowed with"),
        ("tiny.yaml --per-gpu 0", "from 1 to 16"),
        ("tiny.yaml --rows ERM", "Unknown row"),
        ("tiny.yaml optim.lr=-1", "optim.lr is -1"),
        ("tiny.yaml --out patterns.npz", "patterns.npz"),
        ("tiny.yaml seed=[0,1] --out patterns.npz", "patterns.npz"),
        ("predict", "required: RUN"),
    ],
)
def test_invalid_arguments_exit_with_status_2_before_training(tiny, cli, command_line, message):
    output = cli(*command_line.split(), status=2)
    assert message in output.err
    assert output.out == ""
    assert len(output.err.splitlines()) <= 2
    assert not (tiny.parent / "runs").exists()


@pytest.mark.slow
def test_class_name_is_escaped_if_stdout_cannot_encode_it(tiny, monkeypatch):
    with np.load("patterns.npz") as file:
        arrays = {key: np.array(["猫", "a", "b"])[value] if "labels" in key else value for key, value in file.items()}
    np.savez("patterns.npz", **arrays)
    buffer = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer, "ascii"))
    assert main([str(tiny), "optim.epochs=1"]) == 0
    assert rb"\u732b" in buffer.getvalue()


@pytest.mark.slow
def test_wrong_path_arguments_get_a_recovery_hint(tiny, cli):
    cli(tiny, "optim.epochs=1", "--out", "runs/experiment/seed0")
    assert "Did you mean runs/experiment/seed0?" in cli("evaluate", "runs/experiment", status=2).err
    assert "Choose another --out" in cli("report", "runs", "--out", tiny, status=2).err


def test_every_flag_is_documented(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["--help"])
    assert exit_info.value.code == 0
    help_text = capsys.readouterr().out
    training_flags = set(re.findall(r"--[\w-]+", help_text.partition("\noptions:")[2])) - {"--help"}
    export_flags = set(re.findall(r"--[\w-]+", help_text)) - training_flags - {"--help"}
    configuration_page = (PACKAGE_ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    export_page = (PACKAGE_ROOT / "docs/export.md").read_text(encoding="utf-8")
    assert len(training_flags) > 5
    assert [flag for flag in training_flags if f"`{flag}" not in configuration_page] == []
    assert [flag for flag in export_flags if flag not in export_page] == []


@pytest.mark.slow
def test_config_errors_do_not_import_torch(tmp_path):
    (tmp_path / "cycle.yaml").write_text("base: cycle.yaml")
    (tmp_path / "margin.yaml").write_text("loss: {name: ldam, scale: 10}")
    oversized_grid = [f"grid.{key}={list(range(1, 101))}" for key in ("seed", "optim.lr", "data.factor")]
    invalid_overrides = [oversized_grid, ["optim.lr=0"], ["loss=ce", "optim.lrr=1"], ["data=cifar"]]
    commands = [["cycle.yaml"], ["configs/tables/ldam_table2.yaml", "--rows", "nothing"]]
    commands += [["margin.yaml", *overrides] for overrides in invalid_overrides]
    script = f"""
import sys
sys.path.insert(0, {str(PACKAGE_ROOT)!r})
from longtail.train import main
for argv in {commands!r}:
    assert main(argv) == 2 and "torch" not in sys.modules, argv
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("error: ") == len(commands)


@pytest.mark.slow
def test_leading_tilde_in_a_file_name_is_not_expanded(tiny, cli):
    (tiny.parent / "patterns.npz").rename("~data.npz")
    cli(tiny, "data.root=~data.npz", "optim.epochs=1", "--out", "~run")
    assert "Test accuracy" in cli("evaluate", "~run").out
    assert "parameters" in cli(tiny, "data.root=~data.npz", "model.init_from=~run", "--dry-run").out
