import base64
import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest
from image_helpers import save_image, write_noise_images
from PIL import Image
from rich.cells import cell_len
from synthetic_runs import run_report, write_synthetic_run

from longtail.analysis.report import misclassifications
from longtail.analysis.report.data_groups import build_data_groups
from longtail.analysis.report.experiments import collect_experiments
from longtail.datasets.download import Archive
from longtail.utils.predictions import Predictions, read_predictions, write_predictions
from longtail.utils.text import escape_csv

CUSTOM_DATA = {"data.name": "folder", "data.root": "photos"}
LABELS = np.array([0, 0, 0, 0, 1, 1])


def build_section(root):
    """Return the section's Markdown, its files, and the messages about skipped files."""
    experiments, skipped = collect_experiments([root])
    group = build_data_groups(experiments, [], {}, None)[0]
    blocks, files = misclassifications.build_misclassification_section(group, "m", skipped)
    return "\n".join(blocks), files, skipped


def parse_records(files):
    return list(csv.DictReader(io.StringIO(files["m.csv"].decode(), newline="")))


def decode_thumbnails(files):
    encoded_images = re.findall(r'base64,([^"]+)"', files["m.html"].decode())
    return [np.array(Image.open(io.BytesIO(base64.b64decode(encoded)))) for encoded in encoded_images]


def write_split(directory, rows, header=("path", "class", "split")):
    with (directory / "split.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *([escape_csv(str(field)) for field in row] for row in rows)])


def make_predictions(first_class_probabilities):
    probabilities = np.array([[value, 1 - value] for value in first_class_probabilities], np.float32)
    top_classes = np.argsort(-probabilities, axis=1)
    top_probabilities = np.take_along_axis(probabilities, top_classes, 1)
    label_probabilities = probabilities[np.arange(len(LABELS)), LABELS]
    return Predictions(LABELS, top_classes[:, 0], probabilities, label_probabilities, top_classes, top_probabilities)


def write_gray_image_run(root, class_names=("cat", "dog"), file_name="{}.png"):
    """Write a run whose test image i has the gray level 40 * i. Images 2, 3, 5 and 1 are misclassified."""
    directory = write_synthetic_run(root / "runs", CUSTOM_DATA, (1, 1), support=[4, 2], class_names=list(class_names))
    write_predictions(directory, {"test": make_predictions([0.9, 0.4, 0.01, 0.2, 0.25, 0.7])})
    paths = [save_image(root / file_name.format(index), np.full((9, 9, 3), 40 * index, np.uint8)) for index in range(6)]
    rows = [(path, class_names[label], "test") for path, label in zip(paths, LABELS, strict=True)]
    write_split(directory, [(paths[0], class_names[0], "train"), *rows])
    return directory, paths


def test_errors_have_matching_paths_and_thumbnails_in_order_of_confidence(tmp_path):
    _, paths = write_gray_image_run(tmp_path)
    text, files, skipped = build_section(tmp_path)
    assert "misclassifies 4 of 6 test images" in text and not skipped
    assert [tuple(record.values()) for record in parse_records(files)] == [
        ("test", "2", str(paths[2]), "cat", "dog", "0.99", "0.01"),
        ("test", "3", str(paths[3]), "cat", "dog", "0.8", "0.2"),
        ("test", "5", str(paths[5]), "dog", "cat", "0.7", "0.3"),
        ("test", "1", str(paths[1]), "cat", "dog", "0.6", "0.4"),
    ]
    assert [thumbnail.mean() for thumbnail in decode_thumbnails(files)] == pytest.approx([80, 120, 40, 200], abs=1)
    sheet = np.array(Image.open(io.BytesIO(files["m.jpg"])))
    centers = [sheet[72 + 158 * row, 234 + 136 * column, 0] for row, column in [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]]
    assert centers == pytest.approx([80, 120, 40, 200, 255], abs=1)


@pytest.mark.slow
@pytest.mark.usefixtures("figure_specs")
def test_report_links_to_files_and_is_reproducible(tmp_path):
    write_gray_image_run(tmp_path)
    text = run_report(tmp_path, misclassifications=True)
    links = re.findall(r"\(([\w-]+-(?:mistakes|answered)\.\w+)\)", text)
    assert sorted(Path(link).suffix for link in links) == [".csv", ".html", ".jpg", ".pdf", ".png"]
    assert all((tmp_path / "out" / link).exists() for link in links)
    assert run_report(tmp_path, misclassifications=True) == text


def test_every_image_with_a_fold_is_a_test_image(tmp_path):
    directory, paths = write_gray_image_run(tmp_path)
    rows = [(path, ["cat", "dog"][LABELS[index]], "train", index % 3) for index, path in enumerate(paths)]
    write_split(directory, rows, ("path", "class", "split", "fold"))
    _, files, _ = build_section(tmp_path)
    assert [record["path"] for record in parse_records(files)] == [str(paths[index]) for index in (2, 3, 5, 1)]


@pytest.mark.parametrize(
    "edit",
    [lambda lines: lines[:1] + lines[:0:-1], lambda lines: lines[:-1], lambda _: ["a", "b"]],
    ids=["reversed", "truncated", "replaced"],
)
def test_edited_split_file_gives_no_paths(tmp_path, edit):
    directory, _ = write_gray_image_run(tmp_path)
    split_path = directory / "split.csv"
    split_path.write_text("\n".join(edit(split_path.read_text().splitlines())))
    _, files, skipped = build_section(tmp_path)
    assert [record["path"] for record in parse_records(files)] == [""] * 4 and list(files) == ["m.csv"]
    assert "split.csv" in skipped[0]


def test_missing_and_corrupt_images_are_counted_and_stay_in_csv(tmp_path):
    _, paths = write_gray_image_run(tmp_path)
    paths[2].unlink()
    paths[3].write_bytes(b"not an image")
    text, files, _ = build_section(tmp_path)
    assert "2 of the 4 images can no longer be read" in text and len(decode_thumbnails(files)) == 2
    assert len(parse_records(files)) == 4


def test_moved_image_directory_gives_message_and_original_paths(tmp_path):
    _, paths = write_gray_image_run(tmp_path, file_name="photos/{}.png")
    (tmp_path / "photos").rename(tmp_path / "moved")
    text, files, _ = build_section(tmp_path)
    assert "2.png cannot be read. If its directory has moved" in text and list(files) == ["m.csv"]
    assert [record["path"] for record in parse_records(files)] == [str(paths[index]) for index in (2, 3, 5, 1)]


@pytest.mark.slow
def test_class_names_and_paths_are_escaped(tmp_path):
    names = ["=1+1<script>$\\frac{$|", '猫\r\n"x",\x1b' + "y" * 300]
    write_gray_image_run(tmp_path, names, "<img src=x onerror=alert(1)>,'{}.png")
    text, files, skipped = build_section(tmp_path)
    page = files["m.html"].decode()
    assert not skipped and "<script" not in page + text and "<img src=x" not in page + text and "\x1b" not in page
    first_record = parse_records(files)[0]
    assert (first_record["class"], first_record["predicted"]) == ("'" + names[0], names[1])
    assert len(decode_thumbnails(files)) == 4


@pytest.mark.slow
def test_thousands_of_classes_are_listed_but_only_worst_get_thumbnails(tmp_path, monkeypatch):
    monkeypatch.setattr(misclassifications, "MAX_THUMBNAILS", 20)
    monkeypatch.setattr(misclassifications, "MAX_SHEET_CLASSES", 2)
    directory = write_synthetic_run(tmp_path, CUSTOM_DATA, correct=[1] * 1999 + [0], support=[2] * 2000)
    labels = np.repeat(np.arange(2000), 2)
    predicted = np.where((np.arange(4000) % 2 == 0) & (labels < 1999), labels, (labels + 1) % 2000)
    write_predictions(directory, {"test": Predictions(labels, predicted)})  # as from a refit without probabilities
    (path,) = write_noise_images(tmp_path, a=1)
    write_split(directory, [(path, f"class{label}", "test") for label in labels])
    text, files, _ = build_section(tmp_path)
    records = parse_records(files)
    assert len(records) == 2001 and records[0]["probability"] == ""
    assert len(decode_thumbnails(files)) <= 20 and re.search("<h2>(.*?) <", files["m.html"].decode())[1] == "class1999"
    assert "2 of the 2,000 classes" in text and "Min. probability" not in text


def test_only_best_row_on_validation_is_read(tmp_path, monkeypatch):
    for lr, correct, val_accuracy in [(0.1, 90, 10), (0.2, 60, 30), (0.3, 70, 20)]:
        config = {"data.name": "cifar10", "data.root": str(tmp_path), "data.holdout": 5, "optim.lr": lr}
        write_synthetic_run(tmp_path, config, (correct, correct), val_accuracy=val_accuracy, with_predictions=True)
    read_directories = []

    def record_read(directory):
        read_directories.append(directory)
        return read_predictions(directory)

    monkeypatch.setattr(misclassifications, "read_predictions", record_read)
    monkeypatch.setattr(Archive, "ensure_extracted", lambda *arguments: pytest.fail("A report must not download."))
    text, files, _ = build_section(tmp_path)
    assert len(read_directories) == 1 and len(parse_records(files)) == 80
    assert "best row on the validation images" in text


def test_run_without_predictions_has_no_section(tmp_path):
    write_synthetic_run(tmp_path, CUSTOM_DATA)
    assert build_section(tmp_path) == ("", {}, [])


def test_run_without_errors_has_no_files(tmp_path):
    write_synthetic_run(tmp_path, CUSTOM_DATA, correct=(100, 100), with_predictions=True)
    text, files, _ = build_section(tmp_path)
    assert "misclassifies 0 of 200 test images" in text and not files


@pytest.mark.parametrize("predicted", [np.array([0, 0, 0, 0, 1, 7]), np.zeros(5, int), np.zeros(6)])
def test_predictions_that_do_not_match_result_are_skipped(tmp_path, predicted):
    directory, _ = write_gray_image_run(tmp_path)
    write_predictions(directory, {"test": Predictions(LABELS, predicted)})
    text, files, skipped = build_section(tmp_path)
    assert (text, files) == ("", {}) and "corrupt" in skipped[0]


@pytest.mark.slow
def test_paths_of_cross_validated_run_match_predict(tiny, cli, tmp_path):
    # Without training, the model of every fold equals the saved one, so `predict` must agree with all of them.
    paths = write_noise_images(tmp_path / "photos", a=9, b=6, c=3)
    overrides = ["data.name=folder", f"data.root={tmp_path}/photos", "data.size=8", "data.folds=3"]
    cli(tiny, *overrides, "data.mean=[0.5,0.5,0.5]", "data.std=[1,1,1]", "optim.epochs=0", "--out", "run")
    expected = {
        prediction["path"]: float(prediction["probability"])
        for prediction in csv.DictReader(io.StringIO(cli("predict", "run", *paths).out))
        if prediction["class"] != Path(prediction["path"]).parent.name
    }
    text, files, skipped = build_section(tmp_path / "run")
    assert "of 18 test images" in text and not skipped and np.std(list(expected.values())) > 0.01
    actual = {record["path"]: float(record["probability"]) for record in parse_records(files)}
    assert actual == pytest.approx(expected, abs=2e-4)


@pytest.mark.slow
def test_paths_of_test_and_validation_errors_match_predict(tiny, cli, tmp_path):
    write_noise_images(tmp_path / "photos", a=20, b=15, c=10)
    overrides = ["data.name=folder", f"data.root={tmp_path}/photos", "data.size=8", "data.holdout=2"]
    cli(tiny, *overrides, "optim.epochs=0", "--out", "run")
    _, files, skipped = build_section(tmp_path / "run")
    records = parse_records(files)
    assert not skipped and {record["split"] for record in records} == {"test", "val"} and decode_thumbnails(files)
    assert all(record["path"].startswith(str(tmp_path / "photos" / record["class"])) for record in records)
    predictions = csv.DictReader(io.StringIO(cli("predict", "run", *(record["path"] for record in records)).out))
    for record, prediction in zip(records, predictions, strict=True):
        assert record["predicted"] == prediction["class"] != record["class"]
        assert float(record["probability"]) == pytest.approx(float(prediction["probability"]), abs=2e-4)


@pytest.mark.slow
def test_npz_images_are_shown_only_while_file_is_unchanged(tiny, cli, tmp_path):
    cli(tiny, "optim.epochs=0", "--out", "runs")
    arrays = dict(np.load(tmp_path / "patterns.npz"))
    _, files, _ = build_section(tmp_path / "runs")
    first_index = int(re.search(r"test image (\d+)", files["m.html"].decode())[1])
    image = arrays["test_images"][np.argsort(arrays["test_labels"].ravel(), kind="stable")[first_index]]
    expected = Image.fromarray(image).convert("RGB").resize((misclassifications.THUMBNAIL_SIZE,) * 2)
    assert np.abs(decode_thumbnails(files)[0] - np.array(expected, float)).mean() < 4

    np.savez(tmp_path / "patterns.npz", **arrays | {"test_images": 255 - arrays["test_images"]})
    _, files, _ = build_section(tmp_path / "runs")
    assert list(files) == ["m.csv"]


@pytest.mark.parametrize("name", ["", "fox", "a very long name of a class", "猫" * 40, "\x1b" * 40])
def test_truncated_caption_fits_width(name):
    assert cell_len(misclassifications._truncate_to_width(name, 13)) <= 13


def test_threshold_table_counts_classes_that_remain_answered():
    predictions = make_predictions([0.96, 0.96, 0.96, 0.4, 0.6, 0.6])
    lines = misclassifications.format_threshold_table(predictions).splitlines()
    assert lines[2] == "| 0 | 6 | 100.0 | 50.0 | 37.5 | 2 of 2 |"
    assert lines[-1] == "| 0.95 | 3 | 50.0 | 100.0 | 100.0 | 1 of 2 |"
