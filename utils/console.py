"""Terminal output. Log messages go to stderr, and training progress goes to stdout.

Progress is one bar per run if stdout is a terminal, and one line per epoch otherwise.
"""

import copy
import os
import re
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Self

from rich.cells import cell_len
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from .text import escape_control_characters

STDOUT_FILENO, STDERR_FILENO = 1, 2
MAX_NUMBER_LENGTH = 20  # a longer token that contains digits is assumed to be a path
NOTIFY_INTERVAL_SECONDS = 2  # between calls of a progress listener within an epoch
ETA_WINDOW_EPOCHS = 15


def log(message: str) -> None:
    """Print `message` to stderr. Lines are not wrapped, so that a command in the message can be copied."""
    lines = [pad_for_terminal(escape_control_characters(line), STDERR_FILENO) for line in message.split("\n")]
    print("\n".join(lines), file=sys.stderr, flush=True)


def log_error(message: str) -> None:
    log(f"error: {message}")


def print_line(line: str) -> None:
    """Print `line` to stdout, with control characters escaped."""
    print(pad_for_terminal(escape_control_characters(line), STDOUT_FILENO), flush=True)


def pad_for_terminal(line: str, file_descriptor: int) -> str:
    """Apply `pad_numbers` if `file_descriptor` is a terminal. Otherwise, return `line` unchanged."""
    try:
        width = os.get_terminal_size(file_descriptor).columns or 80
    except OSError:
        return line
    return pad_numbers(line, width)


def pad_numbers(line: str, width: int) -> str:
    """Insert spaces so that a terminal of `width` columns does not wrap `line` inside a number.

    Padding is used instead of newlines so that the text is still one line when it is copied.
    """
    tokens, column = [], 0
    for token in re.split("( +)", line):
        length = cell_len(token)
        remaining_columns = width - column % width
        if remaining_columns < length <= min(MAX_NUMBER_LENGTH, width) and re.search(r"\d", token):
            tokens.append(" " * remaining_columns)
            column += remaining_columns
        tokens.append(token)
        column += length
    return "".join(tokens)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def format_accuracy(accuracy: float | None, balanced_accuracy: float | None) -> str:
    """Format `balanced_accuracy` if it differs from `accuracy`, and `accuracy` otherwise.

    The two differ only on an imbalanced split, where `accuracy` is dominated by the frequent classes.
    """
    if balanced_accuracy is not None and (accuracy is None or abs(balanced_accuracy - accuracy) > 1e-4):
        return f"balanced accuracy {balanced_accuracy:.2f}%"
    return "" if accuracy is None else f"accuracy {accuracy:.2f}%"


class RunProgress:
    """The progress of one run. The training loop only updates counters; rich renders them on its own thread."""

    def __init__(self, display: "ProgressDisplay", name: str, total_epochs: int, completed_epochs: int) -> None:
        self.display = display
        self.name = escape_control_characters(name)
        self.total_epochs = total_epochs
        self.completed_epochs = completed_epochs
        self.epoch_fraction = 0.0
        self.loss_text = ""
        self.accuracy_text = ""
        self.epoch_start_time = self.last_notify_time = time.monotonic()
        self.epoch_durations: deque[float] = deque(maxlen=ETA_WINDOW_EPOCHS)

    def advance(self, epoch_fraction: float) -> None:
        self.epoch_fraction += epoch_fraction
        if not self.display.listener or self.epoch_fraction >= 0.999:  # `finish_epoch` reports the end of an epoch
            return
        if time.monotonic() - self.last_notify_time >= NOTIFY_INTERVAL_SECONDS:
            self.notify_listener()

    def finish_epoch(self, metrics: Mapping[str, float | None]) -> None:
        """Count a completed epoch. `metrics` is its row of metrics.csv."""
        now = time.monotonic()
        self.epoch_durations.append(now - self.epoch_start_time)
        self.epoch_start_time = now
        self.epoch_fraction = 0.0
        self.completed_epochs = min(self.completed_epochs + 1, self.total_epochs)

        loss = metrics.get("train_loss")
        self.loss_text = "" if loss is None else f"loss {loss:.4f}"
        # Hyperparameters are selected on the validation split, so test accuracy is hidden if there is one.
        split = "val" if "val_accuracy" in metrics else "test"
        accuracy_text = format_accuracy(metrics.get(f"{split}_accuracy"), metrics.get(f"{split}_balanced_accuracy"))
        if accuracy_text:
            self.accuracy_text = f"val {accuracy_text}" if split == "val" else accuracy_text
        elif self.display.live is None:  # a bar keeps the last accuracy during epochs without evaluation
            self.accuracy_text = ""

        if self.display.live is None:
            print_line(f"{self.name}  {self.format_status()}")
        self.notify_listener()

    def notify_listener(self) -> None:
        self.last_notify_time = time.monotonic()
        if self.display.listener:
            self.display.listener(self.completed_epochs + self.epoch_fraction)

    def close(self) -> None:
        if self in self.display.bars:
            self.display.bars.remove(self)

    def estimate_remaining_seconds(self) -> float | None:
        epoch_fraction = self.epoch_fraction  # read once, because the training thread may reset it
        if self.epoch_durations:
            # The median ignores outliers, such as compilation in the first epoch or a slow checkpoint.
            seconds_per_epoch = statistics.median_low(self.epoch_durations)
        elif epoch_fraction:
            seconds_per_epoch = (time.monotonic() - self.epoch_start_time) / epoch_fraction
        else:
            return None
        return seconds_per_epoch * max(self.total_epochs - self.completed_epochs - epoch_fraction, 0)

    def format_status(self) -> str:
        remaining_seconds = self.estimate_remaining_seconds()
        eta_text = "" if remaining_seconds is None else f"ETA {format_duration(remaining_seconds)}"
        fields = [f"epoch {self.completed_epochs}/{self.total_epochs}", self.loss_text, self.accuracy_text, eta_text]
        return "  ".join(field for field in fields if field)

    def __rich__(self) -> Group:
        bar = ProgressBar(total=self.total_epochs, completed=self.completed_epochs + self.epoch_fraction)
        row = Table.grid(Column(max_width=24), Column(no_wrap=True), padding=(0, 2))
        row.add_row(bar, Text(self.format_status()))
        return Group(Text(self.name, style="bold", no_wrap=True, overflow="ellipsis"), row)


class ProgressDisplay:
    """A context manager that shows the progress of any number of runs. A terminal shows `footer()` below the bars."""

    def __init__(self, footer: Callable[[], str] = str) -> None:
        self.footer = footer
        self.listener: Callable[[float], object] | None = None
        self.bars: list[RunProgress] = []
        self.live: Live | None = None  # None unless stdout is an interactive terminal

    def __enter__(self) -> Self:
        console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)  # do not wrap paths in messages
        if sys.stdout.isatty() and console.is_interactive:
            self.live = Live(
                get_renderable=self._render,
                console=console,
                transient=True,
                redirect_stderr=sys.stderr.isatty(),  # log messages then appear above the bars
            )
            self.live.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.live is not None:
            self.live.stop()

    def bind_listener(self, listener: Callable[[float], object]) -> Self:
        """Return a view of this display whose bars also call `listener` with the number of epochs trained."""
        view = copy.copy(self)
        view.listener = listener
        return view

    def add(self, name: str, total_epochs: int, completed_epochs: int = 0) -> RunProgress:
        """Add a bar for a run. `completed_epochs` is nonzero if the run is resumed."""
        bar = RunProgress(self, name, total_epochs, completed_epochs)
        self.bars.append(bar)
        bar.notify_listener()
        return bar

    def _render(self) -> Group:
        footer = self.footer()
        return Group(*self.bars, Text(footer)) if footer else Group(*self.bars)
