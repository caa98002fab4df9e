"""The `Table` type, and its rendering as Markdown, terminal text, CSV and LaTeX."""

import csv
import io
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import rich.table
from rich.cells import cell_len
from rich.console import Console

from ...utils.text import escape_control_characters, escape_csv, escape_latex, escape_markdown

# In a wider Markdown table, a browser would wrap every cell at each space to avoid scrolling.
MAX_WRAPPING_COLUMNS = 6
MAX_UNWRAPPED_CELL_LENGTH = 36
TERMINAL_COLUMN_GAP = 2
MAX_TABULAR_LINES = 40  # so that a tabular fits on a page
LATEX_LINE_LENGTHS = {"l": 60, "r": 24}  # by alignment: the row labels, and the other cells

LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,margin=15mm]{geometry}
\usepackage{booktabs,graphicx,iftex}
\ifPDFTeX  % has no letters for other scripts and prints their code points; xelatex prints them
  \usepackage[T1]{fontenc}
  \newcommand\unicodetext[2]{[#2]}
\else
  \usepackage{fontspec}
  \IfFontExistsTF{Noto Serif CJK SC}{\newfontfamily\unicodefont{Noto Serif CJK SC}}{\let\unicodefont\relax}
  \newcommand\unicodetext[2]{{\unicodefont#1}}
\fi
\newcommand\fitwidth[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}
\setlength\parindent{0pt}
\setlength\parskip{6pt}
\begin{document}
"""
# Typesets box 0, scaled down to the line width if the paper has loaded graphicx.
_LATEX_FIT_BOX = (
    r"\ifdefined\resizebox\resizebox{\ifdim\wd0>\linewidth\linewidth\else\wd0\fi}{!}{\usebox0}\else\usebox0\fi"
)


@dataclass
class Table:
    """Formatted cells, which may contain newlines. The first column holds the row labels."""

    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)  # needed to interpret the table
    provenance: list[str] = field(default_factory=list)  # how the runs were made; only comments in a LaTeX fragment
    records: list[dict[str, Any]] = field(default_factory=list)  # the unformatted values, for the CSV file
    best_cells: set[tuple[int, int]] = field(default_factory=set)  # (row, column) indices, set in bold in LaTeX

    def add_column(self, name: str, cells: Iterable[str], scores: Sequence[float | None] = ()) -> None:
        """Append a column. `scores` are the cells' values, rounded as displayed and signed so that higher is better."""
        valid_scores = [score for score in scores if score is not None]
        if len(valid_scores) > 1:
            best_score = max(valid_scores)
            self.best_cells |= {(index, len(self.header)) for index, score in enumerate(scores) if score == best_score}
        self.header.append(name)
        for row, cell in zip(self.rows, cells, strict=True):
            row.append(cell)


def format_signed(difference: float) -> str:
    return f"{difference:+z.2f}".replace("-", "−")


def format_markdown_link(file_name: str) -> str:
    return f"[{escape_markdown(file_name)}]({file_name})"


def format_markdown_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {escape_markdown(item)}" for item in items)


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def format_cell(cell: str) -> str:
        text = "<br>".join(map(escape_markdown, cell.split("\n")))
        if len(header) > MAX_WRAPPING_COLUMNS and len(text) <= MAX_UNWRAPPED_CELL_LENGTH:
            return text.replace(" ", "\N{NO-BREAK SPACE}")
        return text

    lines = [f"| {' | '.join(map(format_cell, cells))} |" for cells in [header, *rows]]
    lines.insert(1, "|:--|" + "--:|" * (len(header) - 1))
    return "\n".join(lines)


def render_markdown(table: Table) -> str:
    parts = [
        escape_markdown(table.caption),
        format_markdown_table(table.header, table.rows),
        format_markdown_list(table.provenance + table.notes),
    ]
    return "\n\n".join(filter(None, parts))


def print_table(table: Table) -> None:
    """Print `table` to stdout. Columns that do not fit continue in another block, so that no number is wrapped."""
    console = Console(markup=False, emoji=False, highlight=False)
    rows = [
        ["\n".join(map(escape_control_characters, cell.split("\n"))) for cell in cells]
        for cells in [table.header, *table.rows]
    ]
    widths = [max(map(cell_len, "\n".join(column).split("\n"))) for column in zip(*rows, strict=True)]
    value_width = sum(width + TERMINAL_COLUMN_GAP for width in widths[1:])
    label_width = min(widths[0], max(console.width // 2, console.width - value_width))  # longer labels are wrapped

    console.print(f"\n{escape_control_characters(f'{table.title}: {table.caption}')}")
    for columns in _split_columns(widths, console.width - label_width):
        block = rich.table.Table.grid(padding=(0, TERMINAL_COLUMN_GAP))
        block.add_column(width=label_width, overflow="fold")
        for _ in columns:
            block.add_column(justify="right", overflow="fold")
        for cells in rows:
            block.add_row(cells[0], *(cells[column] for column in columns))
        console.print("", block)
    for note in table.notes:
        console.print(escape_control_characters(note))


def _split_columns(widths: Sequence[int], available_width: int) -> list[list[int]]:
    """Partition the indices of all columns but the first into blocks that fit in `available_width`."""
    blocks: list[list[int]] = []
    remaining_width = 0
    for column in range(1, len(widths)):
        required_width = widths[column] + TERMINAL_COLUMN_GAP
        if required_width > remaining_width:
            blocks.append([])
            remaining_width = available_width
        blocks[-1].append(column)
        remaining_width -= required_width
    return blocks


def render_csv(records: list[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    columns = list(dict.fromkeys(key for record in records for key in record))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _format_csv_field(value) for key, value in record.items()} for record in records)
    return text.getvalue().encode(errors="backslashreplace")


def _format_csv_field(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4) if abs(value) >= 1e-3 else float(f"{value:.3g}")  # a p-value may be tiny
    return escape_csv(value) if isinstance(value, str) else value


def render_latex_document(tables: Iterable[Table]) -> str:
    parts = [LATEX_PREAMBLE]
    for table in tables:
        parts += [rf"\section*{{{escape_latex(table.title)}}}", escape_latex(table.caption)]
        parts += [f"\\fitwidth{{%\n{tabular}}}" for tabular in _render_tabulars(table)]
        parts += [rf"{{\small {escape_latex(note)}\par}}" for note in table.provenance + table.notes]
    return "\n\n".join([*parts, "\\end{document}\n"])


def render_latex_fragment(table: Table, name: str) -> str:
    """Return a `table` environment labelled `tab:NAME`, for `\\input`. A long table continues in further ones."""
    lines = [r"% Needs \usepackage{booktabs}. With graphicx, a wide table is scaled to fit."]
    lines += [f"% {escape_latex(note)}" for note in table.provenance]
    tabulars = _render_tabulars(table)
    for index, tabular in enumerate(tabulars):
        lines += [r"\begin{table}[tbp]", r"\centering\small"]
        if index == 0:
            lines += [rf"\caption{{{escape_latex(f'{table.title}. {table.caption}')}}}", rf"\label{{tab:{name}}}"]
        else:
            lines.append(rf"\caption{{{escape_latex(table.title)}, continued.}}")
        lines += [r"\smallskip", f"\\sbox0{{%\n{tabular}}}", _LATEX_FIT_BOX]
        if table.notes and index == len(tabulars) - 1:
            lines.append(rf"\par\smallskip{{\footnotesize\raggedright {escape_latex(' '.join(table.notes))}\par}}")
        lines.append(r"\end{table}")
    if any(r"\unicodetext" in line for line in lines):
        lines.insert(1, r"\providecommand\unicodetext[2]{[#2]}  % define it as #1 if your font has these letters")
    return "\n".join(lines) + "\n"


def _render_tabulars(table: Table) -> list[str]:
    """Return one `tabular` environment for each page of rows."""
    alignments = "l" + "r" * (len(table.header) - 1)

    def render_row(row_index: int | None, cells: list[str]) -> str:
        rendered_cells = (
            _render_latex_cell(cell, alignments[column], is_bold=(row_index, column) in table.best_cells)
            for column, cell in enumerate(cells)
        )
        return " & ".join(rendered_cells) + r" \\"

    opening = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", render_row(None, table.header), r"\midrule"]
    closing = [r"\bottomrule", r"\end{tabular}"]
    rows = [render_row(index, cells) for index, cells in enumerate(table.rows)]
    rows_per_page = MAX_TABULAR_LINES // max(cell.count("\n") + 1 for cells in table.rows for cell in cells)
    pages = (rows[start : start + rows_per_page] for start in range(0, len(rows), rows_per_page))
    return ["\n".join(opening + page + closing) for page in pages]


def _render_latex_cell(text: str, alignment: str, is_bold: bool) -> str:
    lines = [
        escape_latex(wrapped_line)
        for line in text.split("\n")
        for wrapped_line in textwrap.wrap(line, LATEX_LINE_LENGTHS[alignment], break_long_words=False)
    ]
    if is_bold:
        lines[0] = rf"\textbf{{{lines[0]}}}"
    content = r"\\".join(lines)
    return content if len(lines) < 2 else rf"\begin{{tabular}}[t]{{@{{}}{alignment}@{{}}}}{content}\end{{tabular}}"
