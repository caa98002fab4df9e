"""The event file, read back with TensorBoard's own loader."""

import errno
import html
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import metadata as hparams

from longtail.engine.runs.tensorboard import TensorBoardWriter

SPECIAL_NAMES = ["=1+1", "<b>", "50%_x", "猫", "*a*|b", "a\nb", "a\\nb"]


def write_run(directory, names, counts, epochs):
    """Write and load a run in which class j has the test accuracy j + epoch and the training accuracy j."""
    writer, labels = TensorBoardWriter(directory, names, counts), np.arange(len(names), dtype=float)
    for epoch in range(1, epochs + 1):
        row = {"epoch": epoch, "lr": 0.5, "train_loss": 2.0, "test_accuracy": 10.0 * epoch, "test_few": None}
        writer.add_epoch(row, labels + epoch, np.where(labels == 1, np.nan, labels))
    confusion = [[label, label, 1] for label in range(len(names))]
    writer.finish(
        {"loss.name": "ldam", "optim.lr": 0.1, "optim.milestones": [160, 180]}, {"test": {"confusion": confusion}}
    )
    writer.close()
    return EventAccumulator(str(directory)).Reload()


def get_points(events, tag):
    return [(point.step, point.value) for point in events.Scalars(tag)]


def get_string(events, tag):
    return events.Tensors(tag)[0].tensor_proto.string_val[0]


def get_chart_tags(events):
    """Return the tags that each Custom Scalars chart shows."""
    layout = layout_pb2.Layout.FromString(get_string(events, "custom_scalars__config__"))
    return [
        {tag for tag in events.Tags()["scalars"] if re.match("|".join(chart.multiline.tag), tag)}
        for category in layout.category
        for chart in category.chart
    ]


def test_one_file_has_scalars_charts_table_image_and_hparams(tmp_path):
    events = write_run(tmp_path, ["cat", "dog"], [5, 50], epochs=2)
    assert len(list(tmp_path.rglob("*"))) == 1
    assert {tag: get_points(events, tag) for tag in events.Tags()["scalars"]} == {
        "accuracy/test": [(1, 10), (2, 20)],
        "optimization/lr": [(1, 0.5), (2, 0.5)],
        "optimization/train_loss": [(1, 2), (2, 2)],
        "class_accuracy/cat": [(1, 1), (2, 2)],
        "class_accuracy/dog": [(1, 2), (2, 3)],
        "class_train_accuracy/cat": [(1, 0), (2, 0)],
    }
    assert get_chart_tags(events)[0] == {"class_accuracy/cat", "class_accuracy/dog"}
    assert b"| dog | 1 | 50 |\n| cat | 0 | 5 |" in get_string(events, "class_counts")
    [image] = events.Images("confusion_matrix")
    assert (image.step, Image.open(io.BytesIO(image.encoded_image_string)).width) == (2, image.width)
    content = events.PluginTagToContent("hparams")[hparams.SESSION_START_INFO_TAG]
    hyperparameters = hparams.parse_session_start_info_plugin_data(content).hparams
    assert {key: value.string_value or value.number_value for key, value in hyperparameters.items()} == {
        "loss.name": "ldam",
        "optim.lr": 0.1,
        "optim.milestones": "[160, 180]",
    }


def test_resumed_run_has_one_point_per_epoch(tmp_path):
    write_run(tmp_path, ["a", "b"], [5, 5], epochs=5)
    events = write_run(tmp_path, ["a", "b"], [5, 5], epochs=4)
    assert {tuple(step for step, _ in get_points(events, tag)) for tag in events.Tags()["scalars"]} == {(1, 2, 3, 4)}


@pytest.mark.slow
def test_special_class_names_are_escaped_and_distinct(tmp_path):
    names = [*SPECIAL_NAMES, "a", "a.", "ab", "a(", "b"]
    events = write_run(tmp_path, names, [9] * 12, epochs=1)
    tags = [f"class_accuracy/{name}" for name in [*names[:5], "a\\nb", "a\\nb'", *names[7:]]]
    assert [get_points(events, tag) for tag in tags] == [[(1, label + 1)] for label in range(12)]
    assert get_chart_tags(events)[-2:] == [set(tags[:10]), set(tags[10:])]
    page = plugin_util.markdown_to_safe_html(get_string(events, "class_counts"))
    cells = [html.unescape(cell) for cell in re.findall("<td>([^<]*)</td>", page)]
    assert cells[:15:3] == names[:5]


@pytest.mark.slow
def test_class_curves_are_sampled_from_most_frequent_to_rarest(tmp_path):
    events = write_run(tmp_path, [f"c{label}" for label in range(8000)], list(range(1, 8001)), epochs=1)
    assert sum(tag.startswith("class_accuracy/") for tag in events.Tags()["scalars"]) == 500
    assert [get_points(events, f"class_accuracy/c{label}") for label in (0, 7999)] == [[(1, 1)], [(1, 8000)]]
    assert events.Images("confusion_matrix")[0].width < 1500


def test_full_disk_raises_os_error(tmp_path, monkeypatch):
    class FullDisk(io.RawIOBase):
        is_full = False

        def writable(self):
            return True

        def write(self, data):
            if self.is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            return len(data)

    disk = FullDisk()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda *_: io.BufferedWriter(disk))
        writer = TensorBoardWriter(tmp_path, ["a", "b"], [5, 5])
    disk.is_full = True
    with pytest.raises(OSError, match="No space"):
        writer.add_epoch({"epoch": 1}, np.zeros(2), np.zeros(2))
    disk.is_full = False
    writer.close()
