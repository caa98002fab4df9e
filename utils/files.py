"""Path expansion, atomic writes and file hashes."""

import functools
import hashlib
import os
from pathlib import Path

PACKAGE_ROOT = Path(__file__).parents[1]  # the checkout, or the installed package


def expand_user(path: str | Path) -> Path:
    """Replace a leading `~` with the home directory. Unlike `Path.expanduser`, accept a file named `~data`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file and rename it to `path`, so that a crash leaves the old file intact."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file. The hash is cached until the file's ctime changes."""
    path = path.resolve()
    return _hash_file(path, path.stat().st_ctime_ns)


@functools.cache
def _hash_file(path: Path, ctime_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
