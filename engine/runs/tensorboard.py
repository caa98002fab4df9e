"""Writes a run's TensorBoard events to one file.

An epoch on a GPU takes tens of milliseconds, and `torch.utils.tensorboard` would take longer than that for its 200
scalars. Here an epoch is a single event. It is written synchronously, so a failed write raises.
"""

import io
import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as custom_scalar
from tensorboard.plugins.hparams import metadata as hparams
from tensorboard.plugins.hparams import plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from ...metrics.classification import sort_classes_by_count
from ...metrics.confusion import render_confusion_image
from ...utils.text import escape_control_characters

# TensorBoard becomes slow with thousands of tags. With more classes, an evenly spaced sample of them gets curves.
MAX_CLASS_CURVES = 500
CURVES_PER_CHART = 10

SummaryValue = summary_pb2.Summary.Value


class TensorBoardWriter:
    """Replaces the event files in `directory`. A resumed run adds its earlier epochs again, so none appears twice."""

    def __init__(self, directory: Path, class_names: Sequence[str], class_counts: Sequence[int]) -> None:
        self._class_names = class_names
        self._class_counts = class_counts
        self._epoch = 0

        # The classes that get curves, from the most frequent to the rarest.
        ranks = np.linspace(0, len(class_counts) - 1, min(len(class_counts), MAX_CLASS_CURVES))
        self._curve_labels = np.array(sort_classes_by_count(class_counts))[ranks.round().astype(int)]
        self._curve_names = _disambiguate_names(
            [escape_control_characters(class_names[label]) for label in self._curve_labels]
        )

        for stale_path in directory.glob("events.out.tfevents.*"):
            stale_path.unlink()
        # A running TensorBoard only reads a file with a new name.
        self._file = (directory / f"events.out.tfevents.{time.time():.6f}").open("wb")
        self._record_writer = RecordWriter(self._file)
        self._write_event(event_pb2.Event(file_version="brain.Event:2"))

        count_rows = [
            (name, label, class_counts[label])
            for name, label in zip(self._curve_names, self._curve_labels, strict=True)
        ]
        count_table = _build_table("class_counts", ("class", "label", "training images"), count_rows)
        self._write_values(_build_chart_layout(self._curve_names), count_table)

    def add_epoch(self, row: Mapping[str, Any], test_per_class: np.ndarray, train_per_class: np.ndarray) -> None:
        """Add a `row` of metrics.csv and the per-class accuracies, which are NaN for a class without images."""
        self._epoch = int(row["epoch"])
        scalars = [(_get_tag(column), value) for column, value in row.items() if column != "epoch"]
        for prefix, accuracies in ("class_accuracy/", test_per_class), ("class_train_accuracy/", train_per_class):
            tags = [prefix + name for name in self._curve_names]
            scalars += zip(tags, accuracies[self._curve_labels].tolist(), strict=True)

        event = event_pb2.Event(step=self._epoch)
        add_value = event.summary.value.add
        for tag, value in scalars:
            if value is not None and not math.isnan(value):
                add_value(tag=tag, simple_value=value)
        self._write_event(event)

    def finish(self, hyperparameters: Mapping[str, Any], result: Mapping[str, Any]) -> None:
        """Add the hyperparameters and the confusion matrix of the last epoch."""
        image = render_confusion_image(result["test"]["confusion"], self._class_names, self._class_counts)
        png_buffer = io.BytesIO()
        image.save(png_buffer, "PNG", compress_level=3)
        image_summary = summary_pb2.Summary.Image(
            width=image.width, height=image.height, colorspace=3, encoded_image_string=png_buffer.getvalue()
        )
        self._write_values(SummaryValue(tag="confusion_matrix", image=image_summary), _build_hparams(hyperparameters))

    def close(self) -> None:
        self._file.close()

    def _write_values(self, *values: Any) -> None:
        self._write_event(event_pb2.Event(step=self._epoch, summary=summary_pb2.Summary(value=values)))

    def _write_event(self, event: Any) -> None:
        event.wall_time = time.time()
        self._record_writer.write(event.SerializeToString())
        self._record_writer.flush()


def _get_tag(column: str) -> str:
    """Return the tag for a column of metrics.csv. TensorBoard sorts by tag, which puts `accuracy/test` first."""
    if column in ("lr", "train_loss"):
        return f"optimization/{column}"
    if column.startswith("train_loss_"):
        return f"loss_terms/{escape_control_characters(column.removeprefix('train_loss_'))}"
    return f"accuracy/{column.removesuffix('_accuracy')}"


def _disambiguate_names(names: Sequence[str]) -> list[str]:
    """Append apostrophes to repeated class names, which would otherwise share a curve."""
    unique_names: dict[str, None] = {}  # an ordered set
    for name in names:
        while name in unique_names:
            name += "'"
        unique_names[name] = None
    return list(unique_names)


def _build_chart_layout(class_names: Sequence[str]) -> Any:
    """Build the charts of the Custom Scalars tab. `class_names` is sorted by descending training count."""

    def build_chart(title: str, tag_patterns: Iterable[str]) -> Any:
        return layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=tag_patterns))

    overview_charts = [
        build_chart("Test accuracy of each class", ["class_accuracy/"]),
        build_chart("Training accuracy of each class", ["class_train_accuracy/"]),
        build_chart("Test accuracy: many, medium, few", ["accuracy/test_(many|medium|few)$"]),
    ]
    categories = [layout_pb2.Category(title="All classes", chart=overview_charts)]
    if len(class_names) > CURVES_PER_CHART:
        charts = []
        for start in range(0, len(class_names), CURVES_PER_CHART):
            names = class_names[start : start + CURVES_PER_CHART]
            tag_patterns = [f"class_accuracy/{re.escape(name)}$" for name in names]
            charts.append(build_chart(f"{names[0]} to {names[-1]}", tag_patterns))
        categories.append(layout_pb2.Category(title="Test accuracy, from frequent classes to rare", chart=charts))
    layout = layout_pb2.Layout(category=categories)
    return _build_string_value(custom_scalar.CONFIG_SUMMARY_TAG, custom_scalar.PLUGIN_NAME, layout.SerializeToString())


def _build_table(tag: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> Any:
    """Build a Markdown table for the Text tab."""

    def escape_cell(cell: object) -> str:
        # TensorBoard's Markdown ignores some backslash escapes, so punctuation is written as HTML character references.
        return re.sub(r"[!-/:-@\[-`{-~]", lambda match: f"&#{ord(match[0])};", str(cell))

    escaped_rows = [[escape_cell(cell) for cell in row] for row in rows]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *escaped_rows)]
    return _build_string_value(tag, "text", "\n".join(lines).encode())


def _build_hparams(hyperparameters: Mapping[str, Any]) -> Any:
    """Build the run's row in the HParams tab. TensorBoard infers the columns from all runs, and metrics from tags."""
    plugin_data = plugin_data_pb2.HParamsPluginData()
    for key, value in hyperparameters.items():
        field = plugin_data.session_start_info.hparams[key]
        if isinstance(value, int | float) and not isinstance(value, bool):
            field.number_value = value
        else:
            field.string_value = escape_control_characters(str(value))
    summary_value = _build_string_value(hparams.SESSION_START_INFO_TAG, hparams.PLUGIN_NAME, b"")
    summary_value.metadata.CopyFrom(hparams.create_summary_metadata(plugin_data))
    return summary_value


def _build_string_value(tag: str, plugin_name: str, content: bytes) -> Any:
    value = SummaryValue(tag=tag, tensor=tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[content]))
    value.metadata.plugin_data.plugin_name = plugin_name
    return value
