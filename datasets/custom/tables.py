"""Decodes a list file, and parses plain or delimited text into a table."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...utils.errors import InputError
from ...utils.text import format_list, format_suggestion
from ..images.decoding import IMAGE_SUFFIXES

MAX_BYTES = 2**30
MAX_HEADER_LINE = 20  # a header may have titles and comments above it
DELIMITERS = ",;\t|"
WESTERN_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
ENCODINGS = (*WESTERN_ENCODINGS, "cp1251", "gb18030", "cp932")  # the last two are supersets of GBK and Shift-JIS


@dataclass(frozen=True)
class Table:
    """Equally long columns of text. Without a header, their names are "1", "2" and so on."""

    names: list[str]
    columns: list[Sequence[str]]
    locations: list[str]  # of each row, such as "line 3"
    has_header: bool = True

    def get_index(self, name: str, key: str) -> int:
        """Return the index of the column `name`, which is the value of `data.<key>`."""
        indices = [index for index, other in enumerate(self.names) if other == name]
        indices = indices or [i for i, other in enumerate(self.names) if normalize_name(other) == normalize_name(name)]
        if not indices:
            raise InputError(
                f"it has no column {name!r}, which data.{key} names. Its columns are: {format_list(self.names)}."
                + format_suggestion(name, self.names)
            )
        if any(self.columns[index] != self.columns[indices[0]] for index in indices[1:]):
            raise InputError(f"several columns are named {name!r}. Rename all but one.")
        return indices[0]


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def read_text(path: Path, encoding: str, strict: bool) -> tuple[str, str]:
    """Return the text of `path` with Unix line ends, and its encoding."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it exceeds the limit of {MAX_BYTES // 2**30} GiB for a list.")
    content = path.read_bytes()
    if encoding == "auto":
        import chardet

        # The distinct non-ASCII cells: in the full text, the paths outweigh short labels.
        cells = [] if content.isascii() else dict.fromkeys(re.split(rb"[\x01-/:-?]+", content))
        sample = content if b"\0" in content else b"".join(cell + b" " for cell in cells if not cell.isascii())
        encoding = (
            chardet.detect(sample, include_encodings=ENCODINGS if strict else WESTERN_ENCODINGS)["encoding"] or ""
        )
    try:
        text = content.decode(encoding or "latin-1")
    except UnicodeError as error:
        raise InputError(f"it is not a text file in {encoding} ({error}). Set data.encoding, or use UTF-8.") from error
    if "\0" in text or not encoding:
        raise InputError("it is not a text file: it contains NUL or other control bytes. Save it as CSV in UTF-8.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), encoding


def parse_table(text: str, path_names: Collection[str], label_names: Collection[str], strict: bool) -> Table:
    """Recognize the header by these normalized column names. If they are numbers, there is no header."""
    lines = text.split("\n")
    is_path_numbered = any(map(str.isdecimal, path_names))
    start, delimiter, names = (0, "", []) if is_path_numbered else _find_header(lines, path_names, label_names)
    has_header = bool(names)
    if not has_header:
        first_line = next((line for line in lines if not _is_blank(line)), "")
        delimiter = _detect_delimiter(first_line, is_path_numbered)
        is_wide = delimiter != " " and any(map(str.isdecimal, [*path_names, *label_names]))
        names = [str(index + 1) for index in range(max(2, len(_split_line(first_line, delimiter)) if is_wide else 2))]
    if delimiter == " " and normalize_name(names[0]) not in label_names:
        rows = _iter_text_rows(lines, start)
    else:
        rows = _iter_delimited_rows(lines, start, delimiter, names, strict)
    numbers, *columns = list(zip(*rows, strict=True)) or [()]
    return Table(names, [*columns], [f"line {number}" for number in numbers], has_header)


def _find_header(lines: list[str], path_names: Collection[str], labels: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and cells. It is the best candidate above the first image."""
    candidates: list[tuple[tuple[int, ...], int, str, list[str]]] = [((), 0, "", [])]
    for number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        for delimiter in "" if _is_blank(line) else DELIMITERS + " ":
            cells = _split_line(line, delimiter)
            names = set(map(normalize_name, cells))
            match_count = (not names.isdisjoint(path_names)) + (not names.isdisjoint(labels))
            if match_count < 2 and any(map(is_image_name, cells)):
                return max(candidates, key=lambda candidate: candidate[0])[1:]
            width = sum(map(bool, cells))
            is_title = delimiter == " " and len(cells) != 2
            if not is_title and (match_count or (width > 1 and delimiter != " " and not re.search(r"\d", cells[0]))):
                candidates.append(
                    ((match_count == 2, width > 1, match_count, -number, width), number, delimiter, cells)
                )
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _detect_delimiter(line: str, is_path_numbered: bool) -> str:
    for delimiter in DELIMITERS:
        cells = _split_line(line, delimiter)
        if len(cells) > 1 and (is_path_numbered or is_image_name(cells[0]) or not _contains_image_name(line)):
            return delimiter
    return " "


def _iter_text_rows(lines: list[str], start: int) -> Iterator[tuple[str, ...]]:
    """Yield (line number, path, label). The label is the last token, so that a path may contain spaces."""
    for number, line in enumerate(lines[start:], start + 1):
        if not _is_blank(line):
            line = line.strip()
            path, label, *_ = [line, ""] if is_image_name(line) else [*line.rsplit(maxsplit=1), ""]
            yield str(number), path.strip('"'), label.strip('"')


def _iter_delimited_rows(
    lines: list[str], start: int, delimiter: str, names: list[str], strict: bool
) -> Iterator[tuple[str, ...]]:
    """Yield the line number and one cell per column, except for blank rows, comments and repeated headers."""
    line_end = "\n" if strict else ""
    reader = csv.reader((line + line_end for line in lines[start:]), delimiter=delimiter, skipinitialspace=True)
    width, number = len(names), start + 1
    try:
        for row in reader:
            is_multiline = start + reader.line_num > number
            if is_multiline and any(_contains_rows(cell, delimiter, width, lines[number - 1]) for cell in row):
                raise csv.Error
            cells = [cell.strip() for cell in row]
            is_comment = cells and cells[0][:1] == "#" and not cells[0][1:].isdecimal()
            if any(cells) and cells != names and not (is_comment and not any(map(is_image_name, cells))):
                if any(cells[width:]):
                    raise InputError(f"line {number} has more than {width} columns. Add a header, or quote commas.")
                yield str(number), *cells[:width], *[""] * (width - len(cells))
            number = start + reader.line_num + 1
    except csv.Error:
        raise InputError(f'line {number} opens a quote (") that absorbs later rows. Close or remove it.') from None


def _contains_rows(cell: str, delimiter: str, width: int, first_line: str) -> bool:
    """Return whether a quoted cell spans other rows. Unlike prose, those have an image or a row's delimiters."""
    if "\n" not in cell or delimiter not in cell:
        return False
    is_padded = f"{delimiter} " in first_line.replace(cell.partition("\n")[0], "")
    separator = re.escape(delimiter) + ("" if is_padded else r"(?!\s)")
    values = re.split(f"[\n{delimiter}]", cell.partition("\n")[2])
    has_path = any(is_image_name(value.strip(' "')) for value in values) or re.search(rf"\n\S*\d\S*{separator}", cell)
    return bool(has_path) or len(re.findall(separator, cell)) >= width - 1


def _split_line(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[: csv.field_size_limit()].strip(" ")], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _contains_image_name(line: str) -> bool:
    return any(suffix in line.lower() for suffix in IMAGE_SUFFIXES)


def _is_blank(line: str) -> bool:
    return not line.strip() or (line.startswith("#") and not _contains_image_name(line))
