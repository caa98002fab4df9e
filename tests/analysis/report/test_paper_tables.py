"""When a run is compared with a published result, and the tables that are generated from results/."""

import re
from pathlib import Path

import pytest
from run_helpers import CHECKOUT
from synthetic_runs import LDAM_DRW, read_csv_rows, run_report, write_synthetic_run

from longtail.analysis.report import write_report
from longtail.analysis.report.experiments import collect_experiments
from longtail.analysis.report.paper_tables import build_paper_table
from longtail.analysis.report.published import PaperTable, PublishedCell, get_recipe_key
from longtail.scripts import readme_tables

# Loading the papers' grids takes about a second.
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("figure_specs")]


def test_recipe_is_compared_with_published_error_and_other_cells_show_only_that(tmp_path):
    for seed, correct in enumerate([76, 78, 80]):
        write_synthetic_run(tmp_path, LDAM_DRW | {"seed": seed}, (correct, correct))
    text = run_report(tmp_path)
    assert "| LDAM-DRW | 22.00 ± 2.00 (3)<br>22.97, −0.97 | –<br>11.84 |" in text
    assert "| ERM | –<br>29.64 | –<br>13.61 |" in text
    assert "1 of 72 cells" in text and "Table 5" not in text
    assert re.search(r"\| M-DRW \((\w)\) \|.*- \(\1\) [^\n]*holdout", text, re.DOTALL)
    (record,) = [record for record in read_csv_rows(tmp_path / "out/ldam_table2.csv") if record["error"]]
    assert list(record.values()) == ["LDAM-DRW", "cifar10-exp100", "22.0", "2.0", "3", "22.97", "-0.97"]
    assert r"22.00 $\pm$ 2.00 (3)\\22.97, $-$0.97" in (tmp_path / "out/report.tex").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("key", "value"),
    [("optim.epochs", 20), ("data.subset_seed", 1), ("data.holdout", 5), ("loss.scale", 10), ("mix.name", "mixup")],
)
def test_modified_recipe_is_not_compared_with_published_error(tmp_path, key, value):
    write_synthetic_run(tmp_path, LDAM_DRW | {key: value})
    text = run_report(tmp_path)
    assert "22.97" not in text and "LDAM-DRW" not in text
    assert f"{key}={value}" in text


def test_equivalent_config_matches_recipe_and_explicit_precision_gets_separate_row(tmp_path):
    equivalent_values = {"data.factor": 0.01, "schedule.start": 160, "runtime.device": "cpu"}
    write_synthetic_run(tmp_path, LDAM_DRW | equivalent_values, (70, 70))
    write_synthetic_run(tmp_path, LDAM_DRW | {"runtime.precision": "float32"}, (80, 80))
    text = run_report(tmp_path)
    assert "| LDAM-DRW | 30.00 (1)<br>22.97, +7.03 |" in text
    assert "| LDAM-DRW runtime.precision=float32 | 20.00 (1)<br>22.97, −2.97 |" in text


def test_refit_row_follows_run_and_is_not_in_paper_table(tmp_path):
    write_synthetic_run(tmp_path, {}, (70, 70))
    write_synthetic_run(tmp_path, {}, (90, 90), refit="smote")
    text = run_report(tmp_path)
    assert re.search(r"\| ERM \| 1 \| 70.00 .*\n\| ERM \+ smote \| 1 \| 90.00", text)
    assert "| ERM | 30.00 (1)<br>29.64" in text and "smote: one class was copied" in text


def test_paper_table_allows_cells_without_published_error(tmp_path):
    write_synthetic_run(tmp_path, {})
    (erm,), _ = collect_experiments([tmp_path])
    cells = {("A", "x"): PublishedCell(get_recipe_key(erm.settings), None), ("B", "x"): PublishedCell("other", None)}
    table = build_paper_table(PaperTable("name", "Title", "source", {}, cells, shows_cost=True), [erm], False)
    assert table.rows == [["A", "25.00 (1)", "0.46", "200", "200", "1.5"], ["B", "", "", "", "", ""]]


def test_readme_blocks_are_regenerated(tmp_path):
    erm = {"data.name": "cifar100"}
    write_synthetic_run(tmp_path, erm, (60, 20))
    write_synthetic_run(tmp_path, erm | {"seed": 1}, (62, 22))
    write_synthetic_run(tmp_path, erm, (50, 40), refit="crt")
    old = "".join(f"a\n<!-- results:{name} -->\nstale\n<!-- /results:{name} -->\n" for name in ("headline", "refits"))
    experiments, _ = collect_experiments([tmp_path])
    new = readme_tables.update_result_blocks(old, experiments)
    assert "| ERM | not run | 70.36 | 41.00 ± 1.41 (2) | 38.32 |" in new
    assert "| Class-balanced focal | not run | 74.57 | not run | 39.60 |" in new
    assert "| none (ERM) | 40.00 (1) | 60.0 |  | 20.0 |\n| crt | 45.00 (1) | 50.0 |  | 40.0 |" in new
    assert "1 of 72 in Cao" in new and "Device A" in new and "stale" not in new
    assert readme_tables.update_result_blocks(new, experiments) == new


def read_text_files(directory):
    paths = (path for path in directory.glob("[!.]*.*") if path.suffix not in (".png", ".pdf"))
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


@pytest.mark.parametrize(("records", "report"), [("runs", "report"), ("holdout", "report/holdout")])
def test_committed_report_is_up_to_date(tmp_path, monkeypatch, records, report):
    monkeypatch.chdir(CHECKOUT)
    if not Path("results", records).exists():
        pytest.skip(f"results/{records} does not exist")
    write_report([Path("results", records)], tmp_path)
    assert read_text_files(Path("results", report)) == read_text_files(tmp_path), "run scripts/results.sh"


def test_readme_table_is_up_to_date():
    if not (CHECKOUT / "results/runs").exists():
        pytest.skip("results/runs does not exist")
    text = (CHECKOUT / "README.md").read_text(encoding="utf-8")
    experiments, _ = collect_experiments([CHECKOUT / "results/runs"])
    assert "<!-- results:headline -->" in text
    assert text == readme_tables.update_result_blocks(text, experiments), "run scripts/results.sh"
