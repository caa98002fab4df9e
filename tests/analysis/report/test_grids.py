"""The report of a grid: its row names, its sweeps, and what later commands retain of them."""

import json

import pytest
from run_helpers import CHECKOUT
from synthetic_runs import DIGITS, read_csv_rows, read_page, run_report, write_synthetic_run

from longtail.analysis.report import write_report
from longtail.analysis.report.grids import GridRecord
from longtail.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("figure_specs")

TABLE5 = CHECKOUT / "configs/tables/ldam_table5.yaml"
GRID = """
data: digits
grid:
  rows:
    Plain: {}
    Margins: {loss: ldam}
    Ours: {loss: focal, grid: {loss.gamma: [1, 2, 3]}}
  seed: [0, 1]
"""
HOLDOUT = "data.holdout=5"


def get_gamma_results(config):
    """Return results in which gamma=2 is best on validation, and gamma=3 on test."""
    gamma = int(config.loss.options.get("gamma", 0))
    correct = 60 + 10 * gamma + config.seed
    return {"correct": (correct, correct), "val_accuracy": 50 - abs(gamma - 2), "with_predictions": True}


@pytest.mark.slow
def test_shortened_paper_grid_gets_overview_without_published_errors(run_grid):
    def skip_last_cell(config):
        return None if (config.schedule.name, config.data.name) == ("drs", "cifar100") else {}

    text = run_grid(TABLE5, "optim.epochs=2", "seed=0", columns=["*-exp100"], get_results=skip_last_cell)
    assert "|  | cifar10-exp100 | cifar100-exp100 |" in text
    assert "| DRW | 25.00 (1) | 25.00 (1) |\n| DRS | 25.00 (1) |  |" in text
    assert "29.64" not in text and "differ from the paper's recipe" in text


@pytest.mark.slow
def test_paper_grid_gets_only_that_paper_table(run_grid):
    text = run_grid(TABLE5, "seed=0", columns=["cifar100-step100"])
    assert "61.05, −36.05" in text and "## Cao et al. 2019, Table 2" not in text and "Overview" not in text


@pytest.mark.slow
def test_column_names_reflect_overridden_dataset(run_grid, capsys):
    text = run_grid(TABLE5, "data.name=digits", "seed=0")
    assert "|  | digits-exp100 | digits-exp10 | digits-step100 | digits-step10 |\n" in text
    assert "cifar" not in text + capsys.readouterr().out


def test_extra_grid_axis_splits_rows(run_grid, tmp_path):
    text = run_grid("grid: {rows: {'=a|b': {}}, columns: {d: {data: digits}}, optim.lr: [0.1, 0.2]}")
    assert r"| =a\|b optim.lr=0.2 | 25.00 (1) |" in text and r"| =a\|b optim.lr=0.2 | 1 | 75.00 |" in text
    rows = [record["row"] for record in read_csv_rows(tmp_path / "reports/grid/overview.csv")]
    assert rows == ["'=a|b optim.lr=0.1", "'=a|b optim.lr=0.2"]


@pytest.mark.slow
def test_sweep_winner_is_selected_on_validation(run_grid, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = run_grid(GRID, HOLDOUT, get_results=get_gamma_results)
    assert "| Ours (gamma=2) | 2 | 50.00 ± 0.00 | 80.50 ± 0.71 |" in text
    assert "| Ours (gamma=3) | 2 | 49.00 ± 0.00 |  |" in text
    assert "Ours (gamma=2) is the best of 3 on validation" in text
    output = capsys.readouterr().out
    assert "80.50" in output and "90.50" not in text + output and max(map(len, output.split("\n"))) <= 80
    experiments = read_csv_rows(tmp_path / "reports/grid/experiments.csv")
    assert [record["lost_sweep"] for record in experiments] == list("00101")
    comparisons = read_csv_rows(tmp_path / "reports/grid/comparisons.csv")
    assert [record["name"] for record in comparisons] == ["Margins", "Ours (gamma=2)"]


@pytest.mark.slow
def test_sweep_has_no_winner_without_holdout(run_grid):
    text = run_grid(GRID, get_results=get_gamma_results)
    assert all(f"| Ours (gamma={gamma}) | 2 | {60 + 10 * gamma}.50" in text for gamma in (1, 2, 3))
    assert "No winner is selected for Ours" in text and "best of" not in text


def test_sweep_points_on_different_data_are_not_compared(run_grid):
    text = run_grid("data: digits\ngrid.rows: {Ours: {grid: {data.factor: [10, 20]}}}", HOLDOUT)
    assert "| Ours | 25.00 (1)<br>data.factor=10 | 25.00 (1)<br>data.factor=20 |" in text and "best of" not in text


@pytest.mark.slow
def test_sweep_winner_is_selected_on_common_seeds(run_grid):
    def get_results(config):
        if config.seed == 0:
            return get_gamma_results(config)
        return {"val_accuracy": 99} if config.loss.options.get("gamma") == 1 else None

    assert "Ours (gamma=2) is the best" in run_grid(GRID, HOLDOUT, get_results=get_results)


@pytest.mark.slow
def test_each_column_has_separate_winner_and_reference(run_grid):
    def get_results(config):
        gamma = config.loss.options.get("gamma", 0)
        is_large = config.model.name == "resnet56"
        return {"correct": (50 + 20 * is_large + int(gamma),) * 2, "val_accuracy": gamma if is_large else -gamma}

    columns = "  columns: {small: {model: resnet20}, large: {model: resnet56}}"
    text = run_grid(GRID + columns, HOLDOUT, get_results=get_results)
    assert "| Ours | 49.00 ± 0.00 (2)<br>loss.gamma=1 | 27.00 ± 0.00 (2)<br>loss.gamma=3 |" in text
    assert "| Ours model.name=resnet56 (gamma=3) | Plain model.name=resnet56 | +3.00 |" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "rows", "expected"),
    [
        ([], ["Margins"], "| Margins | 2 |"),
        (["seed=2"], ["Margins"], "| Margins | 3 |"),
        (["seed=2"], [], "| Margins | 3 |"),
        (["optim.epochs=3"], ["Margins"], "| Margins optim.epochs=3 | 2 |"),
        (["loss.gamma=[4]"], ["Ours"], "is the best of 4 on validation"),
        (["loss.gamma=4"], ["Ours"], "| Ours loss.gamma=4 | 2 |"),
    ],
)
def test_partial_rerun_retains_all_finished_rows(run_grid, overrides, rows, expected):
    run_grid(GRID, HOLDOUT, get_results=get_gamma_results)
    text = run_grid(GRID, HOLDOUT, *overrides, rows=rows, get_results=get_gamma_results)
    assert expected in text
    assert text.index("| Plain |") < text.index("| Margins |") < text.index("(gamma=2) |")


@pytest.mark.slow
def test_full_grid_drops_previous_rows_and_later_report_shows_their_overrides(run_grid, tmp_path):
    run_grid(GRID, "optim.epochs=2", rows=["Margins"])
    assert "epochs=2" not in run_grid(GRID.replace("    Margins: {loss: ldam}\n", ""))
    text = run_report(tmp_path)
    assert "| Plain | 2 |" in text and "| Margins optim.epochs=2 | 2 |" in text


@pytest.mark.slow
def test_later_report_retains_names_winner_and_reference(run_grid, tmp_path):
    grid_text = run_grid("x-reference: margins\nx-cost: true" + GRID, HOLDOUT, get_results=get_gamma_results)
    assert "compared with Margins" in grid_text and "Parameters (M)" in grid_text
    assert run_report(tmp_path) == grid_text
    assert "| Margins | 2 |" in read_page(write_report(list(tmp_path.glob("*-ldam-*")), tmp_path / "part"))


@pytest.mark.slow
def test_renamed_row_has_new_name(run_grid, tmp_path):
    run_grid(GRID)
    run_grid(GRID.replace("Ours", "Focal").replace("Plain", "ERM"), rows=["ERM"])
    text = run_report(tmp_path)
    assert "| ERM |" in text and "| Focal (gamma=1) |" in text and "Ours" not in text and "Plain" not in text


@pytest.mark.slow
def test_grid_record_survives_interruption_but_not_user_error(run_grid, tmp_path):
    def raise_user_error(config):
        raise UserError("invalid")

    def raise_after_first_row(config):
        if config.loss.name != "ce":
            raise KeyboardInterrupt
        return {}

    with pytest.raises(UserError, match="Did you mean 'Plain'"):
        run_grid("x-reference: Plane" + GRID)
    with pytest.raises(UserError):
        run_grid(GRID, get_results=raise_user_error)
    assert [path.name for path in tmp_path.iterdir()] == ["grid.yaml"]
    with pytest.raises(KeyboardInterrupt):
        run_grid(GRID, get_results=raise_after_first_row)
    assert "| Plain | 2 |" in run_report(tmp_path)


def test_stored_grid_record_round_trips(tmp_path):
    placement = {
        "folder": write_synthetic_run(tmp_path, DIGITS).parent.name,
        "row": "Ours",
        "column": "digits",
        "row_in_file": "Ours",
        "point": {"optim.lr": 0.1},
        "sweep": "1",
        "shared": {"optim.epochs": "5"},
        "in_report": False,
    }
    content = {"reference": "Ours", "shows_cost": True, "placements": [placement]}
    path = tmp_path / ".grids/grid.json"
    path.parent.mkdir()
    path.write_text(json.dumps(content))
    text = run_report(tmp_path)
    assert "| Ours (lr=0.1) | 1 | 75.00 |" in text and "Parameters (M)" in text
    GridRecord.read(path).write(path)
    assert json.loads(path.read_text()) == content


@pytest.mark.slow
def test_wide_grid_prints_all_cells_within_terminal_width(run_grid, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    run_grid(TABLE5, "seed=[0,1]")
    output = capsys.readouterr().out
    assert output.count("25.00 ± 0.00 (2)") == 24 and max(map(len, output.split("\n"))) <= 80
