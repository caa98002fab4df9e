import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from longtail.utils.text import escape_control_characters, escape_csv, escape_latex, escape_markdown


@settings(max_examples=50)
@given(st.text(st.characters(exclude_categories=[])))
def test_escape_control_characters_returns_one_encodable_line(text):
    escaped = escape_control_characters(text)
    assert len(escaped.encode().decode().splitlines()) <= 1
    assert "\x1b" not in escaped
    assert escaped == text or not text.isprintable()


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2+3", "@SUM(A1)", " =1", "\tx"])
def test_escape_csv_prefixes_spreadsheet_formulas(text):
    assert escape_csv(text) == "'" + text


@pytest.mark.parametrize("text", ["cat", "a=b", "猫", "50%_x", "<b>", ""])
def test_escape_csv_leaves_other_text_unchanged(text):
    assert escape_csv(text) == text


@pytest.mark.slow
@settings(max_examples=200)
@given(st.text("ab1 _*`[]()<>&;|\\~#!$:/.猫", min_size=1).filter(str.strip))
def test_escape_markdown_round_trips_inside_a_table(text):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(f"| {escape_markdown(text)} |\n|-|")
    (cell,) = [token for token in tokens if token.type == "inline"]
    assert {child.type for child in cell.children} == {"text"}
    assert "".join(child.content for child in cell.children) == " ".join(text.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("50%_x", r"50\%\_x"),
        ("<b>", r"\textless{}b\textgreater{}"),
        (r"\bf{x}", r"\textbackslash{}bf\{x\}"),
        ("[a]\nb--c", "{[}a{]} b-{}-c"),
        ("1 ± 2, γ", r"1 $\pm$ 2, $\gamma$"),
        ("café 猫", r"café \unicodetext{猫}{U+732B}"),
        ("Ours (λ=0.01) ≥ x²", r"Ours ($\lambda$=0.01) $\geq$ x$^2$"),
    ],
)
def test_escape_latex(text, expected):
    assert escape_latex(text) == expected
