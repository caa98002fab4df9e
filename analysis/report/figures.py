"""The report's figures. Each plots the mean over seeds as a line and their range as a band."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter

from ...engine.config.grid import format_settings, format_value
from ...engine.config.rebalancing import get_rebalancing_start
from ...metrics.classification import sort_classes_by_count
from ...metrics.confusion import plot_confusion_matrix
from ...metrics.probabilities import compute_reliability
from ...storage.result import RunResult
from ...utils.plotting import assign_fonts, get_tick_label_style, truncate_label, use_plot_style
from .data_groups import DataGroup, Row, Sweep
from .experiments import (
    Run,
    count_previous_epochs,
    read_all_seeds,
    read_confidences,
    read_confusion,
    read_curves,
    read_weight_norms,
)
from .tables import get_per_class_values

# Okabe and Ito's palette, which colour-blind readers can distinguish.
COLORS = ("#555555", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = "os^DvPX*"

# In inches. The width is a paper's text width, so the fonts are not scaled there.
FIGURE_WIDTH = 6.0
PLOT_HEIGHT = 2.2
X_AXIS_HEIGHT = 0.45
LEGEND_LINE_HEIGHT = 0.19

LEGEND_LINE_LENGTH = 100  # characters
MAX_SWEEP_LEGEND_ENTRIES = 16
MAX_MARKED_POINTS = 20  # a line with more points has no markers
MAX_NAMED_CLASSES = 20
MAX_CLASS_NAME_LENGTH = 16
CLASS_BIN_COUNT = 10  # used with more than MAX_NAMED_CLASSES classes
MAX_WEIGHT_NORM_POINTS = 50
COVERAGES = np.linspace(0.05, 1, 96)  # below 5% of the images, the accuracy is mostly noise


class Line(NamedTuple):
    """The data of one table row in a figure."""

    label: str
    style: int  # the index into COLORS and MARKERS, which is the same in every figure of a dataset
    values: Any  # one element per seed


class FigureSpec(NamedTuple):
    name: str  # the end of the file stem
    description: str
    plot: Callable[[], Figure]


def iter_figure_specs(group: DataGroup, skipped: list[str]) -> Iterator[FigureSpec]:
    """Yield the figures for which any row has data. Messages about corrupt files are appended to `skipped`."""
    rows = group.select_plotted_rows()
    title = group.dataset_name
    result = rows[0].experiment.first.result
    metric = rows[0].experiment.headline_metric

    def read_lines(read: Callable[[Run], Any]) -> list[Line]:
        row_values = (read_all_seeds(read, row.experiment, skipped) for row in rows)
        return [Line(rows[index].label, index, values) for index, values in enumerate(row_values) if values]

    recalls = [Line(row.label, index, get_per_class_values(row.experiment)) for index, row in enumerate(rows)]
    yield FigureSpec("per_class", "Accuracy by class", partial(plot_per_class_accuracy, title, recalls, result))
    if curves := read_lines(partial(read_curves, metric=metric)):
        configs = [rows[line.style].experiment.first.config for line in curves]
        starts = {
            count_previous_epochs(config) + start for config in configs if (start := get_rebalancing_start(config))
        }
        yield FigureSpec("curves", "Learning curves", partial(_plot_curves, title, curves, metric, sorted(starts)))
    if confidences := read_lines(read_confidences):
        yield FigureSpec("reliability", "Reliability diagram", partial(_plot_reliability, title, confidences))
        yield FigureSpec("answered", "Accuracy against coverage", partial(_plot_coverage, title, confidences))
    if norms := read_lines(read_weight_norms):
        plot = partial(_plot_weight_norms, title, norms, result.class_counts)
        yield FigureSpec("weight_norms", "The head's weight norms", plot)
    for rank, row in enumerate(group.rank_rows()[:2], 1):
        if triples_by_seed := read_all_seeds(read_confusion, row.experiment, skipped):
            triples = np.concatenate(triples_by_seed).tolist()
            plot = partial(plot_confusion_matrix, triples, result.class_names, result.class_counts)
            yield FigureSpec(f"confusion{rank}", f"Confusion matrix of {row.label}, over all seeds", plot)


def get_sweep_figure_spec(group: DataGroup, sweep: Sweep) -> FigureSpec:
    plot = partial(_plot_sweep, group.dataset_name, sweep)
    return FigureSpec(f"sweep-{sweep.name}", f"The sweep of {sweep.name}", plot)


def render_figure(spec: FigureSpec) -> dict[str, bytes]:
    """Return the content of the figure's files by suffix."""
    with use_plot_style():
        figure = spec.plot()
        return {suffix: encode_figure(figure, suffix) for suffix in ("png", "pdf")}


def encode_figure(figure: Figure, suffix: str) -> bytes:
    """Encode `figure` as `png` or `pdf`. Dates and versions are omitted, so the same runs give the same bytes."""
    file = io.BytesIO()
    if suffix == "png":
        figure.savefig(file, format="png", metadata={"Software": None}, pil_kwargs={"compress_level": 3})
    else:
        figure.savefig(file, format="pdf", metadata=dict.fromkeys(("CreationDate", "Creator", "Producer")))
    return file.getvalue()


def plot_per_class_accuracy(title: str, lines: Sequence[Line], result: RunResult) -> Figure:
    """Plot the test accuracy from the largest class to the smallest, in front of the training counts."""
    order = np.array(sort_classes_by_count(result.class_counts))
    counts = np.array(result.class_counts)[order]
    shows_names = len(order) <= MAX_NAMED_CLASSES
    bins = np.array_split(np.arange(len(order)), len(order) if shows_names else CLASS_BIN_COUNT)
    ranks = [indices.mean() + 1 for indices in bins]

    figure = _create_figure()
    count_axes = figure.subplots()
    count_area = count_axes.stairs(counts, np.arange(len(order) + 1) + 0.5, fill=True, color="#ececec")
    count_axes.set(yscale="log", ylabel="Training images", xlim=(0.5, len(order) + 0.5))
    lowest_decade = 10 ** np.floor(np.log10(max(counts.min(), 1) * 0.9))
    count_axes.set_ylim(lowest_decade * 0.8, max(counts.max() * 1.1, 10))
    _use_decimal_ticks(count_axes.yaxis)

    axes = count_axes.twinx()
    count_axes.yaxis.set(ticks_position="right", label_position="right")
    axes.yaxis.set(ticks_position="left", label_position="left")
    axes.set(ylim=(-2, 102), ylabel="Test accuracy (%)")
    legend = [
        (_plot_band(axes, ranks, _average_bins(line.values[:, order], bins), line.style), line.label) for line in lines
    ]
    x_axis_height = X_AXIS_HEIGHT
    if shows_names:
        names = [truncate_label(result.class_names[label], MAX_CLASS_NAME_LENGTH) for label in order]
        count_axes.set_xticks(ranks, names, size=9, **get_tick_label_style(names))
        x_axis_height = 0.25 + 0.055 * min(max(len(name.encode()) for name in names), 2 * MAX_CLASS_NAME_LENGTH)
    else:
        count_axes.set_xlabel(f"Classes, from the largest; a marker is the mean of about {len(bins[-1])}")
    return _finalize_figure(figure, title, [*legend, (count_area, "training images")], x_axis_height)


def _plot_curves(title: str, lines: Sequence[Line], metric: str, rebalancing_starts: Iterable[int]) -> Figure:
    """Plot accuracy and loss by epoch. Dashed lines mark the start of DRW or DRS."""
    figure = _create_figure()
    accuracy_axes, loss_axes = figure.subplots(1, 2)
    legend = []
    for line in lines:
        losses, accuracies = np.swapaxes(line.values, 0, 1)
        for axes, values in ((loss_axes, losses), (accuracy_axes, accuracies)):
            has_markers = np.isfinite(values[0]).sum() <= MAX_MARKED_POINTS
            handle = _plot_band(axes, np.arange(1, values.shape[1] + 1), values, line.style, has_markers)
        legend.append((handle, line.label))
    for axes in (accuracy_axes, loss_axes):
        start_lines = [axes.axvline(start + 0.5, color="black", ls="--", lw=0.8) for start in rebalancing_starts]
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    if start_lines:
        legend.append((start_lines[0], "re-balancing starts"))
    accuracy_axes.set(xlabel="Epoch", ylabel=f"Test {metric.replace('_', ' ')} (%)")
    loss_axes.set(xlabel="Epoch", ylabel="Training loss")
    if loss_axes.dataLim.ymax > 20 * loss_axes.dataLim.ymin > 0:
        loss_axes.set_yscale("log")
        _use_decimal_ticks(loss_axes.yaxis)
    return _finalize_figure(figure, title, legend)


def _plot_reliability(title: str, lines: Sequence[Line]) -> Figure:
    """Plot accuracy against confidence. A line below the diagonal is an overconfident model."""
    figure = _create_figure()
    axes = figure.subplots()
    (diagonal,) = axes.plot([0, 100], [0, 100], color="black", ls=":", lw=0.8)
    legend = []
    for line in lines:
        confidences, accuracies = np.stack([_compute_reliability_bins(*seed_values) for seed_values in line.values], 1)
        mean_confidences = np.ma.masked_invalid(confidences).mean(0).filled(np.nan)
        legend.append((_plot_band(axes, mean_confidences, accuracies, line.style), line.label))
    axes.set(xlabel="Confidence (%)", ylabel="Test accuracy (%)", xlim=(0, 101), ylim=(-2, 102))
    return _finalize_figure(figure, title, [*legend, (diagonal, "calibrated")])


def _compute_reliability_bins(confidences: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Return (2, bins): the mean confidence and the accuracy in %. Bins that are too small to be reliable are NaN."""
    image_counts, mean_confidences, accuracies = compute_reliability(confidences, is_correct)
    min_image_count = min(10, len(is_correct) / 50)
    return np.where(image_counts >= min_image_count, 100 * np.array([mean_confidences, accuracies]), np.nan)


def _plot_coverage(title: str, lines: Sequence[Line]) -> Figure:
    """Plot accuracy against the fraction of images answered, for a model that abstains on the least confident."""
    figure = _create_figure()
    axes = figure.subplots()
    legend = []
    for line in lines:
        accuracies = np.array([compute_accuracy_at_coverage(COVERAGES, *seed_values) for seed_values in line.values])
        legend.append((_plot_band(axes, 100 * COVERAGES, accuracies, line.style, has_markers=False), line.label))
    axes.set(xlabel="Test images answered (%), the most confident first", ylabel="Accuracy on those (%)", xlim=(0, 101))
    bottom, top = axes.get_ylim()
    axes.set_ylim(max(bottom, -2), min(top, 102))
    return _finalize_figure(figure, title, legend)


def compute_accuracy_at_coverage(coverages: np.ndarray, confidences: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Return the accuracy in % on the most confident images, for each fraction of all images in `coverages`.

    Images with equal confidence contribute their mean accuracy, so their order, which is by class, has no effect.
    """
    _, level_indices, level_sizes = np.unique(-confidences, return_inverse=True, return_counts=True)
    cumulative_counts = np.r_[0, level_sizes.cumsum()]
    cumulative_correct = np.r_[0, np.bincount(level_indices, is_correct).cumsum()]
    target_counts = coverages * len(is_correct)
    return 100 * np.interp(target_counts, cumulative_counts, cumulative_correct) / target_counts


def _plot_weight_norms(title: str, lines: Sequence[Line], class_counts: Sequence[int]) -> Figure:
    """Plot weight norms against class size. A head biased to large classes gives them larger norms (Kang et al.)."""
    counts = np.array(class_counts).clip(min=1)
    unique_counts = np.unique(counts)
    count_ranges = np.array_split(unique_counts, min(len(unique_counts), MAX_WEIGHT_NORM_POINTS))
    bins = [np.flatnonzero(np.isin(counts, count_range)) for count_range in count_ranges]
    mean_counts = [counts[indices].mean() for indices in bins]

    figure = _create_figure()
    axes = figure.subplots()
    legend = []
    for line in lines:
        norms = _average_bins(np.array(line.values), bins)
        legend.append((_plot_band(axes, mean_counts, norms, line.style, len(bins) <= MAX_MARKED_POINTS), line.label))
    axes.set(xlabel="Training images of the class", ylabel="Norm of the class's weights")
    if unique_counts[-1] >= 20 * unique_counts[0]:
        axes.set_xscale("log")
        _use_decimal_ticks(axes.xaxis)
    axes.invert_xaxis()  # the largest class is on the left, as in the other figures
    return _finalize_figure(figure, title, legend)


def _plot_sweep(title: str, sweep: Sweep) -> Figure:
    """Plot accuracy against one swept key, with a line for each combination of the other keys."""
    x_key, ticks = _choose_sweep_axis(sweep)
    figure = _create_figure()
    axes = figure.subplots()
    # The ticks are evenly spaced, because a sweep often combines 0 with powers of ten, which suits no scale.
    tick_step = 1 + len(ticks) // 12
    axes.set_xticks(range(0, len(ticks), tick_step), [truncate_label(tick, 14) for tick in ticks[::tick_step]])

    def get_tick_index(row: Row) -> int:
        return ticks.index(format_value(row.point.get(x_key)))

    split, metric = ("val", "balanced_accuracy") if sweep.winner else ("test", sweep.rows[0].experiment.headline_metric)
    rows_by_line: dict[str, list[Row]] = defaultdict(list)
    for row in sweep.rows:
        other_values = format_settings({key: value for key, value in row.point.items() if key != x_key})
        rows_by_line[f"{other_values} {row.experiment.code_mark}".strip()].append(row)
    legend = []
    for style, (label, rows) in enumerate(rows_by_line.items(), 1):
        values = np.full((max(len(row.experiment.seeds) for row in rows), len(ticks)), np.nan)
        for row in rows:
            scores = [getattr(getattr(run.result, split), metric) for run in row.experiment.runs]
            values[: len(scores), get_tick_index(row)] = scores
        legend.append((_plot_band(axes, np.arange(len(ticks)), values, style), label or sweep.name))
    if (winner := sweep.winner) and (score := winner.experiment.validation_score):
        (ring,) = axes.plot(get_tick_index(winner), score.mean, "o", color="black", markersize=9, fillstyle="none")
        legend.append((ring, f"chosen; test {winner.experiment.headline}"))
    axes.set(xlabel=truncate_label(x_key, 60), ylabel=f"{split.capitalize()} {metric.replace('_', ' ')} (%)")
    return _finalize_figure(figure, title, legend[-MAX_SWEEP_LEGEND_ENTRIES:])


def _choose_sweep_axis(sweep: Sweep) -> tuple[str, list[str]]:
    """Return the swept key with the most values, and its formatted values, which are sorted if they are numeric."""
    values_by_key: dict[str, dict[str, Any]] = {
        key: {format_value(row.point.get(key)): row.point.get(key) for row in sweep.rows} for key in sweep.rows[0].point
    }
    key = max(values_by_key, key=lambda key: len(values_by_key[key]))
    values = values_by_key[key]
    is_numeric = all(type(value) in (int, float) for value in values.values())
    return key, sorted(values, key=values.__getitem__) if is_numeric else list(values)


def _create_figure() -> Figure:
    return Figure(figsize=(FIGURE_WIDTH, PLOT_HEIGHT), dpi=160)


def _plot_band(axes: Axes, x: Any, values: np.ndarray, style: int, has_markers: bool = True) -> Artist:
    """Plot the mean and the range of `values` (seeds, points). Points that are NaN in all seeds are skipped."""
    is_valid = ~np.isnan(values).all(0)
    x, values = np.asarray(x)[is_valid], values[:, is_valid]
    color = COLORS[style % len(COLORS)]
    marker = MARKERS[style % len(MARKERS)] if has_markers else ""
    (line,) = axes.plot(x, np.nanmean(values, 0), color=color, lw=1.2, marker=marker, markersize=3.5)
    if len(values) > 1 and is_valid.any():
        axes.fill_between(x, np.nanmin(values, 0), np.nanmax(values, 0), color=color, alpha=0.15, lw=0)
    return line


def _finalize_figure(
    figure: Figure, title: str, legend: Sequence[tuple[Artist, str]], x_axis_height: float = X_AXIS_HEIGHT
) -> Figure:
    """Add the title and the legend above the plot, and set the margins.

    Matplotlib's automatic layout is not used, because it would draw each figure twice.
    """
    handles = [handle for handle, _ in legend]
    labels = [truncate_label(label, LEGEND_LINE_LENGTH - 8) for _, label in legend]
    column_count = int(np.clip(LEGEND_LINE_LENGTH // (max(map(len, labels)) + 7), 1, 5))
    legend_height = LEGEND_LINE_HEIGHT * (math.ceil(len(labels) / column_count) + 1) + 0.12
    height = legend_height + PLOT_HEIGHT + x_axis_height
    figure.set_figheight(height)
    figure.subplots_adjust(
        left=0.1, right=0.89, bottom=x_axis_height / height, top=1 - legend_height / height, wspace=0.35
    )
    style: dict[str, Any] = {"frameon": False, "fontsize": 9, "columnspacing": 1.2, "borderaxespad": 0}
    figure.legend(handles, labels, loc="upper center", ncols=column_count, title=truncate_label(title, 70), **style)
    assign_fonts(figure)
    return figure


def _average_bins(values: np.ndarray, bins: Sequence[np.ndarray]) -> np.ndarray:
    """Average `values` (seeds, classes) over the class indices of each bin, ignoring NaN. Return (seeds, bins)."""
    masked = np.ma.masked_invalid(values)
    return np.ma.stack([masked[:, indices].mean(1) for indices in bins], 1).filled(np.nan)


def _use_decimal_ticks(axis: Axis) -> None:
    """Label a log axis with 100 instead of 10². Minor ticks are removed, because they are slow to draw."""
    axis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_locator=NullLocator())
