import io
import re
import sys

import numpy as np
import pytest

from longtail.commands.result_table import format_interval, print_refit_row, print_result
from longtail.metrics.classification import score_labels, score_predictions
from longtail.utils.predictions import Predictions

PROBABILITY_METRICS = {"ece": 12.345, "nll": 10.5, "auroc": 0.9, "auprc": 0.5}


def make_result(class_names, class_counts, support, recalls):
    """Return a result without the optional intervals and probability metrics."""
    scores = {"accuracy": 91.0, "balanced_accuracy": 62.5, "many": 80.0, "medium": None, "few": 45.0}
    scores |= {"support": support, "per_class": recalls}
    scores |= {"precision": [11.0] * len(class_names), "f1": [22.0] * len(class_names)}
    return {"class_names": class_names, "class_counts": class_counts, "test": scores}


def render_lines(capsys, result):
    """Return the output of `print_result` with normalized whitespace, without rules and blank lines."""
    print_result(result)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.strip(" ─")]


def test_few_classes_are_listed_with_their_training_counts(capsys):
    assert render_lines(capsys, make_result(["cat", "dog"], [5, 5000], [10, 10], [45.0, 80.0])) == [
        "train test",
        "class images images accuracy",
        "dog 5,000 10 80.00",
        "cat 5 10 45.00",
        "Test accuracy 91.00% (many 80.00, few 45.00)",
    ]


def test_imbalanced_test_split_shows_balanced_accuracy_first(capsys):
    assert render_lines(capsys, make_result(["a", "b", "c"], [500, 9, 5], [90, 10, 0], [80.0, 45.0, None])) == [
        "train test",
        "class images images precision recall F1",
        "a 500 90 11.00 80.00 22.00",
        "b 9 10 11.00 45.00 22.00",
        "c 5 0 11.00 - 22.00",
        "Excluded from the mean, with no test images: c.",
        "Test balanced accuracy 62.50%, accuracy 91.00% (many 80.00, few 45.00)",
    ]


def test_validation_split_has_a_separate_line(capsys):
    result = make_result(["a", "b"], [500, 5], [10, 10], [80.0, 45.0])
    result["val"] = result["test"] | {"accuracy": 70.0, "few": None}
    assert "Validation accuracy 70.00%" in render_lines(capsys, result)


def test_thousands_of_classes_are_summarized_by_shot_group(capsys):
    class_names = [f"species {label}" for label in range(8000)]
    class_counts, support = [300] * 3000 + [7] * 4999 + [2], [3] * 7999 + [1]
    recalls = [100.0] * 3000 + [50.0] * 4999 + [0.0]
    lines = render_lines(capsys, make_result(class_names, class_counts, support, recalls))
    assert len(lines) < 22
    assert "many (3000) 300 3 11.00 100.00 22.00" in lines
    assert "few (5000) 2 to 7 1 to 3 11.00 49.99 22.00" in lines
    assert lines[6] == "species 7999 2 1 11.00 0.00 22.00"


def test_class_names_are_not_interpreted_as_markup(capsys):
    class_names = ["=1+1", "<b>", "50%_x", "猫", "[red]a[/]", ":smile:", "x" * 200, "a\x1b[2J\nb"]
    lines = render_lines(capsys, make_result(class_names, [9] * 8, [1] * 8, [0.0] * 8))
    assert [line.split()[0] for line in lines[2:-1]] == [*class_names[:-1], r"a\x1b[2J\nb"]


def test_metrics_on_other_data_do_not_refer_to_the_result_file(capsys):
    result = make_result([f"c{label}" for label in range(40)], [5] * 40, range(1, 41), [50.0] * 40)
    assert any("result.json" in line for line in render_lines(capsys, result))
    print_result(result, is_in_result_file=False)
    assert "result.json" not in capsys.readouterr().out


def test_format_interval_rounds_outward():
    intervals = [0.004, 0.03], [1.1, 2.3], None
    assert [format_interval(interval) for interval in intervals] == ["0.0 to 0.1", "1.1 to 2.3", "-"]


def test_class_with_one_test_image_has_a_wide_interval(capsys):
    labels = np.repeat([0, 1], [50, 1])
    scores = score_labels(labels, labels, [9, 2]) | PROBABILITY_METRICS
    lines = render_lines(capsys, {"class_names": ["a", "b"], "class_counts": [9, 2], "test": scores})
    assert "b 2 1 100.00 100.00 5.0 to 100.0 100.00" in lines
    match = re.fullmatch(r"95% interval (.*) to 100.0, ECE 12.35%, NLL 10.500, AUROC 0.900, AUPRC 0.500", lines[-1])
    assert float(match[1]) < 60


@pytest.mark.parametrize("num_classes", [3, 3000])
def test_80_column_terminal_truncates_no_number(capsys, monkeypatch, num_classes):
    class_counts = [1_234_567, 50, 5, *[150] * (num_classes - 3)]
    labels = np.repeat(range(num_classes), [12_345, 1, 2, *[1000 // num_classes + 1] * (num_classes - 3)])
    scores = score_labels(labels, labels, class_counts) | PROBABILITY_METRICS | {"auroc": None, "auprc": None}
    result = {"class_names": ["x" * 90] * num_classes, "class_counts": class_counts, "test": scores, "val": scores}
    print_result(result)
    pipe_output = capsys.readouterr().out

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    print_result(result)
    terminal_output = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert max(map(len, terminal_output.splitlines())) <= 80
    assert sorted(re.findall(r"\d[\d,.]*", terminal_output)) == sorted(re.findall(r"\d[\d,.]*", pipe_output))
    assert "no AUROC or AUPRC (too many images and classes)" in terminal_output


def test_refit_rows_are_aligned_and_a_long_name_has_a_separate_line(capsys):
    scores = {"accuracy": 100.0, "balanced_accuracy": 62.5, "many": 100.0, "medium": None, "few": 5.0}
    print_refit_row("crt", scores, show_header=True)
    print_refit_row("tau_norm-tau_0.123456789", scores | {"balanced_accuracy_interval": [100, 100]}, show_header=False)
    assert capsys.readouterr().out.splitlines() == [
        "test, %             accuracy  balanced    95% interval    many  medium     few",
        "crt                   100.00     62.50               -  100.00       -    5.00",
        "tau_norm-tau_0.123456789",
        "                      100.00     62.50  100.0 to 100.0  100.00       -    5.00",
    ]


def test_broken_pipe_propagates_to_the_caller(monkeypatch):
    class ClosedPipe(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stdout", ClosedPipe())
    with pytest.raises(BrokenPipeError):
        print_result(make_result(["a", "b"], [500, 5], [10, 10], [80.0, 45.0]))


def test_shot_group_rows_and_summary_use_the_groups(capsys):
    labels, group_ids = np.arange(40).repeat(20), np.arange(800) // 10
    predicted = np.where(group_ids % 4 == 0, (labels + 1) % 40, labels)
    class_counts = [500] * 20 + [5] * 20
    result = {"class_names": list(map(str, range(40))), "class_counts": class_counts}
    grouped_lines = render_lines(capsys, result | {"test": score_labels(labels, predicted, class_counts, group_ids)})
    # All images of a group have one outcome, so the intervals are those of one image per group.
    expected_lines = render_lines(capsys, result | {"test": score_labels(labels[::10], predicted[::10], class_counts)})
    assert [line.split()[-3:] for line in grouped_lines[2:4]] == [line.split()[-3:] for line in expected_lines[2:4]]
    assert grouped_lines[2].startswith("many (20)")
    assert grouped_lines[-1] == f"{expected_lines[-1]} (80 groups of related images)"


@pytest.mark.parametrize(
    ("overlaps_train", "expected"),
    [
        ([1, 0, 1, 0], "2 of the 4 images are related to training images. On the other 2: balanced accuracy 50.00%"),
        ([1, 1, 1, 0], "On the other 1, in 1 of 2 classes: balanced accuracy 100.00%, 95% interval 5.0 to 100.0."),
        ([1, 1, 1, 1], "4 of the 4 images are related to training images. No image measures"),
    ],
)
def test_overlap_is_printed_with_the_score_on_the_other_images(capsys, overlaps_train, expected):
    predictions = Predictions(np.array([0, 0, 1, 1]), np.array([0, 1, 1, 1]))
    scores = score_predictions(predictions.with_groups(None, np.array(overlaps_train, bool)), [9, 9])
    assert expected in " ".join(render_lines(capsys, {"class_names": "ab", "class_counts": [9, 9], "test": scores}))
