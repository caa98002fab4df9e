"""The tables of one dataset: accuracy, cost, comparison with a reference row, calibration, sweeps and classes."""

import statistics
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...engine.config.grid import format_settings
from ...metrics.classification import SHOT_GROUPS, sort_classes_by_count
from ...metrics.paired_test import Difference, apply_holm_correction, compare_outcomes
from ...metrics.sample import GroupedSample
from ...storage.result import Interval
from ...utils.text import format_list
from .data_groups import DataGroup, Row, Sweep
from .experiments import REUSED_MARK, Experiment, Outcomes, describe_hardware, read_all_seeds, read_outcomes
from .renderers import Table, format_signed

# metric: (header, decimal places, whether higher is better)
PROBABILITY_COLUMNS = {
    "ece": ("ECE (%)", 2, False),
    "nll": ("NLL", 3, False),
    "auroc": ("AUROC", 3, True),
    "auprc": ("AUPRC", 3, True),
}
# key of `_compute_cost`: (header, scale, decimal places)
COST_COLUMNS = {
    "parameters": ("Parameters (M)", 1e-6, 2),
    "epochs": ("Epochs", 1, 0),
    "passes": ("Passes", 1, 0),
    "training_seconds": ("Minutes", 1 / 60, 1),
}

_OTHER_IMAGES = "overlap.other_images"  # the path of `OtherImageScores` in `SplitScores`
_STATISTICS_CAPTION = "mean ± standard deviation over seeds"
_COST_NOTE = (
    "Parameters are those at test time. Passes counts how often each training image goes through a network. "
    "Epochs, passes and minutes of training include first stages and teachers."
)
_CODE_NOTE = (
    "Rows marked (code ...) or (weights ...) have equal settings but different code, initial weights or teachers, "
    "so they are not averaged."
)
_REUSED_NOTE = f"{REUSED_MARK} Includes runs whose code, data or parent has changed since; --reuse accepted the change."
_SINGLE_SEED_NOTE = "An interval requires at least two seeds in both rows."
_NO_PREDICTIONS_NOTE = "There is no interval for runs that lack saved predictions."
_SINGLE_GROUP_NOTE = "There is no interval, because all test images are in one group of related images."
_DIFFERENT_IMAGES_NOTE = "There is no interval for runs with different test images."


def get_version_notes(experiments: Collection[Experiment]) -> list[str]:
    """Return the notes that explain the marks in the labels of `experiments`."""
    notes = []
    if any(experiment.code_mark for experiment in experiments):
        notes.append(_CODE_NOTE)
    if any(experiment.reused_mark for experiment in experiments):
        notes.append(_REUSED_NOTE)
    return notes


def describe_overlap(experiments: Iterable[Experiment]) -> list[str]:
    """Return a note for each predefined split of `experiments` that has images related to training images."""
    notes = []
    for run in (run for experiment in experiments for run in experiment.runs):
        for split_name, scores in {"test": run.result.test, "validation": run.result.val}.items():
            if scores and scores.overlap:
                notes.append(
                    f"{scores.overlap.image_count:,} of the {sum(scores.support):,} {split_name} images are related "
                    "to training images, for example by group, which can inflate the accuracy."
                )
    return list(dict.fromkeys(notes))


def _describe_groups(rows: Sequence[Row]) -> list[str]:
    """Return a note on the unit of the intervals, if the test images are grouped."""
    all_scores = [run.result.test for row in rows for run in row.experiment.runs]
    group_counts = [scores.group_count for scores in all_scores if scores.group_count]
    if not group_counts:
        return []
    counts = f"test images: {sum(all_scores[0].support):,}; groups: {min(group_counts):,}"
    return [f"The unit of the intervals is the group of related images ({counts})."]


def _describe_untested_classes(group: DataGroup) -> list[str]:
    result = group.rows[0].experiment.first.result
    names = [name for name, count in zip(result.class_names, result.test.support, strict=True) if not count]
    return [f"Excluded from the means, with no test images: {format_list(names)}."] if names else []


def _add_overlap_column(table: Table, rows: Sequence[Row]) -> None:
    """Append the balanced accuracy on the test images that are unrelated to the training images, and explain it."""
    header = "Without overlap"
    _add_metric_column(table, rows, header, f"{_OTHER_IMAGES}.balanced_accuracy", "test")
    table.notes += describe_overlap(row.experiment for row in rows)
    for overlap in (row.experiment.first.result.test.overlap for row in rows):
        if header in table.header and overlap and overlap.other_images:
            table.notes.append(
                f"{header} is the balanced accuracy on the other {overlap.other_images.image_count:,} test images, "
                f"in {overlap.other_images.class_count:,} of the classes."
            )
            break


def _create_table(rows: Sequence[Row], title: str, caption: str) -> Table:
    cells = [[row.label, str(len(row.experiment.seeds))] for row in rows]
    return Table(title, caption, ["", "Seeds"], cells, get_version_notes([row.experiment for row in rows]))


def _add_metric_column(
    table: Table,
    rows: Sequence[Row],
    header: str,
    metric: str,
    split: str,
    digits: int = 2,
    higher_is_better: bool = True,
) -> None:
    """Append a column with the statistics of `metric`, unless no row has it."""
    values = [row.experiment.get_statistics(metric, split) for row in rows]
    if any(values):
        sign = 1 if higher_is_better else -1
        scores = [round(sign * value.mean, digits) if value else None for value in values]
        table.add_column(header, (value.format(digits) if value else "" for value in values), scores)


def build_accuracy_table(group: DataGroup, shows_cost: bool) -> Table:
    rows = group.rows
    caption = (
        f"Accuracy in % after the last epoch, {_STATISTICS_CAPTION}. "
        "Classes with many training images have over 100, medium ones 20 to 100, and few under 20."
    )
    table = _create_table(rows, group.title, caption)
    # Hyperparameters are selected on the validation split, so its column comes first.
    _add_metric_column(table, rows, "Val balanced accuracy", "balanced_accuracy", "val")
    prefix = "test " if any(row.experiment.first.result.val for row in rows) else ""
    for metric in dict.fromkeys([rows[0].experiment.headline_metric, "accuracy", *SHOT_GROUPS]):
        _add_metric_column(table, rows, (prefix + metric.replace("_", " ")).capitalize(), metric, "test")
    _add_overlap_column(table, rows)
    if shows_cost:
        add_cost_columns(table, [[row.experiment] for row in rows])
    table.notes += _describe_untested_classes(group) + _describe_sweep_winners(group)
    table.provenance = _describe_provenance(group) + _describe_unresolved_sweeps(group)
    table.records = [_build_experiment_record(group, row) for row in group.all_rows]
    return table


def _describe_sweep_winners(group: DataGroup) -> list[str]:
    return [
        f"{sweep.winner.label} is the best of {len(sweep.rows)} on validation."
        for sweep in group.sweeps
        if sweep.winner
    ]


def _describe_unresolved_sweeps(group: DataGroup) -> list[str]:
    return [
        f"No winner is selected for {sweep.name}, because there is no validation split. Set data.holdout to create one."
        for sweep in group.sweeps
        if not sweep.winner
    ]


def _describe_provenance(group: DataGroup) -> list[str]:
    notes = [f"All have {format_settings(group.shared_settings)}."] if group.shared_settings else []
    notes.append(f"Trained on {describe_hardware(run for row in group.rows for run in row.experiment.runs)}.")
    for row in group.rows:
        if refit := row.experiment.refit:
            notes += [f"{refit.method}: {note}" for note in refit.notes]
    return list(dict.fromkeys(notes))


def _build_experiment_record(group: DataGroup, row: Row) -> dict[str, Any]:
    """Return the line of experiments.csv for `row`."""
    experiment = row.experiment
    intervals = [[run.result.test.balanced_accuracy_interval] for run in experiment.runs]
    ((low, high),) = _average_intervals(intervals)
    return {
        "data": group.title,
        "name": row.label,
        "seeds": len(experiment.seeds),
        **_get_metric_fields(experiment, ("accuracy", "balanced_accuracy", *SHOT_GROUPS)),
        "settings": row.differences,
        "shared_settings": format_settings(group.shared_settings),
        **_get_metric_fields(experiment, PROBABILITY_COLUMNS),
        "test_balanced_accuracy_low": low,
        "test_balanced_accuracy_high": high,
        **_get_group_fields(experiment),
        **_compute_cost(experiment),
        "code": experiment.code_digest,
        "reused": int(bool(experiment.reused_mark)),
        "lost_sweep": int(row.lost_sweep),
    }


def _get_metric_fields(experiment: Experiment, metrics: Collection[str]) -> dict[str, float | None]:
    fields: dict[str, float | None] = {}
    for split in ("test", "val") if experiment.first.result.val else ("test",):
        for metric in metrics:
            mean, std, _ = experiment.get_statistics(metric, split) or (None, None, 0)
            fields |= {f"{split}_{metric}": mean, f"{split}_{metric}_sd": std}
    return fields


def _get_group_fields(experiment: Experiment) -> dict[str, float | None]:
    """Return the columns that exist only for grouped or overlapping test images."""
    scores = experiment.first.result.test
    fields: dict[str, float | None] = {"test_groups": scores.group_count} if scores.group_count else {}
    if scores.overlap:
        fields["test_overlap_images"] = scores.overlap.image_count
        for metric in ("accuracy", "balanced_accuracy"):
            mean, std, _ = experiment.get_statistics(f"{_OTHER_IMAGES}.{metric}") or (None, None, 0)
            fields |= {f"test_{metric}_without_overlap": mean, f"test_{metric}_without_overlap_sd": std}
    return fields


def _average_intervals(intervals_by_seed: Sequence[Sequence[Interval | None]]) -> list[list[Any]]:
    """Average both bounds of each interval over the seeds. The bounds are None if any seed lacks the interval."""
    bounds = np.array([[interval or (np.nan, np.nan) for interval in intervals] for intervals in intervals_by_seed])
    return np.ma.masked_invalid(bounds.mean(0)).tolist()


def _compute_cost(experiment: Experiment) -> dict[str, float | None]:
    """Return the cost of one run, including its previous stages and teachers.

    A refit has the epochs and passes of its run. It has no training time, since its result records only the refit's.
    """
    result = experiment.first.result
    stages = [result, *result.parents]
    seconds = [sum(stage.seconds for stage in (run.result, *run.result.parents)) for run in experiment.runs]
    return {
        "parameters": result.parameters,
        "epochs": sum(stage.epochs for stage in stages),
        "passes": sum(stage.epochs * stage.passes for stage in stages),
        "training_seconds": None if experiment.refit else statistics.fmean(seconds),
    }


def add_cost_columns(table: Table, experiments_by_row: Sequence[Sequence[Experiment]]) -> None:
    """Append `COST_COLUMNS`. A row with experiments on several datasets shows the range of their costs."""
    costs_by_row = [list(map(_compute_cost, experiments)) for experiments in experiments_by_row]
    for key, (header, scale, digits) in COST_COLUMNS.items():
        table.add_column(
            header, (_format_range((cost[key] for cost in costs), scale, digits) for costs in costs_by_row)
        )
    table.notes.append(_COST_NOTE)
    runs = [run for experiments in experiments_by_row for experiment in experiments for run in experiment.runs]
    if len({run.result.environment.hardware for run in runs}) > 1:
        table.notes.append(f"The minutes cannot be compared, as the hardware differs: {describe_hardware(runs)}.")


def _format_range(values: Iterable[float | None], scale: float, digits: int) -> str:
    scaled = [value * scale for value in values if value is not None]
    if not scaled:
        return ""
    low, high = f"{min(scaled):,.{digits}f}", f"{max(scaled):,.{digits}f}"
    return low if low == high else f"{low} to {high}"


class Comparison(NamedTuple):
    row: Row
    reference: Row
    mean_difference: float
    test: Difference | None = None
    untested_reason: str = ""

    def format_interval(self) -> str:
        return f"[{format_signed(self.test.low)}, {format_signed(self.test.high)}]" if self.test else ""

    @property
    def p_value(self) -> float | None:
        return self.test.p_value if self.test else None


def compare_rows(group: DataGroup, skipped: list[str]) -> list[Comparison]:
    """Compare each row with the reference row. Messages about corrupt predictions are appended to `skipped`."""

    @cache
    def load_outcomes(experiment: Experiment) -> list[Outcomes] | None:
        return read_all_seeds(read_outcomes, experiment, skipped)

    def compare_row(row: Row) -> Comparison:
        # If the reference row is split, by model for example, use the part that is most similar to `row`.
        reference_row = min(group.references, key=lambda other: _compute_distance(row.experiment, other.experiment))
        candidate, reference = row.experiment, reference_row.experiment
        comparison = Comparison(row, reference_row, candidate.headline.mean - reference.headline.mean)
        if min(len(candidate.seeds), len(reference.seeds)) < 2:
            return comparison._replace(untested_reason=_SINGLE_SEED_NOTE)
        if not ((candidate_outcomes := load_outcomes(candidate)) and (reference_outcomes := load_outcomes(reference))):
            return comparison._replace(untested_reason=_NO_PREDICTIONS_NOTE)
        all_outcomes, labels = candidate_outcomes + reference_outcomes, candidate_outcomes[0].labels
        if not all(np.array_equal(labels, outcomes.labels) for outcomes in all_outcomes):
            return comparison._replace(untested_reason=_DIFFERENT_IMAGES_NOTE)
        # The runs have the same images, but not all of them may have recorded the groups. Use the coarsest grouping.
        groupings = [outcomes.group_ids for outcomes in all_outcomes if outcomes.group_ids is not None]
        sample = GroupedSample(labels, min(groupings, key=lambda group_ids: len(np.unique(group_ids)), default=None))
        if sample.is_grouped and sample.group_count == 1:
            return comparison._replace(untested_reason=_SINGLE_GROUP_NOTE)
        test = compare_outcomes(
            np.stack([outcomes.is_correct for outcomes in candidate_outcomes]),
            np.stack([outcomes.is_correct for outcomes in reference_outcomes]),
            sample,
            same_seeds=candidate.seeds.keys() == reference.seeds.keys(),
        )
        return comparison._replace(test=test)

    return [compare_row(row) for row in group.rows if row not in group.references]


def _compute_distance(experiment: Experiment, other: Experiment) -> tuple[int, bool]:
    """Return the number of differing settings and, to break ties, whether the code differs."""
    difference_count = sum(other.settings.get(key) != value for key, value in experiment.settings.items())
    return difference_count, experiment.code_digest != other.code_digest


def build_comparison_table(group: DataGroup, comparisons: list[Comparison]) -> Table:
    p_values = {comparison.row: comparison.test.p_value for comparison in comparisons if comparison.test}
    holm_p_values = dict(zip(p_values, apply_holm_correction(list(p_values.values())), strict=True))
    reference = group.references[0]
    reference_name = reference.label if len(group.references) == 1 else reference.base_name
    metric = reference.experiment.headline_metric.replace("_", " ")
    caption = f"Test {metric} minus that of {reference_name}, in points."
    if p_values:
        caption += " The interval and the two-sided p-value account for both seeds and test images."
    notes = list(dict.fromkeys(comparison.untested_reason for comparison in comparisons if not comparison.test))
    notes += _describe_groups(group.rows) if p_values else []
    notes += describe_overlap(row.experiment for row in group.rows)
    notes += get_version_notes([row.experiment for row in group.rows])
    cells = [[comparison.row.label] for comparison in comparisons]
    table = Table(f"{group.title}, compared with {reference_name}", caption, [""], cells, notes)

    if len(group.references) > 1:
        table.add_column("Reference", (comparison.reference.label for comparison in comparisons))
    gains = [round(comparison.mean_difference, 2) for comparison in comparisons]
    # If no gain is positive, the reference is best and no cell is highlighted.
    table.add_column("Difference", map(format_signed, gains), gains if max(gains) > 0 else ())
    table.add_column("95% interval", (comparison.format_interval() for comparison in comparisons))
    table.add_column("p", (_format_p_value(comparison.p_value) for comparison in comparisons))
    if len(p_values) > 1:
        table.add_column("p (Holm)", (_format_p_value(holm_p_values.get(comparison.row)) for comparison in comparisons))
        table.caption += f" Holm's p is corrected for {len(p_values)} comparisons."
    table.records = [
        {
            "data": group.title,
            "name": comparison.row.label,
            "reference": comparison.reference.label,
            "difference": comparison.mean_difference,
            "low": comparison.test and comparison.test.low,
            "high": comparison.test and comparison.test.high,
            "p": comparison.p_value,
            "p_holm": holm_p_values.get(comparison.row),
        }
        for comparison in comparisons
    ]
    return table


def _format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return ""
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def build_summary_table(group: DataGroup, comparisons: Sequence[Comparison]) -> Table:
    """Build the table that a grid on one dataset prints to the terminal."""
    rows = group.rows
    metric = rows[0].experiment.headline_metric
    table = _create_table(rows, group.title, f"{metric.replace('_', ' ')} in %, {_STATISTICS_CAPTION}.")
    validation_scores = [row.experiment.validation_score for row in rows]
    if any(validation_scores):
        table.add_column("Val", (f"{score.mean:.2f}" if score else "" for score in validation_scores))
    _add_metric_column(table, rows, "Test", metric, "test")
    _add_overlap_column(table, rows)
    if any(comparison.test for comparison in comparisons):
        by_row = {comparison.row: comparison for comparison in comparisons}
        table.header += ["Diff.", "95% interval", "p"]
        for row, cells in zip(rows, table.rows, strict=True):
            if comparison := by_row.get(row):
                difference = format_signed(comparison.mean_difference)
                cells += [difference, comparison.format_interval(), _format_p_value(comparison.p_value)]
            else:
                cells += ["ref.", "", ""]
    table.notes += _describe_sweep_winners(group) + _describe_unresolved_sweeps(group)
    return table


def build_calibration_table(group: DataGroup) -> Table | None:
    """Return None if no row has probability metrics."""
    rows = group.rows
    caption = (
        f"On the test images, {_STATISTICS_CAPTION}: expected calibration error in 15 bins, negative log-likelihood, "
        "and the areas under the ROC and precision-recall curves, averaged over classes."
    )
    table = _create_table(rows, f"{group.title}, calibration and ranking", caption)
    for metric, (header, digits, higher_is_better) in PROBABILITY_COLUMNS.items():
        _add_metric_column(table, rows, header, metric, "test", digits, higher_is_better)
    return table if len(table.header) > 2 else None


def build_sweep_table(group: DataGroup, sweep: Sweep) -> Table:
    """List the points of `sweep`. Only the winner shows a test result, to prevent selection on the test split."""
    metric = sweep.rows[0].experiment.headline_metric.replace("_", " ")
    caption = f"Accuracy in %, {_STATISTICS_CAPTION}. Only the winner on validation has its test result shown."
    table = _create_table(sweep.rows, f"{group.title}, the sweep of {sweep.name}", caption)
    _add_metric_column(table, sweep.rows, "Val balanced accuracy", "balanced_accuracy", "val")
    test_cells = (str(row.experiment.headline) if row is sweep.winner else "" for row in sweep.rows)
    table.add_column(f"Test {metric}", test_cells)
    return table


def get_per_class_values(experiment: Experiment, metric: str = "per_class") -> np.ndarray:
    """Return a per-class test metric as (seeds, classes), with NaN where it is undefined. `per_class` is the recall."""
    return np.array([getattr(run.result.test, metric) for run in experiment.runs], float)


def build_class_table(group: DataGroup) -> Table:
    rows = group.select_plotted_rows()
    result = rows[0].experiment.first.result
    order = sort_classes_by_count(result.class_counts)
    cells = [
        [result.class_names[label], str(result.class_counts[label]), str(result.test.support[label])] for label in order
    ]
    caption = "Test accuracy in % by class, mean over seeds."
    table = Table(f"{group.title} by class", caption, ["Class", "Training images", "Test images"], cells)
    first_column = len(table.header)
    records_by_column = [_build_class_records(row, order) for row in rows]
    for row, records in zip(rows, records_by_column, strict=True):
        table.add_column(row.label, map(_format_recall, records))
        table.records += records
    if any(record["recall_low"] is not None for record in table.records):
        table.caption += " In brackets is the 95% interval of one run, which is wide if a class has few test images."
        table.notes += _describe_groups(rows)

    # This table is transposed, so the best cells are found per row.
    for index, label in enumerate(order):
        recalls = [round(records[index]["recall"] or 0, 1) for records in records_by_column]
        if len(recalls) > 1 and result.test.support[label]:
            best_columns = (column for column, recall in enumerate(recalls, first_column) if recall == max(recalls))
            table.best_cells |= {(index, column) for column in best_columns}
    return table


def _build_class_records(row: Row, labels: Iterable[int]) -> list[dict[str, Any]]:
    experiment = row.experiment
    result = experiment.first.result
    # Each mean is over the seeds that have a value. Precision is undefined if a seed never predicts the class.
    recall, precision, f1 = (
        np.ma.masked_invalid(get_per_class_values(experiment, metric)).mean(0).tolist()
        for metric in ("per_class", "precision", "f1")
    )
    no_intervals = [None] * len(result.class_names)
    intervals = _average_intervals([run.result.test.per_class_interval or no_intervals for run in experiment.runs])
    return [
        {
            "name": row.label,
            "class": result.class_names[label],
            "training_images": result.class_counts[label],
            "recall": recall[label],
            "precision": precision[label],
            "f1": f1[label],
            "test_images": result.test.support[label],
            "recall_low": intervals[label][0],
            "recall_high": intervals[label][1],
        }
        for label in labels
    ]


def _format_recall(record: dict[str, Any]) -> str:
    text = "" if record["recall"] is None else f"{record['recall']:.1f}"
    if record["recall_low"] is not None:
        text += f"\n[{record['recall_low']:.0f}, {record['recall_high']:.0f}]"
    return text
