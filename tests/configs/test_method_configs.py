import csv
import shutil
from pathlib import Path

import pytest
from run_helpers import CHECKOUT

from longtail.engine.config import grid
from longtail.engine.config.experiment_id import build_experiment_name, get_canonical_settings
from longtail.engine.config.yaml_io import read_yaml

CONFIGS = CHECKOUT / "configs"
FILES = sorted(CONFIGS.glob("cifar10*/*.yaml"))

# Maps a config's name to its table and row.
CELLS = {
    "erm": ("ldam_table2", "ERM"),
    "ldam": ("ldam_table2", "LDAM"),
    "ldam_drw": ("ldam_table2", "LDAM-DRW"),
    "cb_rs": ("ldam_table2", "CB RS"),
    "cb_rw": ("ldam_table2", "CB RW"),
    "m_drw": ("ldam_table2", "M-DRW"),
    "hg_drs": ("ldam_table2", "HG-DRS"),
    "ldam_hg_drs": ("ldam_table2", "LDAM-HG-DRS"),
    "ce_drw": ("ldam_table5", "DRW"),
    "ce_drs": ("ldam_table5", "DRS"),
    "softmax": ("cb_table2", "Softmax"),
    "sigmoid": ("cb_table2", "Sigmoid"),
    "sigmoid_focal": ("cb_table2", "Focal (γ = 1.0)"),
    "cb_focal": ("cb_table2", "Class-Balanced"),
}


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_config_starts_with_command_and_uses_dataset_of_directory(file):
    command = f"python train.py configs/{file.parent.name}/{file.name}"
    assert command in file.read_text(encoding="utf-8").splitlines()[0]
    data = grid.load_grid_cells(file)[0].config.data
    assert (data.name, data.imbalance, data.factor) == (file.parent.name, "exp", 100)


@pytest.mark.parametrize(
    ("dataset", "method"),
    [(data, method) for data in ("cifar10", "cifar100") for method in CELLS if data == "cifar10" or "hg" not in method],
)
@pytest.mark.slow
def test_config_equals_table_cell_and_quotes_published_accuracy(dataset, method):
    file, (table, row) = CONFIGS / dataset / f"{method}.yaml", CELLS[method]
    (cell,) = grid.load_grid_cells(CONFIGS / "tables" / f"{table}.yaml", ["seed=0"], [row], [f"{dataset}-exp100"])
    assert get_canonical_settings(grid.load_grid_cells(file)[0].config) == get_canonical_settings(cell.config)

    key = {"table": table, "row": row, "column": f"{dataset}-exp100"}
    with (CONFIGS / "tables/published.csv").open(encoding="utf-8") as published:
        (error,) = [float(line["error"]) for line in csv.DictReader(published) if key.items() <= line.items()]
    assert f"{100 - error:.2f}% accuracy" in file.read_text(encoding="utf-8")


def test_cui_recipe():
    config = grid.load_grid_cells(CONFIGS / "cifar100/cb_focal.yaml")[0].config
    for mean, std in zip(config.data.mean, config.data.std, strict=True):
        assert [(x / 255 - mean) / std for x in (0, 128, 255)] == pytest.approx([-1, 0, 127 / 128])
    assert config.model.options == {"shortcut": "average", "init": "glorot", "width": 1}
    assert (config.optim.warmup_by, config.optim.scale_lr_from) == ("step", 128)
    assert (config.class_weights.beta, config.class_weights.normalize) == (0.9, "batch_size")


@pytest.mark.slow
def test_released_configs_keep_directory_names():
    released = read_yaml(Path(__file__).with_name("released_directory_names.yaml"))
    assert len(released) == 46
    actual = {file: build_experiment_name(grid.load_grid_cells(CONFIGS / file)[0].config) for file in released}
    assert actual == released


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("methods/*.yaml")), ids=lambda file: file.stem)
def test_method_config_combines_with_any_dataset(file, tmp_path):
    (tmp_path / "digits.yaml").write_text("data: {name: digits, factor: 5}")
    (tmp_path / "both.yaml").write_text(f"base: [digits.yaml, configs/methods/{file.name}]")
    config = grid.load_grid_cells(tmp_path / "both.yaml")[0].config
    for run_config in (config, *(parent.config for parent in config.parents)):
        assert (run_config.data.name, run_config.data.factor) == ("digits", 5)


def test_copied_config_loads_from_another_directory(tmp_path):
    copy = shutil.copy(CONFIGS / "cifar100/mislas.yaml", tmp_path)
    assert grid.load_grid_cells(copy)[0].config == grid.load_grid_cells(CONFIGS / "cifar100/mislas.yaml")[0].config


@pytest.mark.parametrize("overrides", [[], ["model.name=torchvision/resnet50", "optim.batch_size=64"]])
def test_baselines_differ_from_erm_only_in_named_settings(overrides):
    cells = grid.load_grid_cells(CONFIGS / "tables/baselines.yaml", ["seed=0", *overrides])
    configs = {cell.row: cell.config.to_dict() for cell in cells}
    expected_differences = {
        "AutoAugment": {"data.augment"},
        "Cosine rate": {"optim.curve"},
        "Weight average": {"optim.ema"},
        "Best": {"data.augment", "optim.curve", "optim.epochs", "optim.weight_decay"},
    }
    for row, config in configs.items():
        differences = {
            f"{section}.{key}"
            for section in ("data", "model", "optim", "class_weights")
            for key, value in config[section].items()
            if value != configs["ERM"][section][key]
        }
        assert differences == expected_differences.get(row, set()), row


def test_recipe_search_uses_holdout_and_student_distills_wide_teacher():
    cells = grid.load_grid_cells(CONFIGS / "holdout/best.yaml")
    assert all(cell.config.data.holdout for cell in cells)
    wide = {cell.column: cell.config for cell in cells if cell.row == "Wide teacher"}
    students = [cell for cell in cells if cell.row == "Student"]
    assert len(students) == 4
    for cell in students:
        assert (cell.config.model.name, cell.config.model.options["width"]) == ("resnet32", 1)
        assert cell.config.teachers[0].config == wide[cell.column]
