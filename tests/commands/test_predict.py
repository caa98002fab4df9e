import csv
import io
from pathlib import Path

import numpy as np
import pytest
from image_helpers import write_noise_images
from PIL import Image

from longtail.analysis.trained import TrainedRun, load_run
from longtail.utils.errors import UserError


@pytest.mark.slow
def test_outdated_refit_is_rejected(tiny, cli):
    cli(tiny, "optim.epochs=1", "--out", "run")
    cli("refit", "run", "tau_norm")
    for file in Path("run").iterdir():
        if file.is_file():
            file.unlink()
    cli(tiny, "optim.epochs=2", "--out", "run")
    assert "trained again" in cli("predict", "run/refit/tau_norm", "new", status=2).err


@pytest.mark.slow
def test_top_and_min_probability(tiny, cli):
    cli(tiny, "--out", "run")
    images = np.load("patterns.npz")["test_images"][::4]
    Path("new").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"new/{index}.png")
    expected = load_run("run").probabilities(images)

    def predict_rows(*argv):
        return list(csv.reader(io.StringIO(cli("predict", "run", *argv, "new").out)))[1:]

    top_2_rows = predict_rows("--top", 2)
    assert [Path(row[0]).stem for row in top_2_rows] == list("001122")
    assert [int(row[1]) for row in top_2_rows] == np.argsort(-expected)[:, :2].ravel().tolist()
    assert [float(row[2]) for row in top_2_rows] == pytest.approx(-np.sort(-expected)[:, :2].ravel(), abs=1e-5)
    assert predict_rows() == top_2_rows[::2] and len(predict_rows("--top", 99)) == 9

    threshold = sorted(row[2] for row in top_2_rows)[3]  # the threshold is inclusive
    thresholded_rows = predict_rows("--top", 2, "--min-probability", threshold)
    assert thresholded_rows == [
        [path, name if probability >= threshold else "", probability] for path, name, probability in top_2_rows
    ]
    assert sum(not row[1] for row in thresholded_rows) == 3


@pytest.mark.parametrize("option", ["--top=0", "--top=two", "--min-probability=90", "--min-probability=nan"])
def test_invalid_option_is_named_in_the_error(cli, option):
    assert option.partition("=")[0] in cli("predict", "run", "new", option, status=2).err


@pytest.mark.slow
def test_unreadable_files_are_listed_after_all_other_rows(tiny, cli, monkeypatch):
    monkeypatch.setattr(TrainedRun, "batch_size", 2)
    cli(tiny, "optim.epochs=0", "--out", "run")
    paths = write_noise_images(Path(), new=9)
    rows = cli("predict", "run", "new").out.splitlines()
    unreadable_indices = [0, 1, 4, 8]  # includes an entire batch
    for index in unreadable_indices:
        paths[index].write_bytes(paths[index].read_bytes()[:100])
    paths[4].unlink()
    paths[4].symlink_to("missing.png")

    output = cli("predict", "run", "new", status=2)
    expected_rows = [row.split(",") for index, row in enumerate(rows[1:]) if index not in unreadable_indices]
    header, *actual_rows = csv.reader(io.StringIO(output.out))
    assert header == ["path", "class", "probability"]
    assert [row[:2] for row in actual_rows] == [row[:2] for row in expected_rows]
    assert [float(row[2]) for row in actual_rows] == pytest.approx([float(row[2]) for row in expected_rows], abs=1e-5)
    assert [index for index, path in enumerate(paths) if str(path) in output.err] == unreadable_indices

    predictions = []
    with pytest.raises(UserError, match="4 images cannot be read"):
        predictions.extend(load_run("run").predict("new"))
    assert [str(prediction.path) for prediction in predictions] == [row[0] for row in expected_rows]
