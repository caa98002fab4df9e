"""Terminal tables of test metrics: by class or shot group for a run, and by method for its refits."""

import math
import statistics
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ..metrics.classification import (
    SHOT_GROUPS,
    compute_mean_recall_interval,
    group_classes_by_count,
    sort_classes_by_count,
)
from ..utils.text import escape_control_characters, format_list

MAX_CLASS_ROWS = 30  # with more classes, the table has one row per shot group
LOWEST_RECALL_ROWS = 10
MAX_SUMMARY_WIDTH = 80
UNLIMITED_WIDTH = 1000
METRIC_FORMATS = {"ece": "ECE {:.2f}%", "nll": "NLL {:.3f}", "auroc": "AUROC {:.3f}", "auprc": "AUPRC {:.3f}"}
# Each refit's row is printed as soon as it is available, so the widths are fixed. The table fits in 80 columns.
REFIT_NAME_WIDTH = 18
REFIT_COLUMN_WIDTHS = {"accuracy": 8, "balanced": 8, "95% interval": 14, **dict.fromkeys(SHOT_GROUPS, 6)}

Scores = Mapping[str, Any]  # the `test` or `val` entry of a result; intervals and probability metrics are optional


class _PlainConsole(Console):
    """A rich console that prints strings literally and lets BrokenPipeError propagate, as `print` does."""

    def __init__(self, width: int | None) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, width=width)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def print_result(result: Mapping[str, Any], is_in_result_file: bool = True) -> None:
    """Print the class table and summary of `result`, which has the structure of result.json.

    Pass `is_in_result_file=False` for metrics on other data, so that the output does not refer to result.json.
    """
    test_scores, class_names, class_counts = result["test"], result["class_names"], result["class_counts"]
    console = _PlainConsole(width=None if sys.stdout.isatty() else UNLIMITED_WIDTH)
    sorted_labels = sort_classes_by_count(class_counts)
    if len(class_names) <= MAX_CLASS_ROWS:
        rows = [(class_names[label], [label]) for label in sorted_labels]
        console.print(_build_class_table("class", rows, class_counts, test_scores))
    else:
        groups = group_classes_by_count(class_counts)
        rows = [(f"{group} ({len(labels)})", labels) for group, labels in groups.items() if labels]
        console.print(_build_class_table("classes", rows, class_counts, test_scores))
        if _is_imbalanced(test_scores):
            supported_labels = [label for label in sorted_labels if test_scores["support"][label]]
            labels_by_recall = sorted(supported_labels, key=lambda label: test_scores["per_class"][label])
            rows = [(class_names[label], [label]) for label in labels_by_recall[:LOWEST_RECALL_ROWS]]
            console.print(_build_class_table("lowest recall", rows, class_counts, test_scores))
            if is_in_result_file:
                console.print(f"result.json has the precision, recall and F1 of all {len(class_names):,} classes.")

    if untested_names := [name for name, count in zip(class_names, test_scores["support"], strict=True) if not count]:
        names = escape_control_characters(format_list(untested_names))
        _print_note(console, f"Excluded from the mean, with no test images: {names}.")
    if val_scores := result.get("val"):
        _print_summary(console, "Validation", val_scores)
    _print_summary(console, "Test", test_scores, style="bold")


def print_refit_row(name: str, scores: Scores, show_header: bool) -> None:
    """Print one row of the table of refits."""
    console = _PlainConsole(width=UNLIMITED_WIDTH)
    if len(name) > REFIT_NAME_WIDTH:  # a separate line keeps the name intact and the row within 80 columns
        console.print(name)
        name = ""
    table = Table(box=None, show_header=show_header, pad_edge=False, padding=(0, 0, 0, 2))
    table.add_column("test, %", width=REFIT_NAME_WIDTH)
    for header, width in REFIT_COLUMN_WIDTHS.items():
        table.add_column(header, width=width, justify="right")
    table.add_row(
        name,
        _format_percentage(scores["accuracy"]),
        _format_percentage(scores["balanced_accuracy"]),
        format_interval(scores.get("balanced_accuracy_interval")),
        *(_format_percentage(scores[group]) for group in SHOT_GROUPS),
    )
    console.print(table)


def format_interval(interval: Sequence[float] | None) -> str:
    """Format `interval` with its bounds rounded outward, so that it always contains the estimate."""
    if interval is None:
        return "-"
    low, high = (round(10 * bound, 6) for bound in interval)
    return f"{math.floor(low) / 10:.1f} to {math.ceil(high) / 10:.1f}"


def format_overlap(scores: Scores) -> str:
    """Describe the `overlap` entry of `scores`."""
    overlap_count, other_scores = scores["overlap"]["image_count"], scores["overlap"]["other_images"]
    text = f"{overlap_count:,} of the {sum(scores['support']):,} images are related to training images."
    if other_scores is None:
        return f"{text} No image measures the accuracy on new groups."
    class_count = np.count_nonzero(scores["support"])
    subset = f"{other_scores['image_count']:,}"
    if other_scores["class_count"] < class_count:
        subset += f", in {other_scores['class_count']:,} of {class_count:,} classes"
    return (
        f"{text} On the other {subset}: balanced accuracy {other_scores['balanced_accuracy']:.2f}%, "
        f"95% interval {format_interval(other_scores['balanced_accuracy_interval'])}."
    )


def _build_class_table(
    name_header: str, rows: Iterable[tuple[str, Sequence[int]]], class_counts: Sequence[int], scores: Scores
) -> Table:
    """Build a table from `rows` of (name, labels). Each metric is the mean over the row's labels."""
    if _is_imbalanced(scores):
        metric_keys = {"precision": "precision", "recall": "per_class", "F1": "f1"}
    else:  # on a balanced split, precision and F1 add little to the accuracy
        metric_keys = {"accuracy": "per_class"}

    formatted_rows = []
    for name, labels in rows:
        cells = {
            name_header: escape_control_characters(name),
            "train\nimages": _format_range([class_counts[label] for label in labels]),
            "test\nimages": _format_range([scores["support"][label] for label in labels]),
        }
        for header, key in metric_keys.items():
            values = [scores[key][label] for label in labels if scores[key][label] is not None]
            cells[header] = _format_percentage(statistics.fmean(values) if values else None)
            if key == "per_class" and scores.get("per_class_interval"):
                cells["95%\ninterval"] = format_interval(_get_row_interval(scores, labels, class_counts))
        formatted_rows.append(cells)

    # Only the name column wraps in a narrow terminal, so that no number is truncated.
    columns = [Column(name_header, overflow="fold")]
    columns += [Column(header, justify="right", no_wrap=True) for header in list(formatted_rows[0])[1:]]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for cells in formatted_rows:
        table.add_row(*cells.values())
    return table


def _get_row_interval(scores: Scores, labels: Sequence[int], class_counts: Sequence[int]) -> Sequence[float] | None:
    """Return the interval of the mean recall over `labels`, which are one class or one shot group."""
    if len(labels) == 1:
        return scores["per_class_interval"][labels[0]]
    if stored_intervals := scores.get("shot_group_intervals"):
        shot_groups = group_classes_by_count(class_counts)
        return next(stored_intervals[name] for name, members in shot_groups.items() if labels[0] in members)
    # The images are independent, so their order is irrelevant and the counts determine the outcomes.
    support = np.array(scores["support"])
    correct_counts = np.rint(np.array([recall or 0 for recall in scores["per_class"]]) * support / 100)
    image_labels = np.repeat(np.arange(len(support)), support)
    is_correct = np.arange(len(image_labels)) < (support.cumsum() - support + correct_counts)[image_labels]
    return compute_mean_recall_interval(image_labels, is_correct, None, np.isin(image_labels, labels))


def _print_summary(console: Console, split_title: str, scores: Scores, style: str | None = None) -> None:
    width = min(console.width, MAX_SUMMARY_WIDTH)
    console.print(_wrap_phrases(_format_accuracies(split_title, scores), width), style=style, soft_wrap=True)
    if scores.get("balanced_accuracy_interval"):
        console.print(_wrap_phrases(_format_details(scores), width), soft_wrap=True)
    if scores.get("overlap"):
        _print_note(console, format_overlap(scores), indent="  ")


def _print_note(console: Console, text: str, indent: str = "") -> None:
    width = min(console.width, MAX_SUMMARY_WIDTH)
    console.print(textwrap.fill(text, width, initial_indent=indent, subsequent_indent="  "), soft_wrap=True)


def _format_accuracies(split_title: str, scores: Scores) -> list[str]:
    accuracy = f"accuracy {scores['accuracy']:.2f}%"
    if _is_imbalanced(scores):
        phrases = [f"{split_title} balanced accuracy {scores['balanced_accuracy']:.2f}%,", accuracy]
    else:
        phrases = [f"{split_title} {accuracy}"]
    group_accuracies = [f"{group} {scores[group]:.2f}" for group in SHOT_GROUPS if scores[group] is not None]
    if len(group_accuracies) > 1:
        phrases.append(f"({', '.join(group_accuracies)})")
    return phrases


def _format_details(scores: Scores) -> list[str]:
    """Format the interval of the balanced accuracy, and the probability metrics."""
    phrases = [f"  95% interval {format_interval(scores['balanced_accuracy_interval'])}"]
    if group_count := scores.get("group_count"):
        phrases[0] += f" ({group_count:,} {'group' if group_count == 1 else 'groups'} of related images)"
    phrases += [template.format(scores[key]) for key, template in METRIC_FORMATS.items() if scores.get(key) is not None]
    if scores.get("ece") is not None and scores.get("auroc") is None:
        has_one_class = np.count_nonzero(scores["support"]) == 1
        phrases.append(f"no AUROC or AUPRC ({'only one class' if has_one_class else 'too many images and classes'})")
    return [*(f"{phrase}," for phrase in phrases[:-1]), phrases[-1]]


def _wrap_phrases(phrases: Sequence[str], width: int) -> str:
    """Join `phrases`, breaking lines only between them. A terminal would break a line in the middle of a number."""
    lines = [phrases[0]]
    for phrase in phrases[1:]:
        if len(lines[-1]) + 1 + len(phrase) <= width:
            lines[-1] += f" {phrase}"
        else:
            lines.append(f"  {phrase}")
    return "\n".join(lines)


def _is_imbalanced(scores: Scores) -> bool:
    return len(set(scores["support"])) > 1


def _format_range(counts: Sequence[int]) -> str:
    min_count, max_count = min(counts), max(counts)
    return f"{max_count:,}" if min_count == max_count else f"{min_count:,} to {max_count:,}"


def _format_percentage(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
