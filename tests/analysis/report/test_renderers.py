import re
import shutil
import subprocess

import pytest
from rich.cells import cell_len
from synthetic_runs import DIGITS, run_report, write_synthetic_run

from longtail.analysis.report.renderers import Table, print_table, render_latex_fragment

pytestmark = pytest.mark.usefixtures("figure_specs")


def test_undecodable_class_name_is_escaped(tmp_path):
    write_synthetic_run(tmp_path, DIGITS, class_names=["caf\udce9", "b"])
    assert r"caf\\udce9" in run_report(tmp_path)


@pytest.mark.parametrize("label", ["", "ERM", "猫" * 50, "optim.lr=0.1 " * 20])
def test_wide_table_is_printed_in_blocks_without_wrapping_numbers(label, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    values = [f"{number}.00 ± 0.10 (2)" for number in range(10, 22)]
    print_table(Table("Title", "Caption.", ["", *"abcdefghijkl"], [[label, *(f"{value}\nbelow" for value in values)]]))
    output = capsys.readouterr().out
    assert all(value in output for value in values) and output.count("below") == len(values)
    assert max(map(cell_len, output.splitlines())) <= 80


def test_printed_table_does_not_interpret_markup_or_control_characters(capsys):
    print_table(Table("[b]", ":cat:", ["", "x"], [["[red]:dog:\x1b", "[/]"]], notes=["[i]\x1b"]))
    assert capsys.readouterr().out.split() == ["[b]:", ":cat:", "x", r"[red]:dog:\x1b", "[/]", r"[i]\x1b"]


@pytest.mark.slow
def test_latex_fragment_has_best_values_in_bold(tmp_path):
    write_synthetic_run(tmp_path, DIGITS, (90, 30), with_predictions=True)
    write_synthetic_run(tmp_path, DIGITS | {"optim.lr": 0.2}, (80, 60), with_predictions=True)
    run_report(tmp_path)
    text = (tmp_path / "out/digits-exp100.tex").read_text(encoding="utf-8")
    assert r"optim.lr=0.1 & 1 & 60.00 & \textbf{90.00} & 30.00 \\" in text
    assert r"optim.lr=0.2 & 1 & \textbf{70.00} & 80.00 & \textbf{60.00} \\" in text
    assert r"\label{tab:digits-exp100}" in text and r"\caption{digits-exp100. Accuracy in \%" in text
    assert r"0.2 & 1 & \textbf{20.00}" in (tmp_path / "out/digits-exp100-calibration.tex").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex")
def test_long_latex_fragment_with_unicode_compiles_with_only_booktabs(tmp_path):
    characters = "".join(map(chr, [*range(32, 0x180), *range(0x391, 0x3FF), *range(0x2010, 0x2300), 0x732B]))
    labels = [characters[start : start + 12] for start in range(0, len(characters), 12)]
    table = Table('50% "λ" #1 猫', "a_b & c", ["", "x"], [[label, "1\n[2]"] for label in labels], ["$"], ["%"])
    (tmp_path / "table.tex").write_text(render_latex_fragment(table, "a_b"), encoding="utf-8")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\ref{tab:a_b}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, re.findall(rb"(?m)^!.*", process.stdout)
