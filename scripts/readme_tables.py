"""Generates the tables of README.md and results/README.md, and the per-class figure. scripts/results.sh runs this."""

import re
from collections.abc import Sequence
from pathlib import Path

from longtail.analysis.report.experiments import Experiment, Run, collect_experiments, describe_hardware
from longtail.analysis.report.figures import Line, encode_figure, plot_per_class_accuracy
from longtail.analysis.report.paper_tables import group_by_recipe
from longtail.analysis.report.published import CONFIGS, PublishedCell, get_recipe_key, load_paper_tables
from longtail.analysis.report.renderers import format_markdown_table
from longtail.analysis.report.tables import get_per_class_values
from longtail.engine.config import grid
from longtail.engine.config.experiment_id import get_canonical_settings
from longtail.metrics.classification import SHOT_GROUPS
from longtail.utils.files import write_atomically
from longtail.utils.plotting import use_plot_style
from longtail.utils.text import escape_markdown

DATASET_TITLES = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100"}
BEST_CONFIG = "best.yaml"
PAGES = "README.md", "results/README.md"
# Maps each row of the README's table to a paper table and a row of that table.
PAPER_ROWS = {
    "ERM": ("ldam_table2", "ERM"),
    "Class-balanced focal": ("cb_table2", "Class-Balanced"),
    "LDAM-DRW": ("ldam_table2", "LDAM-DRW"),
    "Balanced softmax": ("modern_table", "Balanced softmax"),
    "LDAM-DRW + SAM": ("modern_table", "LDAM-DRW + SAM"),
    "Distillation": ("modern_table", "Distillation"),
    "MiSLAS": ("modern_table", "MiSLAS"),
    "BCL": ("modern_table", "BCL"),
    "ProCo": ("modern_table", "ProCo"),
    "RIDE (three experts)": ("modern_table", "RIDE"),
    "GLMC (four times as wide)": ("modern_table", "GLMC"),
}


def format_headline_table(experiments: Sequence[Experiment]) -> str:
    rows = []
    runs: list[Run] = []
    for method in [*PAPER_ROWS, BEST_CONFIG]:
        row = [method]
        for dataset in DATASET_TITLES:
            experiment = _find_experiment(experiments, method, dataset)
            row.append(experiment.headline.format_with_seed_count() if experiment else "not run")
            row.append(_format_published_accuracy(method, dataset))
            if experiment:
                runs.extend(experiment.seeds.values())
        rows.append(row)
    header = ["Imbalance 100"]
    for title in DATASET_TITLES.values():
        header += [title, "published"]

    recorded_recipes = group_by_recipe(experiments)
    coverage = []
    for table in load_paper_tables():
        recorded_count = sum(cell.recipe in recorded_recipes for cell in table.cells.values())
        coverage.append(f"{recorded_count} of {len(table.cells)} in {table.title}")
    caption = (
        f"Test accuracy in % after the last epoch: mean ± standard deviation (seeds), on {describe_hardware(runs)}."
    )
    return f"{format_markdown_table(header, rows)}\n\n{escape_markdown(caption)}\nCells run: {'; '.join(coverage)}."


def format_refit_table(experiments: Sequence[Experiment]) -> str:
    erm = _find_experiment(experiments, "ERM", "cifar100")
    refits = [
        experiment for experiment in experiments if erm and experiment.refit and experiment.settings == erm.settings
    ]
    if not erm or not refits:
        return "No refit of the CIFAR-100 ERM run has been recorded."
    # The baseline is restricted to the refitted seeds, so that the rows differ only in the classifier.
    refitted_runs = {seed: run for seed, run in erm.seeds.items() if any(seed in refit.seeds for refit in refits)}
    baseline = Experiment(erm.settings, refitted_runs or erm.seeds)
    rows = []
    for experiment in [baseline, *sorted(refits, key=lambda refit: -refit.headline.mean)]:
        row = [
            experiment.refit.method if experiment.refit else "none (ERM)",
            experiment.headline.format_with_seed_count(),
        ]
        for group in SHOT_GROUPS:
            statistics = experiment.get_statistics(group)
            row.append(f"{statistics.mean:.1f}" if statistics else "")
        rows.append(row)
    return format_markdown_table(["Refit", "Accuracy in % (seeds)", *map(str.capitalize, SHOT_GROUPS)], rows)


def update_result_blocks(markdown: str, experiments: Sequence[Experiment]) -> str:
    """Return `markdown` with the text between `<!-- results:NAME -->` and `<!-- /results:NAME -->` regenerated."""
    formatters = {"headline": format_headline_table, "refits": format_refit_table}
    return re.sub(
        r"(<!-- results:(\w+) -->).*?(<!-- /results:\2 -->)",
        lambda match: f"{match[1]}\n{formatters[match[2]](experiments)}\n{match[3]}",
        markdown,
        flags=re.DOTALL,
    )


def render_per_class_figure(experiments: Sequence[Experiment]) -> bytes | None:
    """Return a PNG of the per-class accuracy on CIFAR-100, or None if none of its methods has a record."""
    experiments_by_label = {}
    for method in "ERM", "LDAM-DRW", BEST_CONFIG:
        if experiment := _find_experiment(experiments, method, "cifar100"):
            experiments_by_label[f"{method}: {experiment.headline.mean:.1f}%"] = experiment
    if not experiments_by_label:
        return None
    lines = [
        Line(label, style_index, get_per_class_values(experiment))
        for style_index, (label, experiment) in enumerate(experiments_by_label.items())
    ]
    result = next(iter(experiments_by_label.values())).first.result
    with use_plot_style():
        return encode_figure(plot_per_class_accuracy("Long-tailed CIFAR-100, imbalance 100", lines, result), "png")


def update_pages(checkout: Path) -> None:
    experiments, _ = collect_experiments([checkout / "results" / "runs"])
    for page in PAGES:
        markdown = (checkout / page).read_text(encoding="utf-8")
        write_atomically(checkout / page, update_result_blocks(markdown, experiments).encode())
    if png := render_per_class_figure(experiments):
        write_atomically(checkout / "results" / "report" / "per_class.png", png)


def _find_experiment(experiments: Sequence[Experiment], method: str, dataset: str) -> Experiment | None:
    """Return the experiment of a README row on `dataset` with exponential imbalance 100, if it has a record."""
    if method == BEST_CONFIG:
        config_path = CONFIGS / dataset / BEST_CONFIG
        if not config_path.exists():
            return None
        recipe_key = get_recipe_key(get_canonical_settings(grid.load_grid_cells(config_path)[0].config))
    else:
        recipe_key = _get_paper_cell(method, dataset).recipe
    return group_by_recipe(experiments).get(recipe_key, {}).get("")


def _format_published_accuracy(method: str, dataset: str) -> str:
    error = None if method == BEST_CONFIG else _get_paper_cell(method, dataset).error
    return f"{100 - error:.2f}" if error else ""


def _get_paper_cell(method: str, dataset: str) -> PublishedCell:
    table_name, row = PAPER_ROWS[method]
    table = next(table for table in load_paper_tables() if table.name == table_name)
    return table.cells[row, f"{dataset}-exp100"]


if __name__ == "__main__":
    update_pages(Path())
