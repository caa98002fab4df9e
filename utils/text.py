"""Formatting of user-provided strings, such as class and row names, for messages, CSV, Markdown and LaTeX."""

import difflib
import re
from collections.abc import Iterable, Sequence

# Control characters, line separators, bidirectional overrides, and the surrogates of undecodable file names.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SPREADSHEET_FORMULA_PREFIX = re.compile(r"[\t\r\n]|\s*[=+\-@]")
# An underscore between alphanumerics, as in most config keys, does not start emphasis and needs no escape.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/|(?<=www)\.")
_HTML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _map_to_math(characters: str, commands: str) -> dict[str, str]:
    """Map each of `characters` to the corresponding space-separated LaTeX command, in math mode."""
    return {character: f"${command}$" for character, command in zip(characters, commands.split(), strict=True)}


_LATEX_GREEK = _map_to_math(
    "αβγδεζηθικλμνξοπρστυφχψωϵϕϑςµΓΔΘΛΞΠΣΥΦΨΩ",
    r"\alpha \beta \gamma \delta \varepsilon \zeta \eta \theta \iota \kappa \lambda \mu \nu \xi o \pi \rho \sigma \tau "
    r"\upsilon \varphi \chi \psi \omega \epsilon \phi \vartheta \varsigma \mu "
    r"\Gamma \Delta \Theta \Lambda \Xi \Pi \Sigma \Upsilon \Phi \Psi \Omega",
) | dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True))
_LATEX_SYMBOLS = _map_to_math(
    "±−×·≤≥≠≈∼∝∞∈→←↔↑↓⇒∑∇∂√ℓ°†‡★∗′⁺⁻",
    r"\pm - \times \cdot \leq \geq \neq \approx \sim \propto \infty \in \rightarrow \leftarrow \leftrightarrow "
    r"\uparrow \downarrow \Rightarrow \sum \nabla \partial \surd \ell ^\circ ^\dagger ^\ddagger \star \ast ' ^+ ^-",
)
_LATEX_SCRIPT_DIGITS = _map_to_math(
    "⁰¹²³⁴⁵⁶⁷⁸⁹₀₁₂₃₄₅₆₇₈₉", " ".join(operator + digit for operator in "^_" for digit in "0123456789")
)
# LaTeX's default font encoding, OT1, lacks these letters, and a table must compile with any preamble.
_LATEX_T1_LETTERS = {letter: rf"{{\fontencoding{{T1}}\selectfont {letter}}}" for letter in "ÐðÞþĄąĐđĘęĮįŊŋŲų«»"}

_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # at the start of a line, these would be arguments of the preceding \\
    | (_LATEX_GREEK | _LATEX_SYMBOLS | _LATEX_SCRIPT_DIGITS | _LATEX_T1_LETTERS)
)
# Everything except the Latin letters and punctuation that pdflatex accepts unescaped.
_LATEX_UNSUPPORTED = re.compile(r"[^ -~«»À-ĥĨ-ķĹ-ľŁ-ňŊ-ťŨ-ž–—‘’“”…]+")


def format_list(items: Sequence[object], max_items: int = 20) -> str:
    """Join `items` with commas. Items beyond `max_items` are summarized as "and N more"."""
    text = ", ".join(map(str, items[:max_items]))
    return f"{text} and {len(items) - max_items:,} more" if len(items) > max_items else text


def format_suggestion(name: str, choices: Iterable[str], always: bool = False) -> str:
    """Return " Did you mean ...?" with the choice closest to `name`. Unless `always`, return "" if none is close."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(name.lower(), choices_by_lowercase, n=1, cutoff=0 if always else 0.6)
    return f" Did you mean {choices_by_lowercase[matches[0]]!r}?" if matches else ""


def escape_control_characters(text: str) -> str:
    r"""Replace line breaks and terminal control characters with escapes such as `\x1b`."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_csv(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula, such as `=1+1`."""
    return "'" + text if _SPREADSHEET_FORMULA_PREFIX.match(text) else text


def escape_markdown(text: str) -> str:
    """Return one line of Markdown that renders as `text`, including inside a table cell."""
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", _to_single_line(text)).translate(_HTML_ESCAPES)


def escape_latex(text: str) -> str:
    r"""Return one line of LaTeX that renders as `text`.

    Characters that pdflatex does not support become `\unicodetext{猫}{U+732B}`. The document defines that command to
    print either argument.
    """
    escaped = _to_single_line(text).translate(_LATEX_ESCAPES)
    escaped = re.sub(r"([-,'])(?=\1)", r"\1{}", escaped)  # prevent ligatures, such as -- for an en dash
    return _LATEX_UNSUPPORTED.sub(_format_unicode_command, escaped)


def _to_single_line(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))


def _format_unicode_command(match: re.Match[str]) -> str:
    code_points = " ".join(f"U+{ord(character):04X}" for character in match[0])
    return rf"\unicodetext{{{match[0]}}}{{{code_points}}}"
