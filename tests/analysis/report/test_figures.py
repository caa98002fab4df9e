import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text
from PIL import Image
from safetensors.numpy import save_file
from synthetic_runs import DIGITS, LDAM_DRW, read_csv_rows, run_report, write_synthetic_run

from longtail.analysis.report.figures import compute_accuracy_at_coverage
from longtail.storage.run_directory import write_metrics


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def get_band_range(axes):
    y_values = axes.collections[0].get_paths()[0].vertices[:, 1]
    return y_values.min(), y_values.max()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Glyph")
def test_special_characters_are_escaped_and_figures_are_saved_as_png_and_pdf(tmp_path):
    names = ["=1+1", "<b>", "50%_x", "猫", r"$\x$"]
    write_synthetic_run(tmp_path, DIGITS | LDAM_DRW, (90, 70, 50, 30, 10), class_names=names)
    text = run_report(tmp_path)
    output_directory = tmp_path / "out"
    assert "| &lt;b&gt; | 10 | 100 | 70.0 |" in text
    records = read_csv_rows(output_directory / "digits-exp100-classes.csv")
    assert [record["class"] for record in records] == ["'=1+1", *names[1:]]
    assert r"50\%\_x & 10 & 100 & 50.0" in (output_directory / "report.tex").read_text(encoding="utf-8")
    stems = re.findall(r"\]\((\S+)\.png\)", text)
    assert len(stems) == 3
    for stem in stems:
        with Image.open(output_directory / f"{stem}.png") as image:
            assert image.width > 400
        pdf = (output_directory / f"{stem}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_per_class_accuracy_and_curves(tmp_path, figure_specs):
    for seed, correct in enumerate([(90, 70, 10), (80, 70, 30)]):
        config = DIGITS | LDAM_DRW | {"seed": seed}
        directory = write_synthetic_run(tmp_path, config, correct, class_names=["a", r"$\x$", "c"])
        accuracies = (None, 20, None, 40, 50 + seed)
        write_metrics(directory, [{"train_loss": 1, "test_accuracy": accuracy} for accuracy in accuracies])
    run_report(tmp_path)
    per_class = figure_specs["per_class"].plot()
    assert r"$\x$" in {label.get_text() for label in per_class.findobj(Text)}
    assert list(per_class.axes[1].lines[0].get_ydata()) == [85, 70, 20]
    assert get_band_range(per_class.axes[1]) == (10, 90)
    curves = figure_specs["curves"].plot().axes[0]
    assert curves.lines[0].get_xydata().tolist() == [[2, 20], [4, 40], [5, 50.5]]
    assert list(curves.lines[-1].get_xdata()) == [4.5, 4.5]


@pytest.mark.slow
def test_reliability_and_weight_norms(tmp_path, figure_specs):
    for seed in (0, 1):
        directory = write_synthetic_run(tmp_path, DIGITS | {"seed": seed}, (70 + 20 * seed, 50), with_predictions=True)
        weight = np.array([[3, 4], [0, 1 + seed]], np.float32)
        head = {"linear.weight": weight, "linear.bias": np.zeros(2), "linear.scales": np.array([1, -2.0])}
        save_file(head, directory / "model.safetensors")
    cosine_directory = write_synthetic_run(tmp_path, DIGITS | LDAM_DRW)
    save_file({"linear.weight": weight}, cosine_directory / "model.safetensors")
    run_report(tmp_path)
    reliability = figure_specs["reliability"].plot().axes[0]
    np.testing.assert_allclose(reliability.lines[1].get_xydata(), [[90, 65]], atol=1e-4)
    assert get_band_range(reliability) == pytest.approx((60, 70))
    norms = figure_specs["weight_norms"].plot().axes[0]
    assert [line.get_xydata().tolist() for line in norms.lines] == [[[10, 3], [500, 5]]]


def test_sweep_is_plotted_against_sorted_values(run_grid, figure_specs):
    def get_results(config):
        return {"val_accuracy": {1: 20, 0.1: 60, 0.01: 40}[config.optim.lr] + 2 * config.seed}

    grid = "data: {name: digits, holdout: 5}\ngrid: {rows: {Ours: {grid.optim.lr: [1, 0.01, 0.1]}}, seed: [0, 1]}"
    run_grid(grid, get_results=get_results)
    figure = figure_specs["sweep-Ours"].plot()
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0.01", "0.1", "1"]
    assert list(axes.lines[0].get_ydata()) == [41, 61, 21] and get_band_range(axes) == (20, 62)
    assert axes.lines[1].get_xydata().tolist() == [[1, 61]]
    assert get_legend_labels(figure)[1] == "chosen; test 75.00 ± 0.00"


@pytest.mark.slow
def test_plotted_rows_are_selected_on_validation_with_named_rows_before_refits(run_grid, figure_specs, tmp_path):
    def get_results(config):
        return {"val_accuracy": config.optim.batch_size, "correct": (90 - config.optim.batch_size,) * 2}

    rows = ", ".join(f"R{number}: {{optim.batch_size: {number}}}" for number in range(1, 11))
    run_grid(f"data: {{name: digits, holdout: 5}}\noptim.epochs: 5\ngrid.rows: {{{rows}}}", get_results=get_results)
    first_row = DIGITS | {"data.holdout": 5, "optim.batch_size": 1}
    write_synthetic_run(tmp_path, first_row, (99, 99), refit="crt", val_accuracy=99)
    text = run_report(tmp_path)
    assert get_legend_labels(figure_specs["per_class"].plot())[:-1] == ["R1", "R4", "R5", "R6", "R7", "R8", "R9", "R10"]
    assert "Confusion matrix of R10" in text and "| R1 + crt |" in text


@pytest.mark.slow
def test_figures_and_page_stay_small_with_thousands_of_classes(tmp_path, figure_specs):
    write_synthetic_run(tmp_path, DIGITS, correct=[1] * 8000, support=[2] * 8000)
    assert len(run_report(tmp_path)) < 3000
    assert len(read_csv_rows(tmp_path / "out/digits-exp100-classes.csv")) == 8000
    assert len(figure_specs["per_class"].plot().axes[1].lines[0].get_xdata()) == 10


@pytest.mark.slow
@given(st.lists(st.tuples(st.sampled_from([0.3, 0.5, 0.9, 1.0]), st.booleans()), min_size=1, max_size=30))
def test_coverage_curve_matches_accuracy_at_each_threshold(predictions):
    confidences, is_correct = np.array(predictions).T
    for threshold in set(confidences):
        is_answered = confidences >= threshold
        actual = compute_accuracy_at_coverage(is_answered.mean(keepdims=True), confidences, is_correct)
        assert actual == pytest.approx(100 * is_correct[is_answered].mean())


def test_coverage_curve_averages_equal_confidences():
    assert compute_accuracy_at_coverage(np.array([0.25, 1]), np.ones(4), np.array([1, 1, 0, 0])).tolist() == [50, 50]
