"""The file names of a run directory, its lock, and metrics.csv."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ..utils.errors import UserError
from ..utils.files import write_atomically

FORMAT_VERSION = 2

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.csv"
RESULT_FILE = "result.json"  # written last, so it marks a run as finished
WEIGHTS_FILE = "model.safetensors"
METHOD_FILE = "method.safetensors"
REFERENCE_FILE = "reference.safetensors"  # the model's outputs for a fixed input
CHECKPOINT_FILE = "checkpoint.safetensors"
ACCEPTED_FILE = "accepted.json"  # the digests that --reuse has accepted
SPLIT_FILE = "split.csv"
OVERLAP_FILE = "overlap.csv"
TRAINED_IMAGES_FILE = "trained_images.safetensors"
FOLDS_FILE = "folds.safetensors"  # the weights of each fold's model, for refits
LOCK_FILE = ".lock"

# Windows cannot rename a directory that contains an open file, such as the lock.
CAN_RENAME_WHILE_LOCKED = os.name != "nt"

MetricsRow = Mapping[str, float | None]


def find_run_directory(path: Path) -> Path:
    """Return the run directory of `path` if it is a run's weights or checkpoint, and `path` itself otherwise."""
    return path.parent if path.name in (WEIGHTS_FILE, CHECKPOINT_FILE) else path


def has_saved_weights(directory: Path) -> bool:
    return any((directory / name).exists() for name in (WEIGHTS_FILE, CHECKPOINT_FILE))


@contextmanager
def convert_read_errors(path: Path, recovery_hint: str) -> Iterator[None]:
    """Re-raise the exceptions that parsing a corrupt `path` causes as a `UserError` that ends in `recovery_hint`."""
    try:
        yield
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{path} is corrupt ({error}). {recovery_hint}") from error


def write_metrics(directory: Path, rows: Sequence[MetricsRow]) -> None:
    """Replace metrics.csv with `rows`. A column that a row lacks is left empty."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines: list[list] = [columns, *([row.get(column) for column in columns] for row in rows)]
    write_atomically(directory / METRICS_FILE, encode_csv(lines if rows else []))


def append_metrics(directory: Path, rows: Sequence[MetricsRow]) -> None:
    """Append `rows[-1]` to a metrics.csv that contains `rows[:-1]`. The file is rewritten if the columns changed."""
    with (directory / METRICS_FILE).open("r+b") as file:
        header, stored_header = encode_csv([rows[-1].keys()]), file.readline()
        if stored_header in (header, b""):
            file.seek(0, os.SEEK_END)
            file.write((b"" if stored_header else header) + encode_csv([rows[-1].values()]))
            return
    write_metrics(directory, rows)


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")  # a file name need not be valid UTF-8


@contextmanager
def lock_directory(directory: Path, recovery_hint: str = "choose another --out") -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it. The operating system releases the lock of a dead process."""
    import filelock  # imports asyncio, which commands that only read a run do not need

    lock = filelock.FileLock(directory / LOCK_FILE, blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(f"Another process is writing to {directory}. Wait for it, or {recovery_hint}.") from error
    except OSError as error:
        raise UserError(f"Cannot write to {directory}: {error.strerror}. {recovery_hint.capitalize()}.") from error
    try:
        for temporary_path in directory.glob(".*.partial"):
            temporary_path.unlink()
        yield
    finally:
        lock.release()


def archive_run_directory(directory: Path) -> Path:
    """Rename `directory` to the first unused `<name>.old<N>`, recreate it empty, and return the archive's path."""
    directory = directory.resolve()
    candidates = (directory.with_name(f"{directory.name}.old{number}") for number in itertools.count(1))
    archive = next(candidate for candidate in candidates if not candidate.exists())
    with lock_directory(directory):
        if CAN_RENAME_WHILE_LOCKED:
            directory.rename(archive)
    if not CAN_RENAME_WHILE_LOCKED:
        directory.rename(archive)
    directory.mkdir(exist_ok=True)  # a symbolic link may point to it
    return archive
