"""Tables in the layout of the papers: one row per method, one column per dataset, and error rates in the cells."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from string import ascii_lowercase
from typing import Any

from ...engine.config.grid import format_settings, format_sweep_label
from .experiments import Experiment, select_best_on_validation
from .grids import Placement
from .published import PaperTable, Position, get_recipe_key
from .renderers import Table, format_signed
from .row_labels import build_cell_labels, format_runtime_label, join_labels
from .tables import add_cost_columns, describe_overlap, get_version_notes

MAX_OVERVIEW_COLUMNS = 24  # a wider grid is easier to read in the tables of its datasets
_CAPTION_START = "Top-1 error in % after the last epoch: mean ± standard deviation (seeds)"


def group_by_recipe(experiments: Iterable[Experiment]) -> dict[str, dict[str, Experiment]]:
    """Index the experiments that are not refits by recipe key, and then by label suffix, which is usually empty."""
    groups: dict[str, dict[str, Experiment]] = defaultdict(dict)
    for experiment in experiments:
        if not experiment.refit:
            suffix = join_labels(format_runtime_label(experiment.settings), _format_version_marks(experiment))
            groups[get_recipe_key(experiment.settings)][suffix] = experiment
    return dict(groups)


def _format_version_marks(experiment: Experiment) -> str:
    return join_labels(experiment.code_mark, experiment.images_mark)


def build_paper_table(paper: PaperTable, experiments: Sequence[Experiment], shows_cost: bool) -> Table | None:
    """Build `paper`'s table with the measured and published errors. Return None if none of its recipes was run."""
    experiments_by_recipe = group_by_recipe(experiments)
    finished_count = sum(cell.recipe in experiments_by_recipe for cell in paper.cells.values())
    if not finished_count:
        return None
    cells: dict[Position, Experiment | None] = {}
    published_errors = {}
    for (row, column), cell in paper.cells.items():
        variants = experiments_by_recipe.get(cell.recipe, {})
        for suffix in dict.fromkeys(["", *variants]):
            position = (join_labels(row, suffix), column)
            cells[position] = variants.get(suffix)
            published_errors[position] = cell.error
    caption = (
        f"{_CAPTION_START}; below it the published error and ours minus that. "
        f"{finished_count} of {len(paper.cells)} cells have been run. Published in {paper.source}."
    )
    table = _build_error_table(paper.title, caption, cells, published_errors, {}, shows_cost or paper.shows_cost)
    for letter, (row_names, note) in zip(ascii_lowercase, paper.notes.items(), strict=False):
        table.notes.append(f"({letter}) {row_names}: {note}")
        for row_cells in table.rows:
            if row_cells[0] in row_names.split(", "):
                row_cells[0] += f" ({letter})"
    return table


def build_overview_table(
    placements: Sequence[Placement], experiments: Sequence[Experiment], shows_cost: bool
) -> Table | None:
    """Build a table without published errors. Return None if it would have one unnamed column, or too many."""
    experiments_by_key = defaultdict(list)
    for experiment in experiments:
        if not experiment.refit:
            experiments_by_key[experiment.key].append(experiment)
    cells: dict[Position, Experiment | None] = {}
    selected_points = {}
    for row, column, entry in build_cell_labels(placements):
        points = {
            experiment: placement.point
            for placement in entry.placements
            for experiment in experiments_by_key[placement.key]
        }
        if entry.is_sweep and (winner := select_best_on_validation(list(points))):
            position = (join_labels(row, _format_version_marks(winner)), column)
            cells[position] = winner
            selected_points[position] = format_settings(points[winner])
            continue
        for placement in entry.placements:
            label = format_sweep_label(row, placement.point)
            versions = experiments_by_key[placement.key]
            if not versions:
                cells[label, column] = None
            for experiment in versions:
                cells[join_labels(label, _format_version_marks(experiment)), column] = experiment

    column_count = len({column for _, column in cells})
    has_named_column = any(placement.column for placement in placements)
    if column_count > MAX_OVERVIEW_COLUMNS or (column_count < 2 and not has_named_column):
        return None
    caption = f"{_CAPTION_START}."
    if any(experiment.headline_metric != "accuracy" for experiment in experiments):
        caption += " Where a test set is imbalanced, the error is the mean over its classes."
    if selected_points:
        caption += " A sweep shows the setting that was best on validation."
    return _build_error_table("Overview", caption, cells, {}, selected_points, shows_cost)


def _build_error_table(
    title: str,
    caption: str,
    cells: Mapping[Position, Experiment | None],
    published_errors: Mapping[Position, float | None],
    selected_points: Mapping[Position, str],
    shows_cost: bool,
) -> Table:
    rows = list(dict.fromkeys(row for row, _ in cells))
    columns = list(dict.fromkeys(column for _, column in cells))
    finished = {position: experiment for position, experiment in cells.items() if experiment}
    table = Table(title, caption, [""], [[row] for row in rows], get_version_notes(finished.values()))
    for column in columns:
        column_experiments = (finished[row, column] for row in rows if (row, column) in finished)
        table.notes += [f"{column}: {note}" for note in describe_overlap(column_experiments)]
        texts, scores = [], []
        for row in rows:
            position = (row, column)
            experiment = finished.get(position)
            texts.append(_format_cell(experiment, published_errors.get(position), selected_points.get(position)))
            scores.append(round(experiment.headline.mean, 2) if experiment else None)
        table.add_column(column, texts, scores)
    if shows_cost:
        by_row = [[finished[row, column] for column in columns if (row, column) in finished] for row in rows]
        add_cost_columns(table, by_row)

    for (row, column), experiment in cells.items():
        error, std, seed_count = experiment.headline.to_error_rate() if experiment else (None, None, None)
        record: dict[str, Any] = {"row": row, "column": column, "error": error, "sd": std, "seeds": seed_count}
        if published_errors:
            published_error = record["published"] = published_errors[row, column]
            record["difference"] = None if error is None or published_error is None else error - published_error
        if selected_points:
            record["chosen"] = selected_points.get((row, column))
        table.records.append(record)
    return table


def _format_cell(experiment: Experiment | None, published_error: float | None, selected_point: str | None) -> str:
    if not experiment:
        return "" if published_error is None else f"–\n{published_error:.2f}"
    error = experiment.headline.to_error_rate()
    text = join_labels(error.format_with_seed_count(), experiment.reused_mark)
    if published_error is not None:
        return f"{text}\n{published_error:.2f}, {format_signed(error.mean - published_error)}"
    return f"{text}\n{selected_point}" if selected_point else text
