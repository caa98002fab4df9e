"""Parent configs, which are trained before the config that refers to them."""

from pathlib import Path

import pytest
import torch
import yaml
from run_helpers import count_trained_epochs, load_metric_rows, load_result, snapshot_run
from safetensors.torch import load_file

from longtail.methods import METHODS, Method, Output, Student, Teacher


@pytest.fixture
def second_stage(tiny):
    """A config whose `model.init_from` is stages/first.yaml."""
    Path("stages").mkdir()
    Path("stages/first.yaml").write_text("model: resnet20\nloss: focal\noptim: {epochs: 2, lr: 0.01, batch_size: 16}")
    Path("stages/second.yaml").write_text("base: ../tiny.yaml\nmodel.init_from: first.yaml\noptim.epochs: 1\nloss: vs")
    return Path("stages/second.yaml")


def find_unique_path(pattern):
    (path,) = Path().glob(pattern)
    return path


@pytest.mark.slow
def test_parent_is_trained_first_with_same_seed_data_and_overrides(second_stage, cli):
    argv = second_stage, "seed=3", "optim.weight_decay=0.01", "loss.tau=0.5"
    assert count_trained_epochs(cli(*argv)) == 2 + 1
    parent, child = find_unique_path("runs/*-focal-*/seed3"), find_unique_path("runs/*-vs-*/seed3")
    config = load_result(parent)["config"]
    assert config["optim"]["weight_decay"] == 0.01
    assert config["data"] == load_result(child)["config"]["data"]
    assert [cost["epochs"] for cost in load_result(child)["parents"]] == [2]

    cli(*argv, f"model.init_from={parent}", "--out", "manual")
    assert snapshot_run("manual")["model.safetensors"] == snapshot_run(child)["model.safetensors"]
    assert count_trained_epochs(cli(*argv)) == 0
    assert count_trained_epochs(cli(*argv, "--fresh")) == 1  # the parent is current, so it is kept

    Path("stages/first.yaml").unlink()  # the saved config contains the parent config inline
    assert count_trained_epochs(cli(child / "config.yaml", "--out", "repeated")) == 1
    assert snapshot_run("repeated") == snapshot_run(child)


@pytest.mark.slow
def test_parent_is_stored_inside_output_directory(second_stage, cli):
    assert count_trained_epochs(cli(second_stage, "--out", "run")) == 3
    assert not Path("runs").exists()
    assert find_unique_path("run/parents/*/seed0/result.json")
    assert count_trained_epochs(cli(second_stage, "--out", "run", "--fresh")) == 3
    assert snapshot_run(find_unique_path("run/parents/*/seed0")) == snapshot_run(
        find_unique_path("run.old1/parents/*/seed0")
    )


@pytest.mark.slow
def test_grid_cells_share_parent(second_stage, cli):
    argv = second_stage, "grid.loss.tau=[0.5,1]", "seed=[0,1]"
    assert yaml.safe_load(cli(*argv, "--dry-run").out)["epochs_to_train"] == 2 * (2 + 1 + 1)
    assert count_trained_epochs(cli(*argv)) == 2 * (2 + 1 + 1)


@pytest.mark.slow
def test_fresh_retrains_outdated_parent(second_stage, cli, edit_loss_code):
    cli(second_stage)
    edit_loss_code("focal")
    assert "code changed" in cli(second_stage, status=2).err
    assert count_trained_epochs(cli(second_stage, "--fresh")) == 3


def test_editing_parent_config_changes_child_directory(second_stage, cli):
    original_directory = cli(second_stage, "--folders").out
    Path("stages/first.yaml").write_text("model: resnet20")
    assert cli(second_stage, "--folders").out != original_directory


@pytest.mark.slow
def test_parent_failure_is_reported(second_stage, cli):
    Path("stages/first.yaml").write_text("model: resnet20\noptim: {epochs: 1, lr: 1e30, batch_size: 8}")
    error = cli(second_stage, status=1).err
    assert "diverged" in error
    assert "has not finished" in error
    assert "Traceback" not in error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model.init_from: first.yaml", "refer to itself"),
        ("grid: {seed: [0, 1]}", "has a grid"),
        ("optim.lr: -1", "model.init_from: optim.lr is -1"),
        ("model: resnet32", "resnet32"),
        ("", "is empty"),
    ],
)
def test_invalid_parent_is_rejected_before_training(second_stage, cli, text, message):
    Path("stages/first.yaml").write_text(text)
    assert message in cli(second_stage, status=2).err
    assert not Path("runs").exists()


class ImitationMethod(Method):
    def __init__(self, network, loss, *, teacher: Teacher, student: Student):
        super().__init__(network, loss)
        self.teacher, self.student = teacher, student

    def forward(self, batch):
        logits, terms = self.student(batch)
        return Output(logits, terms | {"imitation": (logits - self.teacher(batch.images)).square().mean()})


@pytest.mark.slow
def test_teacher_is_trained_first_and_not_saved_with_student(second_stage, tiny, cli, monkeypatch):
    monkeypatch.setitem(METHODS, "imitation", ImitationMethod)
    argv = tiny, "method=imitation", "method.teacher=stages/first.yaml"
    assert count_trained_epochs(cli(*argv, "--out", "run")) == 2 + 4
    assert all(name.startswith("loss.") for name in load_file("run/method.safetensors"))
    last_row = load_metric_rows("run")[-1]
    term_sum = float(last_row["train_loss_imitation"]) + float(last_row["train_loss_classification"])
    assert float(last_row["train_loss"]) == pytest.approx(term_sum)

    teacher = find_unique_path("run/parents/*/seed0")
    cli(*argv, f"method.teacher={teacher}", "--out", "manual")
    torch.testing.assert_close(
        load_file("run/model.safetensors"), load_file("manual/model.safetensors"), rtol=0, atol=0
    )
    assert "other classes" in cli(*argv, f"method.teacher={teacher}", "data=digits", "data.factor=5", status=2).err
    assert "method.teacher" in cli(tiny, "method=imitation", status=2).err
