"""Compare the grids in configs/tables with the published error rates and the papers' recipes."""

import csv
import os
from collections import defaultdict
from functools import cache

import pytest
from run_helpers import CHECKOUT

from longtail.engine.config import grid
from longtail.engine.config.experiment_id import get_canonical_settings
from longtail.engine.config.resolver import resolve_config

pytestmark = pytest.mark.slow

CELL_COUNTS = {"ldam_table2": 72, "ldam_table5": 24, "cb_table2": 72, "cb_beta_grid": 250}
CUI_RECIPE = {
    "data": {"mean": [128 / 255] * 3, "std": [128 / 255] * 3},
    "model": {"shortcut": "average", "init": "glorot"},
    "class_weights": {"normalize": "batch_size"},
    "optim": {"warmup_by": "step", "scale_lr_from": 128},
}


@cache
def load_runs(table):
    return grid.load_grid_cells(CHECKOUT / "configs" / "tables" / f"{table}.yaml")


@cache
def load_cell_settings(table):
    return {
        (cell.row, cell.column): get_canonical_settings(cell.config)
        for cell in load_runs(table)
        if cell.config.seed == 0
    }


@cache
def load_published_errors(table):
    with (CHECKOUT / "configs" / "tables" / "published.csv").open(encoding="utf-8") as file:
        lines = [line for line in csv.DictReader(file) if line["table"] == table]
    return {(line["row"], line["column"]): float(line["error"]) for line in lines}


@pytest.mark.parametrize("table", CELL_COUNTS)
def test_every_published_cell_has_three_seeds_and_a_script(table):
    assert len(load_published_errors(table)) == CELL_COUNTS[table]
    expected = [(*cell_key, seed) for cell_key in load_published_errors(table) for seed in range(3)]
    assert sorted((cell.row, cell.column, cell.config.seed) for cell in load_runs(table)) == sorted(expected)
    script = CHECKOUT / "scripts" / f"{table}.sh"
    assert f'configs/tables/{table}.yaml" "$@"' in script.read_text(encoding="utf-8")
    assert os.access(script, os.X_OK)


@pytest.mark.parametrize("table", CELL_COUNTS)
def test_column_names_match_their_data(table):
    for cell in load_runs(table):
        data, optim = cell.config.data, cell.config.optim
        balanced = data.imbalance == "none"
        assert cell.column == f"{data.name}-" + ("balanced" if balanced else f"{data.imbalance}{data.factor:g}")
        assert (optim.epochs, optim.decay, data.holdout) == (200, 0.1 if balanced else 0.01, 0)


@pytest.mark.parametrize(
    ("row", "column", "recipe", "method"),
    [
        ("ERM", "cifar10-exp100", {}, {}),
        ("LDAM-DRW", "cifar100-step10", {}, {"loss": {"name": "ldam"}, "schedule": {"name": "drw", "start": 160}}),
        ("CB RS", "cifar10-exp100", {}, {"schedule": {"name": "resample"}}),
        ("Focal", "cifar10-step100", {}, {"loss": {"name": "focal", "gamma": 1}}),
        ("CB RW", "cifar10-step100", {}, {"schedule": {"name": "reweight"}}),
        ("CB Focal", "cifar100-step10", {}, {"loss": {"name": "focal"}, "schedule": {"name": "reweight"}}),
        ("Focal", "cifar100-exp10", CUI_RECIPE, {"loss": {"name": "sigmoid_focal", "gamma": 1}}),
        ("CB RW", "cifar100-exp100", CUI_RECIPE, {"loss": {"name": "cb", "form": "softmax"}}),
        (
            "CB Focal",
            "cifar100-exp10",
            CUI_RECIPE,
            {"loss": {"name": "cb", "form": "focal", "gamma": 0.5}, "class_weights": {"beta": 0.999}},
        ),
    ],
)
def test_ldam_table2_cells_have_expected_recipe(row, column, recipe, method):
    name, subset = column.split("-")
    imbalance = subset.rstrip("01")
    data = recipe.get("data", {}) | {"name": name, "imbalance": imbalance, "factor": int(subset[len(imbalance) :])}
    assert load_cell_settings("ldam_table2")[row, column] == get_canonical_settings(
        resolve_config(recipe | method | {"data": data})
    )


@pytest.mark.parametrize(
    ("row", "loss", "exponent", "schedule"),
    [("HG-DRS", "hinge", 0, "drs"), ("LDAM-HG-DRS", "hinge", 0.25, "drs"), ("M-DRW", "ldam", 0, "drw")],
)
def test_margin_rows_differ_from_defaults_only_in_loss_and_schedule(row, loss, exponent, schedule):
    for cell in (cell for cell in load_runs("ldam_table2") if cell.row == row):
        config = cell.config.to_dict()
        assert (config["loss"]["name"], config["loss"]["exponent"]) == (loss, exponent)
        raw_config = {
            "data": {key: config["data"][key] for key in ("name", "imbalance", "factor")},
            "loss": config["loss"],
        }
        assert get_canonical_settings(cell.config) == get_canonical_settings(
            resolve_config(raw_config | {"schedule": {"name": schedule}})
        )


def test_value_published_in_two_tables_is_one_experiment():
    """Table 2 of Cui et al. repeats values of their appendix. The tables of Cao et al. repeat each other and Cui's."""

    def find_appendix_errors(table, cell_key):
        matches = [
            other
            for other, values in load_cell_settings("cb_beta_grid").items()
            if values == load_cell_settings(table)[cell_key]
        ]
        return [load_published_errors("cb_beta_grid")[other] for other in matches]

    quoted = [("cb_table2", cell_key) for cell_key in load_cell_settings("cb_table2") if "exp" in cell_key[1]]
    quoted += [
        ("ldam_table2", key)
        for key in load_cell_settings("ldam_table2")
        if key[0] in ("Focal", "CB RW", "CB Focal") and "exp" in key[1]
    ]
    assert len(quoted) == 72
    for table, cell_key in quoted:
        assert find_appendix_errors(table, cell_key) == [load_published_errors(table)[cell_key]], cell_key
    for cell_key in (cell_key for cell_key in load_cell_settings("ldam_table5") if cell_key[0] == "ERM"):
        assert load_cell_settings("ldam_table5")[cell_key] == load_cell_settings("ldam_table2")[cell_key]


def test_beta_grid_has_no_duplicates_and_minima_match_cb_table2():
    assert len({str(values) for values in load_cell_settings("cb_beta_grid").values()}) == 250
    errors = defaultdict(list)
    for (_, column), error in load_published_errors("cb_beta_grid").items():
        errors[column].append(error)
    for column, column_errors in errors.items():
        assert min(column_errors) == load_published_errors("cb_table2")["Class-Balanced", column]


@pytest.mark.parametrize("data", ["cifar10", "cifar100"])
@pytest.mark.parametrize(
    ("name", "table", "row"),
    [
        ("erm", "ldam_table2", "ERM"),
        ("ldam", "ldam_table2", "LDAM"),
        ("ldam_drw", "ldam_table2", "LDAM-DRW"),
        ("m_drw", "ldam_table2", "M-DRW"),
        ("ce_drw", "ldam_table5", "DRW"),
        ("ce_drs", "ldam_table5", "DRS"),
        ("cb_focal", "cb_table2", "Class-Balanced"),
    ],
)
def test_method_configs_equal_their_table_cells(data, name, table, row):
    (cell,) = grid.load_grid_cells(CHECKOUT / "configs" / data / f"{name}.yaml")
    assert get_canonical_settings(cell.config) == load_cell_settings(table)[row, f"{data}-exp100"]
