"""Expansion of a grid into its cells."""

from pathlib import Path

import pytest

from longtail.engine.config.grid import Grid
from longtail.utils.errors import UserError

PRODUCT = "grid: {schedule.name: [erm, drw], seed: [0, 1]}"
TABLE = """
x-wide: &wide {loss: ldam, loss.max_margin: 0.9}
optim.lr: 1
grid:
  rows:
    ERM:
    Wide (m = [0.9]): {<<: *wide, optim.lr: 2, columns: {a-1: null, b-1: {optim.lr: 4}}}
  columns:
    a-1: {data.factor: 10}
    a-2: {data.factor: 20}
    b-1: {optim.lr: 3}
"""


@pytest.fixture
def load_grid(tmp_path, monkeypatch):
    """A function that writes YAML to grid.yaml in the working directory, and loads it with overrides."""
    monkeypatch.chdir(tmp_path)

    def load(text, *overrides):
        Path("grid.yaml").write_text(text or "seed: 0")
        return Grid(Path("grid.yaml"), overrides)

    return load


def format_runs(grid):
    return " ".join(f"{cell.config.schedule.name}{cell.config.seed}" for cell in grid.resolve_cells())


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        (PRODUCT, "", "erm0 erm1 drw0 drw1"),
        ("grid: {schedule: {Name: [erm, drw]}, Seed: [0, 1]}", "SEED=5", "erm5 drw5"),
        ("grid: {schedule: [erm, drw], seed: [0, 1]}", "schedule.name=drs", "drs0 drs1"),
        ("grid: {schedule: [{name: erm}, {name: drw, start: 3}]}", "", "erm0 drw0"),
        ("schedule.start: 3\n" + PRODUCT, "seed=0", "erm0 drw0"),
        (PRODUCT, "seed=[3,4] schedule=drs", "drs3 drs4"),
        (PRODUCT, "schedule.name=drw seed=2", "drw2"),
        ("", "grid.schedule.name=[drw,drs]", "drw0 drs0"),
        ("", "seed=[1,2]", "erm1 erm2"),
        ("grid: {seed: [1, 1, 2]}", "", "erm1 erm2"),
    ],
)
def test_axes_and_overrides(load_grid, text, overrides, expected):
    grid = load_grid(text, *overrides.split())
    assert grid
    assert format_runs(grid) == expected


def test_file_overrides_inherited_grid(load_grid):
    Path("base.yaml").write_text(PRODUCT)
    assert format_runs(load_grid("base: base.yaml\nseed: 7")) == "erm7 drw7"
    assert format_runs(load_grid("base: base.yaml\ngrid.seed: [8]")) == "erm8 drw8"
    for single_run in (load_grid("base: base.yaml\ngrid: null"), load_grid(PRODUCT, "grid=null"), load_grid("")):
        assert not single_run
        assert format_runs(single_run) == "erm0"


def test_axis_with_list_values(load_grid):
    def list_milestones(*overrides):
        cells = load_grid("grid.optim.milestones: [[1], [2]]", *overrides).resolve_cells()
        return [cell.config.optim.milestones for cell in cells]

    assert list_milestones() == [(1,), (2,)]
    assert list_milestones("optim.milestones=[3,4]") == [(3, 4)]
    assert list_milestones("optim.milestones=[[3],[4]]") == [(3,), (4,)]


def test_precedence_of_rows_columns_and_overrides(load_grid):
    cells = load_grid(TABLE).resolve_cells()
    actual = [
        (cell.row[:4], cell.column, cell.config.loss.name, cell.config.data.factor, cell.config.optim.lr)
        for cell in cells
    ]
    assert actual == [
        ("ERM", "a-1", "ce", 10, 1),
        ("ERM", "a-2", "ce", 20, 1),
        ("ERM", "b-1", "ce", 100, 3),
        ("Wide", "a-2", "ldam", 20, 2),
        ("Wide", "b-1", "ldam", 100, 4),
    ]
    assert {cell.config.optim.lr for cell in load_grid(TABLE, "grid.optim.lr=[5]").resolve_cells()} == {5}
    assert {cell.config.optim.lr for cell in load_grid(TABLE, "optim.lr=6").resolve_cells()} == {6}


def test_patterns_select_rows_and_columns(load_grid):
    table = load_grid(TABLE)
    assert [cell.column for cell in table.resolve_cells(["erm"], ["A-*"])] == ["a-1", "a-2"]
    assert [cell.column for cell in table.resolve_cells(["Wide (m = [0.9])"], ["*-1"])] == ["b-1"]
    with pytest.raises(UserError, match="Did you mean 'ERM'"):
        table.resolve_cells(["EMR"])
    with pytest.raises(UserError, match="empty"):
        table.resolve_cells(["wide*"], ["a-1"])


def test_row_base_contributes_only_explicit_keys(load_grid):
    Path("method.yaml").write_text("loss: ldam")
    text = "data: cifar100\noptim.epochs: 7\ngrid.rows: {A: {base: method.yaml}, B: {}}"
    configs = [cell.config for cell in load_grid(text).resolve_cells()]
    actual = [(config.loss.name, config.data.name, config.optim.epochs) for config in configs]
    assert actual == [("ldam", "cifar100", 7), ("ce", "cifar100", 7)]


SWEEP = "grid: {rows: {ERM: {}, Focal: {loss: focal, grid: {loss.gamma: [1, 2]}}}, seed: [0, 1]}"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("seed=0", ["ERM, seed 0", "Focal (gamma=1), seed 0", "Focal (gamma=2), seed 0"]),
        ("seed=1 loss.gamma=[3]", ["ERM, seed 1", "Focal (gamma=3), seed 1"]),
        (
            "seed=0 loss.gamma=[3] grid.optim.lr=[1,2]",
            [f"{row}, optim.lr={lr}, seed 0" for row in ("ERM", "Focal (gamma=3)") for lr in (1, 2)],
        ),
    ],
)
def test_sweep_applies_only_to_one_row(load_grid, overrides, expected):
    cells = load_grid(SWEEP, *overrides.split()).resolve_cells()
    assert [cell.label for cell in cells] == expected
    assert all(cell.config.loss.options.get("gamma") == cell.point.get("loss.gamma") for cell in cells)


def test_sweep_id_ignores_seed_and_swept_values(load_grid):
    def get_sweep_ids(*overrides):
        return {cell.sweep for cell in load_grid(SWEEP, *overrides).resolve_cells(["Focal"])}

    assert len(get_sweep_ids()) == 1
    assert get_sweep_ids() == get_sweep_ids("loss.gamma=[5]", "runtime.device=cpu", "seed=4")
    assert len(get_sweep_ids() | get_sweep_ids("grid.optim.lr=[1,2]")) == 3
    assert get_sweep_ids("loss.gamma=5") == {""}
    assert {cell.row for cell in load_grid(SWEEP, "loss.gamma=5").resolve_valid_cells()} == {"Focal"}


@pytest.mark.parametrize(
    ("override", "row", "columns"),
    [
        ("optim.epochs=2", "LDAM", ["cifar10-exp100", "CIFAR-10", "small"]),
        ("data.factor=100.0", "LDAM", ["cifar10-exp100", "CIFAR-10", "small"]),
        ("data.name=digits", "LDAM", ["digits-exp100", "digits-balanced", "small (data.name=digits)"]),
        ("data.factor=50", "LDAM", ["cifar10-exp50", "CIFAR-10", "small"]),
        ("loss=ce", "LDAM (loss.name=ce)", ["cifar10-exp100", "CIFAR-10", "small"]),
    ],
)
def test_row_and_column_names_reflect_overrides(load_grid, override, row, columns):
    text = """
    grid.rows: {LDAM: {loss: ldam}}
    grid.columns:
      cifar10-exp100: {data: {name: cifar10, factor: 100}}
      CIFAR-10: {data: {name: cifar10, imbalance: none}, optim.decay: 0.1}
      small: {data: cifar10, model: resnet20}
    """
    assert [(cell.row, cell.column) for cell in load_grid(text, override).resolve_cells()] == [
        (row, name) for name in columns
    ]


AXIS_100 = list(range(1, 101))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {}", "The grid is empty"),
        ("grid: {seed: []}", "one or more values"),
        ("grid: {seed: 3}", "one or more values"),
        ("grid: [1, 2]", "should be a mapping"),
        ("grid: {rows: {}}", "grid.rows is {}"),
        ("grid: {rows: [a, b]}", "should be a mapping of `name: ...` entries"),
        ("grid: {optim.lrr: [1]}", "grid.optim.lrr: .*Did you mean 'lr'"),
        ("grid: {rows: {A: {optim.lrr: 1}}}", "grid.rows.A: .*Did you mean 'lr'"),
        ("grid: {rows: {A: {columns: {c: null}}}, columns: {b: {}}}", "Unknown column 'c'"),
        ("grid: {rows: {A: {grid.seed: [1]}}}", "cannot contain `seed`"),
        ("grid: {rows: {A: {grid: {optim.lr: 1}}}}", "grid.rows.A.grid.optim.lr is 1, but it should list"),
        ("grid: {rows: {A: {grid: {optim.lrr: [1]}}}}", "grid.rows.A.grid.optim.lrr: .*Did you mean 'lr'"),
        (f"grid: {{rows: {{A: {{grid: {{optim.lr: {AXIS_100}, data.factor: {AXIS_100}}}}}}}, seed: [0, 1]}}", "20,000"),
        ("grid: {columns: {A: {grid.optim.lr: [1]}}}", "cannot contain a grid"),
        ("grid: {rows: {A: {base: grid.yaml}}}", "cannot contain a grid"),
        ("grid: {loss.name: [focal, ce], loss.gamma: [2]}", "at loss.name=ce, loss.gamma=2: Unknown ce loss key"),
        (f"grid: {{seed: {AXIS_100}, optim.lr: {AXIS_100}, data.factor: {AXIS_100}}}", "1,000,000 runs.*10,000"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_grid_is_rejected(load_grid, text, message):
    with pytest.raises(UserError, match=message):
        load_grid(text).resolve_cells()
