"""Confusion matrix plots for TensorBoard and reports. Matplotlib is slow to import, so it is imported lazily."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from .classification import sort_classes_by_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ROWS = 100  # with more classes, classes of similar count are binned into one row
MAX_LABELED_CLASSES = 20  # text dominates the rendering time, so a larger matrix has rank ticks instead of names
MAX_LABEL_LENGTH = 24

SparseConfusion = Sequence[Sequence[int]]  # rows of [true class, predicted class, count]


def render_confusion_image(
    confusion: SparseConfusion, class_names: Sequence[str], class_counts: Sequence[int]
) -> Image.Image:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    from ..utils.plotting import use_plot_style

    with use_plot_style():
        canvas = FigureCanvasAgg(plot_confusion_matrix(confusion, class_names, class_counts))
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def plot_confusion_matrix(
    confusion: SparseConfusion, class_names: Sequence[str], class_counts: Sequence[int]
) -> "Figure":
    """Plot the row-normalized confusion matrix, with the classes in order of descending `class_counts`."""
    from matplotlib.colors import PowerNorm
    from matplotlib.figure import Figure

    from ..utils.plotting import assign_fonts, get_tick_label_style, truncate_label

    num_classes = len(class_counts)
    sorted_labels = sort_classes_by_count(class_counts)
    class_bins = np.array_split(sorted_labels, min(num_classes, MAX_ROWS))
    percentages = 100 * compute_binned_confusion(confusion, class_bins)

    figure = Figure(figsize=(6, 5.4), dpi=130)
    axes = figure.subplots()
    edges = np.linspace(0.5, num_classes + 0.5, len(class_bins) + 1)
    # The square-root color scale keeps off-diagonal cells of a few percent visible.
    mesh = axes.pcolormesh(edges, edges, percentages, cmap="Blues", norm=PowerNorm(0.5, 0, 100))
    axes.set(xlabel="Predicted class, in % of the row", ylim=(edges[-1], edges[0]))
    if num_classes > MAX_LABELED_CLASSES:
        ticks = [1, num_classes // 2, num_classes]
        axes.set(xticks=ticks, yticks=ticks, ylabel="True class (1 is the largest)")
        mesh.set_rasterized(True)
        figure.subplots_adjust(left=0.1, bottom=0.09, right=0.93, top=0.98)
        figure.colorbar(mesh, ticks=[0, 10, 50, 100], fraction=0.05)
        return figure

    ranks = range(1, num_classes + 1)
    names = [truncate_label(class_names[label], MAX_LABEL_LENGTH) for label in sorted_labels]
    row_names = [f"{name} ({class_counts[label]:,})" for name, label in zip(names, sorted_labels, strict=True)]
    axes.set_xticks(ranks, names, **get_tick_label_style(names))
    axes.set(yticks=ranks, yticklabels=row_names, ylabel="True class (training images)")
    for row, column in np.argwhere(percentages > 0.5):
        percentage = percentages[row, column]
        color = "white" if percentage > 35 else "black"
        axes.text(column + 1, row + 1, f"{percentage:.0f}", color=color, size=9, ha="center", va="center")
    # The margin is estimated from the longest name, because matplotlib's automatic layout draws the figure twice.
    margin = min(0.0115 * max(len(name.encode()) for name in row_names), 0.5)
    figure.subplots_adjust(left=0.08 + margin, bottom=0.07 + 0.7 * margin, right=0.98, top=0.98)
    assign_fonts(figure)
    return figure


def compute_binned_confusion(confusion: SparseConfusion, class_bins: Sequence[np.ndarray]) -> np.ndarray:
    """Return the dense, row-normalized confusion matrix between `class_bins`. A bin without images has a zero row."""
    bin_by_label = np.empty(sum(map(len, class_bins)), int)
    for bin_index, labels in enumerate(class_bins):
        bin_by_label[labels] = bin_index
    true_labels, predicted_labels, counts = np.array(confusion, int).reshape(-1, 3).T
    matrix = np.zeros((len(class_bins), len(class_bins)))
    np.add.at(matrix, (bin_by_label[true_labels], bin_by_label[predicted_labels]), counts)
    return matrix / matrix.sum(1, keepdims=True).clip(min=1)
