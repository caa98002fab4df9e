"""The style of all figures, and font fallback for labels in any script. Importing this module imports matplotlib."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from .text import escape_control_characters

# STIXGeneral ships with matplotlib, resembles the Times of many papers, and is embedded in a PDF several times faster
# than matplotlib's default font.
FONT_FAMILY = "STIXGeneral"
_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # a class name may contain dollar signs
    "text.usetex": False,
    "pdf.fonttype": 42,  # many conferences reject matplotlib's default, Type 3 fonts
    "font.family": FONT_FAMILY,
    "font.size": 10,
}
_MAX_HORIZONTAL_LABEL_LENGTH = 3


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the project's rcParams and ignore the user's matplotlibrc. Create and save figures inside this context."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_RC_PARAMS)
        yield


def truncate_label(label: str, max_length: int) -> str:
    """Shorten `label` in the middle to about `max_length`, and escape characters that no installed font supports."""
    if len(label) > max_length:
        label = label[: max_length // 2] + "…" + label[1 - max_length // 2 :]
    label = escape_control_characters(label)
    return "".join(character if _find_font(character) else ascii(character)[1:-1] for character in label)


def get_tick_label_style(labels: Sequence[str]) -> dict[str, Any]:
    """Return the text properties of x tick `labels`, which are rotated unless all of them are very short."""
    if max(map(len, labels)) <= _MAX_HORIZONTAL_LABEL_LENGTH:
        return {}
    return {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}


def assign_fonts(figure: Figure) -> None:
    """Add fallback fonts to each non-ASCII text in `figure`. Matplotlib uses the first font that has a glyph."""
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            fallback_fonts = [font for font in map(_find_font, text.get_text()) if font]
            text.set_fontfamily(list(dict.fromkeys([FONT_FAMILY, *fallback_fonts])))


@cache
def _find_font(character: str) -> str | None:
    """Return the first installed font family that has a glyph for `character`."""
    if character.isascii():
        return FONT_FAMILY
    # The font "Last Resort" maps every code point, but to placeholder glyphs.
    regular_fonts = (font for font in font_manager.fontManager.ttflist if font.weight == 400)
    families = sorted({font.name for font in regular_fonts if "Last Resort" not in font.name})
    return next((family for family in [FONT_FAMILY, *families] if ord(character) in _get_code_points(family)), None)


@cache
def _get_code_points(family: str) -> set[int]:
    path = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return set(font_manager.get_font(path).get_charmap())
