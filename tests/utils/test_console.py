import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtail.utils import console

TOKENS = st.sampled_from(["runs/" + "x" * 50 + "/seed0:", "12,406", "70.42%", "0:10:00", "images", "of", "3/200"])


class FakeClock:
    now = 0.0

    def monotonic(self):
        return self.now


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(console, "time", clock)
    return clock


def test_log_error_writes_unwrapped_escaped_lines_to_stderr(capsys):
    console.log_error("[bold] " + "token " * 50 + "\nhint\x07")
    assert tuple(capsys.readouterr()) == ("", "error: [bold] " + "token " * 50 + "\nhint\\x07\n")


@pytest.mark.slow
@given(st.lists(TOKENS, max_size=40), st.integers(20, 120))
def test_pad_numbers_prevents_wrapping_inside_a_number(tokens, width):
    line = console.pad_numbers(" ".join(tokens), width)
    assert line.split() == tokens
    for number in re.finditer(r"(?<!\S)\d\S*", line):
        assert number.start() // width == (number.end() - 1) // width


def test_progress_in_a_pipe_is_one_line_per_epoch(capsys, clock, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with console.ProgressDisplay() as display:
        bar = display.add("ldam", 10, completed_epochs=3)
        for now, balanced_accuracy in (60.0, 50.0), (62.0, 40.0):
            clock.now = now
            bar.advance(1.0)
            bar.finish_epoch({"train_loss": 1.5, "test_accuracy": 50.0, "test_balanced_accuracy": balanced_accuracy})
        bar.close()
    assert capsys.readouterr().out.splitlines() == [
        "ldam  epoch 4/10  loss 1.5000  accuracy 50.00%  ETA 0:06:00",
        "ldam  epoch 5/10  loss 1.5000  balanced accuracy 40.00%  ETA 0:00:10",  # ignores the slow first epoch
    ]


def test_progress_in_a_terminal_is_one_bar_per_run_with_eta(clock, monkeypatch):
    terminal = FakeTerminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stdout", terminal)
    with console.ProgressDisplay() as display:
        first_bar, closed_bar = display.add("[b]first", 2, 0), display.add("closed", 2, 0)
        display.add("waiting", 3, 1)
        closed_bar.close()
        clock.now = 10.0
        first_bar.advance(0.25)
        display.live.refresh()
    screen = re.sub(r"\x1b\[[\d;?]*\w", "", terminal.getvalue())
    assert re.search(r"\[b\]first\n━+.* epoch 0/2  ETA 0:01:10\nwaiting\n━+.* epoch 1/3", screen)


def test_progress_prefers_validation_accuracy_and_omits_it_without_evaluation(capsys):
    with console.ProgressDisplay() as display:
        bar = display.add("run", 2)
        bar.finish_epoch({"test_accuracy": 70.0, "val_accuracy": 60.0, "val_balanced_accuracy": 55.0})
        bar.finish_epoch({"train_loss": 1.0, "test_accuracy": None, "val_accuracy": None})
    evaluated_line, unevaluated_line = capsys.readouterr().out.splitlines()
    assert "val balanced accuracy 55.00%" in evaluated_line and "70" not in evaluated_line
    assert "accuracy" not in unevaluated_line
