"""The report's section on one run's misclassified images.

By default it has only their number and the effect of abstaining. On request, all of them are listed in a CSV file, and
the most confident ones are shown on a JPEG contact sheet and on an HTML page.
"""

import base64
import csv
import html
import io
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import IdentityTransform
from PIL import Image, ImageOps
from rich.cells import cell_len

from ...datasets import Split, load_data
from ...datasets.cifar import CIFAR10, CIFAR100
from ...datasets.images.decoding import PreprocessingConfig, read_image
from ...datasets.images.image_files import run_in_threads
from ...datasets.split_file import NO_FOLD, read_split_file
from ...engine.config.schema import get_data_options
from ...storage.run_directory import SPLIT_FILE
from ...utils.errors import UserError
from ...utils.plotting import assign_fonts, truncate_label, use_plot_style
from ...utils.predictions import PREDICTIONS_FILE, Predictions, read_predictions
from ...utils.text import escape_control_characters, escape_markdown
from .data_groups import DataGroup, Row
from .experiments import Run
from .renderers import format_markdown_link, format_markdown_table, render_csv

MAX_THUMBNAILS = 600  # each one is a file to decode
MAX_THUMBNAILS_PER_CLASS = 6
MAX_SHEET_CLASSES = 20
MAX_NPZ_BYTES = 2**29  # a larger file would take too long to read for a few thumbnails
PROBABILITY_THRESHOLDS = (0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)

# The layout of the contact sheet, in pixels.
THUMBNAIL_SIZE = 128
CLASS_COLUMN_WIDTH = 170
THUMBNAIL_GAP = 8
CAPTION_HEIGHT = 30
SHEET_DPI = 100
MAX_CAPTION_LENGTH = 18  # characters, also of a name in the class column
MISSING_IMAGE_GRAY = 225

_CSS = f"""
body {{ font: 14px sans-serif; margin: 2em; }}
h2 {{ font-size: 1.1em; margin: 1.2em 0 0.4em; overflow-wrap: anywhere; }}
small {{ color: #555; font-weight: normal; }}
figure {{ display: inline-block; vertical-align: top; width: {THUMBNAIL_SIZE + 24}px; margin: 0 0 8px; }}
figcaption {{ margin-right: 12px; overflow-wrap: anywhere; }}
"""


class Section(NamedTuple):
    blocks: list[str]  # Markdown paragraphs
    files: dict[str, bytes]


class _Misclassification(NamedTuple):
    image_index: int  # within its split
    label: int
    predicted: int
    probability: float | None  # of the predicted class; None if the classifier gives no probabilities
    label_probability: float | None


class _Thumbnail(NamedTuple):
    predicted_name: str
    probability: str  # such as "98%", or empty
    source: str  # the image's path or index
    pixels: np.ndarray | None  # (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), or None if the file cannot be read


class _ClassPanel(NamedTuple):
    name: str
    summary: str
    thumbnails: list[_Thumbnail]


def build_misclassification_section(group: DataGroup, stem: str | None, skipped: list[str]) -> Section:
    """Build the section for the lowest seed of the best row that has predictions. No other run is read.

    The files, which contain images and their paths, are named `stem` plus a suffix. Without `stem` there are none.
    Messages about corrupt files are appended to `skipped`.
    """
    for row in sorted(group.rows, key=lambda row: -row.experiment.selection_score):
        if (row.experiment.first.directory / PREDICTIONS_FILE).exists():
            try:
                return _build_section(row, len(group.rows) > 1, stem, skipped)
            except UserError as error:
                skipped.append(str(error))
                break
    return Section([], {})


def _build_section(row: Row, has_other_rows: bool, stem: str | None, skipped: list[str]) -> Section:
    run = row.experiment.first
    predictions = _load_predictions(run)
    test = predictions["test"]
    error_count = np.count_nonzero(test.labels != test.predicted)
    title = f"{row.label}, seed {run.config.seed}"
    summary = f"The run {title} misclassifies {error_count:,} of {len(test.labels):,} test images."
    if has_other_rows:
        summary += f" It is the best row on the {'validation' if run.result.val else 'test'} images."
    section = Section(["### Misclassified images", escape_markdown(summary)], {})
    if stem is not None:
        _add_files(section, stem, title, run, predictions, skipped)
    elif error_count:
        section.blocks[-1] += " `report --misclassifications` writes these images and their paths."
    if test.confidences is not None:
        section.blocks.append(
            "These are the test results if this run abstains below a probability, as with `predict --min-probability`. "
            "Both accuracies are over the answered images."
        )
        if _has_sigmoid_loss(run):
            section.blocks[-1] += " Unlike in `predict`, the sigmoid outputs are divided by their sum."
        section.blocks.append(format_threshold_table(test))
    return section


def _add_files(
    section: Section, stem: str, title: str, run: Run, predictions: Mapping[str, Predictions], skipped: list[str]
) -> None:
    errors = {split: _find_misclassifications(predictions[split]) for split in predictions}
    try:
        paths = _load_image_paths(run, predictions)
    except UserError as error:
        skipped.append(str(error))
        paths = {}
    if records := _build_records(run, errors, paths):
        section.files[f"{stem}.csv"] = render_csv(records)
        section.blocks[-1] += f" All its errors, the most confident first: {format_markdown_link(f'{stem}.csv')}"
    if errors["test"]:
        _add_thumbnails(section, stem, title, run, errors["test"], predictions["test"].labels, paths.get("test"))


def _has_sigmoid_loss(run: Run) -> bool:
    loss = run.config.loss
    return loss.name.startswith("sigmoid") or loss.options.get("form") in ("sigmoid", "focal")


def format_threshold_table(predictions: Predictions) -> str:
    """Return a Markdown table of the effect of `predict --min-probability`, which can drop rare classes entirely."""
    labels, confidences = predictions.labels, predictions.confidences
    assert confidences is not None
    is_correct = labels == predictions.predicted
    class_count = len(np.unique(labels))
    rows = []
    for threshold in PROBABILITY_THRESHOLDS:
        is_answered = confidences >= threshold
        if not is_answered.any():
            continue
        answered_counts = np.bincount(labels[is_answered])
        correct_counts = np.bincount(labels[is_answered], is_correct[is_answered])
        recalls = correct_counts[answered_counts > 0] / answered_counts[answered_counts > 0]
        percentages = (f"{100 * values.mean():.1f}" for values in (is_answered, is_correct[is_answered], recalls))
        rows.append([f"{threshold:g}", f"{is_answered.sum():,}", *percentages, f"{len(recalls):,} of {class_count:,}"])
    header = ["Min. probability", "Images answered", "Coverage (%)", "Accuracy (%)", "Balanced (%)", "Classes answered"]
    return format_markdown_table(header, rows)


def _load_predictions(run: Run) -> dict[str, Predictions]:
    """Return the predictions by split. Raise UserError unless they match the class sizes in result.json."""
    predictions = read_predictions(run.directory)
    for split in {"test", *predictions}:
        scores = getattr(run.result, split)
        if not (split in predictions and scores and _matches_support(predictions[split], scores.support)):
            raise UserError(
                f"{run.directory / PREDICTIONS_FILE} is corrupt: it does not match the run's {split} split."
            )
    return predictions


def _matches_support(predictions: Predictions, support: list[int]) -> bool:
    if any(array.shape[:1] != (sum(support),) for array in predictions.get_arrays().values()):
        return False
    for classes in (predictions.labels, predictions.predicted):
        if classes.ndim != 1 or classes.dtype.kind != "i" or ((classes < 0) | (classes >= len(support))).any():
            return False
    return np.array_equal(np.bincount(predictions.labels, minlength=len(support)), support)


def _find_misclassifications(predictions: Predictions) -> list[_Misclassification]:
    """Return the incorrect predictions, the most confident first."""
    indices = np.flatnonzero(predictions.labels != predictions.predicted)
    probabilities = label_probabilities = np.full(len(predictions.labels), np.nan)
    if predictions.confidences is not None and predictions.label_probabilities is not None:
        probabilities, label_probabilities = predictions.confidences, predictions.label_probabilities
    # Many probabilities round to exactly 1, so ties are broken by the probability of the true class.
    indices = indices[np.lexsort((label_probabilities[indices], -probabilities[indices]))]
    columns = [array[indices].tolist() for array in (predictions.labels, predictions.predicted)]
    for array in (probabilities, label_probabilities):
        columns.append([None if math.isnan(value) else value for value in array[indices].tolist()])
    return [_Misclassification(*fields) for fields in zip(indices.tolist(), *columns, strict=True)]


def _build_records(
    run: Run, errors_by_split: Mapping[str, list[_Misclassification]], paths: Mapping[str, list[str]]
) -> list[dict[str, Any]]:
    return [
        {
            "split": split,
            "index": error.image_index,
            "path": paths[split][error.image_index] if paths else None,
            "class": run.result.class_names[error.label],
            "predicted": run.result.class_names[error.predicted],
            "probability": error.probability,
            "class_probability": error.label_probability,
        }
        for split, errors in errors_by_split.items()
        for error in errors
    ]


def _load_image_paths(run: Run, predictions: Mapping[str, Predictions]) -> dict[str, list[str]]:
    """Return the image paths of each split from split.csv, or {} for data without files.

    Raise UserError unless the rows have the labels of `predictions`, in the same order.
    """
    split_path = run.training_directory / SPLIT_FILE
    if not split_path.exists():
        return {}
    try:
        all_rows = read_split_file(split_path)
    except (OSError, KeyError, ValueError, csv.Error) as error:
        raise UserError(f"{split_path} is corrupt ({error}), so misclassified images have no paths.") from error
    paths = {}
    for split, split_predictions in predictions.items():
        # Cross-validation tests every image that has a fold.
        rows = [row for row in all_rows if (row.split if row.fold == NO_FOLD else "test") == split]
        expected_names = [run.result.class_names[label] for label in split_predictions.labels.tolist()]
        if [row.class_name for row in rows] != expected_names:
            raise UserError(
                f"The {split} rows of {split_path} do not match {PREDICTIONS_FILE}, so misclassified images have no "
                "paths. The file may have been sorted or edited."
            )
        paths[split] = [row.path for row in rows]
    return paths


def _load_file_thumbnails(run: Run, paths: Sequence[str], indices: Sequence[int]) -> dict[int, np.ndarray]:
    """Return the thumbnails of the readable files among `paths[indices]`, by index."""
    preprocessing = PreprocessingConfig("pad", run.result.input.levels, ignores_alpha=run.result.input.ignores_alpha)
    thumbnails = {}

    def load_thumbnail(position: int) -> None:
        index = indices[position]
        path = Path(paths[index])
        with suppress(OSError, ValueError):
            if path.is_file():
                thumbnails[index] = read_image(path, THUMBNAIL_SIZE, preprocessing)

    run_in_threads(load_thumbnail, len(indices))
    return thumbnails


def _load_array_thumbnails(run: Run, labels: np.ndarray, indices: Sequence[int]) -> dict[int, np.ndarray]:
    """Return the thumbnails of a dataset without image files, by index, or {} if it is unavailable or has changed."""
    try:
        test = _load_test_split(run)
        if not (test and np.array_equal(test.labels, labels)):
            return {}
        images = np.asarray(test.images)
    except (OSError, ValueError, UserError):
        return {}
    return {index: _resize_to_thumbnail(images[index]) for index in indices}


def _load_test_split(run: Run) -> Split | None:
    """Load the test split if it is fast to read and unchanged. This never downloads."""
    config = run.config.data
    root = Path(config.root)
    if cifar := {"cifar10": CIFAR10, "cifar100": CIFAR100}.get(config.name):
        return cifar.read_local_test_split(root).sort_by_class()
    if config.name == "digits" or (config.name == "npz" and root.is_file() and root.stat().st_size <= MAX_NPZ_BYTES):
        subset_arguments = config.imbalance, config.factor, config.subset_seed, config.holdout
        data = load_data(config.name, root, *subset_arguments, **get_data_options(config))
        return data.test if data.digest == run.result.digests["data"] else None
    return None


def _resize_to_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Resize and pad the image to a square. An image that would become thinner than a pixel is stretched instead."""
    image = Image.fromarray(pixels)
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    is_too_thin = max(image.size) > THUMBNAIL_SIZE * min(image.size)
    return np.array(image.resize(size) if is_too_thin else ImageOps.pad(image, size))


def _add_thumbnails(
    section: Section,
    stem: str,
    title: str,
    run: Run,
    errors: list[_Misclassification],
    labels: np.ndarray,
    paths: Sequence[str] | None,
) -> None:
    """Add the contact sheet and the HTML page of the test `errors`. `labels` and `paths` cover all test images."""
    class_names, support = run.result.class_names, np.array(run.result.test.support)
    error_counts = np.bincount([error.label for error in errors], minlength=len(class_names))
    error_class_count = int(np.count_nonzero(error_counts))
    worst_labels = np.lexsort((-error_counts, -error_counts / support.clip(min=1)))[:error_class_count].tolist()
    selected = _select_errors(errors, worst_labels)
    indices = [error.image_index for class_errors in selected.values() for error in class_errors]
    pixels = _load_file_thumbnails(run, paths, indices) if paths else _load_array_thumbnails(run, labels, indices)
    if not pixels:
        message = "No images are shown, because the dataset is unavailable or has changed."
        if paths:
            message = (
                f"No images are shown, because {paths[indices[0]]} cannot be read. If its directory has moved, "
                "move it back. A relative path starts at the working directory."
            )
        section.blocks.append(escape_markdown(message))
        return

    panels = []
    for label, class_errors in selected.items():
        thumbnails = [
            _Thumbnail(
                predicted_name=class_names[error.predicted],
                probability="" if error.probability is None else f"{error.probability:.0%}",
                source=paths[error.image_index] if paths else f"test image {error.image_index}",
                pixels=pixels.get(error.image_index),
            )
            for error in class_errors
        ]
        panels.append(
            _ClassPanel(class_names[label], f"{error_counts[label]:,} of {support[label]:,} wrong", thumbnails)
        )
    section.files[f"{stem}.jpg"] = _render_contact_sheet(panels[:MAX_SHEET_CLASSES])
    section.files[f"{stem}.html"] = _render_html(f"Misclassified images of {title}", panels, error_class_count)

    text = "Each row is a true class, the worst first, with its most confident errors and their predicted classes."
    link_text = "With their paths" if paths else "As a web page"
    if error_class_count > MAX_SHEET_CLASSES:
        text += f" These are {MAX_SHEET_CLASSES} of the {error_class_count:,} classes that have errors."
        link_text = "With more classes"
    if missing_count := len(indices) - len(pixels):
        text += f" {missing_count:,} of the {len(indices):,} images can no longer be read."
    section.blocks.append(f"{text} {link_text}: {format_markdown_link(f'{stem}.html')}")
    section.blocks.append(f"![The most confident errors of each class]({stem}.jpg)")


def _select_errors(errors: list[_Misclassification], labels: list[int]) -> dict[int, list[_Misclassification]]:
    """Return the first errors of each of `labels`, up to `MAX_THUMBNAILS` in total.

    The classes on the contact sheet get a full row each. The other classes share the remaining thumbnails.
    """
    sheet_labels, other_labels = labels[:MAX_SHEET_CLASSES], labels[MAX_SHEET_CLASSES:]
    limits = dict.fromkeys(sheet_labels, MAX_THUMBNAILS_PER_CLASS)
    if other_labels:
        remaining_count = MAX_THUMBNAILS - sum(limits.values())
        limit = int(np.clip(remaining_count // len(other_labels), 1, MAX_THUMBNAILS_PER_CLASS))
        limits |= dict.fromkeys(other_labels[:remaining_count], limit)
    selected: dict[int, list[_Misclassification]] = {label: [] for label in limits}
    for error in errors:
        if error.label in limits and len(selected[error.label]) < limits[error.label]:
            selected[error.label].append(error)
    return selected


def _render_contact_sheet(panels: Sequence[_ClassPanel]) -> bytes:
    """Return a JPEG with one row per class."""
    column_width, row_height = THUMBNAIL_SIZE + THUMBNAIL_GAP, THUMBNAIL_SIZE + CAPTION_HEIGHT
    width = CLASS_COLUMN_WIDTH + max(len(panel.thumbnails) for panel in panels) * column_width
    height = THUMBNAIL_GAP + len(panels) * row_height
    tiles = []
    with use_plot_style():
        # Matplotlib draws only the text, for which it finds fonts in any script. Pasting the images is faster.
        figure = Figure(figsize=((width + 0.5) / SHEET_DPI, (height + 0.5) / SHEET_DPI), dpi=SHEET_DPI)

        def draw_text(text: str, x: float, y: float, size: int = 11, color: str = "black") -> None:
            figure.text(x, height - y, text, size=size, color=color, transform=IdentityTransform())

        for row, panel in enumerate(panels):
            top = THUMBNAIL_GAP + row * row_height
            middle = top + THUMBNAIL_SIZE / 2
            draw_text(_truncate_to_width(panel.name, MAX_CAPTION_LENGTH), THUMBNAIL_GAP, middle - 4, size=13)
            draw_text(panel.summary, THUMBNAIL_GAP, middle + 18, color="#555555")
            for column, thumbnail in enumerate(panel.thumbnails):
                left = CLASS_COLUMN_WIDTH + column * column_width
                name = _truncate_to_width(thumbnail.predicted_name, MAX_CAPTION_LENGTH - 1 - len(thumbnail.probability))
                draw_text(f"{name} {thumbnail.probability}", left, top + THUMBNAIL_SIZE + 16)
                tiles.append((top, left, MISSING_IMAGE_GRAY if thumbnail.pixels is None else thumbnail.pixels))
        assign_fonts(figure)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
    sheet = np.array(canvas.buffer_rgba())[..., :3]
    for top, left, pixels in tiles:
        sheet[top : top + THUMBNAIL_SIZE, left : left + THUMBNAIL_SIZE] = pixels
    return _encode_jpeg(sheet)


def _truncate_to_width(name: str, width: int) -> str:
    """Truncate `name` to `width` cells. A CJK character takes two, and one that no font has becomes a longer escape."""
    for length in range(width, 3, -1):
        truncated = truncate_label(name, length)
        if cell_len(truncated) <= width:
            return truncated
    return truncate_label(name, 4)[: width - 1] + "…"


def _render_html(title: str, panels: Sequence[_ClassPanel], error_class_count: int) -> bytes:
    """Return a self-contained page, with embedded images and no scripts."""
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        f"<title>{_escape_html(title)}</title>\n<style>{_CSS}</style>\n<h1>{_escape_html(title)}</h1>",
        f"<p>Classes with errors: {error_class_count:,}. Shown here, the worst first: {len(panels):,}. "
        "Each caption gives the predicted class.</p>",
    ]
    for panel in panels:
        lines.append(f"<h2>{_escape_html(panel.name)} <small>{panel.summary}</small></h2>")
        for predicted_name, probability, source, pixels in panel.thumbnails:
            if pixels is None:
                image = "<p>The file cannot be read.</p>"
            else:
                image = f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(_encode_jpeg(pixels)).decode()}">'
            caption = f"{_escape_html(predicted_name)} {probability}<br><small>{_escape_html(source)}</small>"
            lines.append(f"<figure>{image}<figcaption>{caption}</figcaption></figure>")
    return "\n".join([*lines, "</html>\n"]).encode()


def _escape_html(text: str) -> str:
    return html.escape(escape_control_characters(text))


def _encode_jpeg(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=88)
    return file.getvalue()
