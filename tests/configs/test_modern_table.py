import csv
import os
from functools import cache

import pytest
from run_helpers import CHECKOUT

from longtail.engine.config import grid
from longtail.engine.config.experiment_id import get_canonical_settings

pytestmark = pytest.mark.slow

CONFIGS = CHECKOUT / "configs"
ROWS = {
    "ERM": "erm",
    "LDAM-DRW": "ldam_drw",
    "Balanced softmax": "balanced_softmax",
    "Logit adjustment": "logit_adjustment",
    "LDAM-DRW + SAM": "ldam_drw_sam",
    "MiSLAS": "mislas",
    "Distillation": "distill",
    "BCL": "bcl",
    "ProCo": "proco",
    "RIDE": "ride",
    "GLMC": "glmc",
}
COLUMNS = [f"{data}-exp{factor}" for data in ("cifar10", "cifar100") for factor in (100, 50, 10)]


@cache
def load_cells():
    return {
        (cell.row, cell.column): cell.config
        for cell in grid.load_grid_cells(CONFIGS / "tables/modern_table.yaml", ["seed=0"])
    }


def test_cells_and_parents_use_column_data():
    assert set(load_cells()) == {(row, column) for row in ROWS for column in COLUMNS}
    for (_, column), config in load_cells().items():
        for run_config in (config, *(parent.config for parent in config.parents)):
            data = run_config.data
            assert f"{data.name}-{data.imbalance}{data.factor:g}" == column
    assert os.access(CHECKOUT / "scripts/modern_table.sh", os.X_OK)


@pytest.mark.parametrize("data", ["cifar10", "cifar100"])
def test_method_configs_equal_exp100_cells(data):
    for row, name in ROWS.items():
        (cell,) = grid.load_grid_cells(CONFIGS / data / f"{name}.yaml")
        assert get_canonical_settings(cell.config) == get_canonical_settings(load_cells()[row, f"{data}-exp100"]), row


def test_teacher_is_balanced_softmax_cell():
    for column in COLUMNS:
        assert load_cells()["Distillation", column].teachers[0].config == load_cells()["Balanced softmax", column]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            "MiSLAS",
            {
                "head_smoothing": [0.3, 0.2, 0.1, 0.4, 0.3, 0.2],
                "tail_smoothing": [0, 0, 0, 0.1, 0, 0],
                "classifier_lr_factor": [0.5, 0.2, 0.2, 0.2, 0.1, 0.1],
                "update_batch_norm": [False] * 3 + [True] * 3,
            },
        ),
        (
            "GLMC",
            {
                "sampling_exponent": [0, 0, 0.2, 0, 0.2, 0.2],
                "weight_exponent": [1.2, 1.2, 1, 1.2, 1.2, 1.2],
                "consistency_weight": [1, 1, 2, 4, 6, 4],
            },
        ),
    ],
)
def test_each_column_has_reference_options(row, expected):
    assert {key: [load_cells()[row, column].method.options[key] for column in COLUMNS] for key in expected} == expected


def test_every_published_value_has_cell_and_source():
    with (CONFIGS / "tables/published.csv").open(encoding="utf-8") as file:
        lines = [line for line in csv.DictReader(file) if line["table"] == "modern_table"]
    cell_keys = [(line["row"], line["column"]) for line in lines]
    assert len(cell_keys) == len(set(cell_keys)) == 45
    assert set(cell_keys) <= set(load_cells()) and all(line["source"] for line in lines)
