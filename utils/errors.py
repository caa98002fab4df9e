"""The exceptions that end a command with a message instead of a traceback."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class UserError(Exception):
    """An invalid command, config or file. The message states the cause and the fix. The exit status is 2."""


class TrainingError(Exception):
    """Training started and could not finish. The exit status is 1."""


class InputError(ValueError):
    """An argument or file that a data source, model, loss or method rejects.

    These components also work without the engine, so they raise a `ValueError` and not a `UserError`.
    """


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prepend `location`, such as a file name or a config key, to the message of a `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{location}: {error}" if location else str(error)) from error


@contextmanager
def convert_to_user_error() -> Iterator[None]:
    """Re-raise `InputError`, `OSError` and `ImportError` as `UserError`. Other exceptions keep their traceback."""
    try:
        yield
    except (InputError, OSError, ImportError) as error:
        raise UserError(str(error)) from error


@contextmanager
def convert_constructor_errors() -> Iterator[None]:
    """Like `convert_to_user_error`, and also convert a plain `ValueError`, adding the file and line that raised it."""
    try:
        with convert_to_user_error():
            yield
    except ValueError as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in reversed(frames) if "site-packages" not in frame.filename), frames[-1])
        raise UserError(f"{error} ({frame.filename}, line {frame.lineno})") from error


def iter_with_user_errors(items: Iterable[T]) -> Iterator[T]:
    """Apply `convert_to_user_error` to a lazy iterable, such as a stream of images."""
    with convert_to_user_error():
        yield from items
