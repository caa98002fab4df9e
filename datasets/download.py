"""Resumable download of an archive from the fastest of several mirrors, and its extraction.

Concurrent runs share one download, and any of them may be killed at any time. pooch and torchvision verify checksums
but neither resume nor switch mirrors, so this module uses urllib, which follows the system's proxy settings.
The HTTP and progress libraries are imported lazily, because most runs download nothing.
"""

import hashlib
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..utils.errors import InputError

if TYPE_CHECKING:
    from http.client import HTTPResponse

TIMEOUT_SECONDS = 30  # A mirror that has not failed yet gets a third of this, since another mirror may respond.
SPEED_INTERVAL_SECONDS = 4  # the interval at which throughput is measured
MAX_ETA_SECONDS = 30  # With a longer ETA, the download switches to a mirror that may be faster.
MIN_MIRROR_SPEEDUP = 1.5  # the factor by which that mirror must be faster, unless it is untried
LOG_INTERVAL_SECONDS = 10  # the interval between progress lines when stderr is not a terminal
CHUNK_BYTES = 2**20

ProgressCallback = Callable[[str, int, float], None]  # (url, downloaded_bytes, total_bytes)


@dataclass(frozen=True)
class Archive:
    """A downloadable archive and its checksum."""

    url: str
    md5: str
    mirrors: tuple[str, ...] = ()  # other URLs of the same file

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def ensure_extracted(self, root: Path, files: Sequence[Path]) -> None:
        """Extract the archive members `files` into `root`. Download the archive unless `root` already contains it."""
        from filelock import FileLock

        lock = FileLock(root / f".{self.name}.lock")
        staging_directory = root / f".{self.name}.partial"  # A file is moved out of it only once it is complete.
        partial_download = staging_directory / self.name
        try:
            root.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except OSError as error:
            raise OSError(
                f"{root} does not contain {files[0].parent} and is not writable ({error.strerror}). "
                "Set data.root to another directory."
            ) from error
        try:
            if all((root / file).is_file() for file in files):
                return  # Another process extracted them while this one waited for the lock.
            if not (root / self.name).is_file():
                self._download(partial_download, root / self.name)
            partial_download.unlink(missing_ok=True)  # The user may have supplied the archive after a failure.
            self.extract(root, staging_directory)
            for file in files:
                (root / file).parent.mkdir(exist_ok=True)
                (staging_directory / file).replace(root / file)
        finally:
            if not partial_download.is_file():  # Keep a partial download, so that the next run can resume it.
                shutil.rmtree(staging_directory, ignore_errors=True)
            lock.release()

    def extract(self, root: Path, destination: Path) -> None:
        """Verify the checksum of the archive in `root`, and extract all its members into `destination`."""
        from torchvision.datasets.utils import extract_archive

        path = root / self.name
        if not matches_md5(path, self.md5):
            raise InputError(
                f"{path} has the wrong checksum: it is truncated or corrupt. "
                f"Delete it and rerun, or replace it with {self.url}"
            )
        extract_archive(path, destination)

    def _download(self, partial_download: Path, destination: Path) -> None:
        partial_download.parent.mkdir(exist_ok=True)
        try:
            download_file([self.url, *self.mirrors], partial_download, self.md5)
        except OSError as error:
            raise OSError(
                f"The download failed ({error}). Rerun to resume it, or download {self.url} manually "
                f"and save it as {destination.absolute()}"
            ) from error
        partial_download.replace(destination)


def matches_md5(path: Path, md5: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == md5


def download_file(urls: Sequence[str], path: Path, md5: str) -> None:
    """Download to `path`, resuming if it exists. If all `urls` fail, keep the partial file and raise OSError."""
    path.touch()
    if matches_md5(path, md5):
        return
    with _show_progress(path.name) as report_progress:
        _Downloader(urls, path, report_progress).run(md5)


class _Downloader:
    """Appends to one file from whichever mirror is currently the fastest."""

    def __init__(self, urls: Sequence[str], path: Path, report_progress: ProgressCallback) -> None:
        self.path = path
        self.report_progress = report_progress
        # Bytes per second of each mirror that is still usable. An untried mirror ranks as the fastest.
        self.speeds = dict.fromkeys(urls, math.inf)
        self.errors: dict[str, str] = {}

    @property
    def file_size(self) -> int:
        return self.path.stat().st_size

    def run(self, md5: str) -> None:
        contributors = {"previous download"} if self.file_size else set()  # the origins of the bytes in the file
        requires_single_mirror = False
        while self.speeds:
            url = max(self.speeds, key=self.speeds.__getitem__)
            if requires_single_mirror and contributors:
                if contributors <= self.speeds.keys():
                    [url] = contributors
                else:
                    self.path.write_bytes(b"")
                    contributors.clear()
            previous_size = self.file_size
            is_complete = self._try_mirror(url)
            if self.file_size > previous_size:
                contributors.add(url)
            if not is_complete:
                continue
            if matches_md5(self.path, md5):
                return
            if contributors <= {url}:
                self.errors[url] = "wrong checksum"
                del self.speeds[url]
            else:  # Any contributor may have sent the corrupt bytes.
                requires_single_mirror = True
            self.path.write_bytes(b"")
            contributors.clear()
        raise OSError("; ".join(f"{urlsplit(url).netloc}: {reason}" for url, reason in self.errors.items()))

    def _try_mirror(self, url: str) -> bool:
        """Append the bytes that `url` sends. Return True if the end of the file was reached."""
        from http import HTTPStatus
        from http.client import HTTPException
        from urllib.error import HTTPError
        from urllib.request import Request, urlopen

        offset = self.file_size
        start_time = time.monotonic()
        headers = {"User-Agent": "longtail"}
        if offset:
            headers["Range"] = f"bytes={offset}-"
        timeout = TIMEOUT_SECONDS if url in self.errors else TIMEOUT_SECONDS / 3
        try:
            with urlopen(Request(url, headers=headers), timeout=timeout) as response:
                return self._receive(url, response, is_resumed=response.status == HTTPStatus.PARTIAL_CONTENT)
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError) and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and offset:
                return True  # The mirror has no bytes beyond `offset`. The checksum shows whether the file is valid.
            # A mirror is retried once, and again for as long as each attempt makes progress.
            if self.file_size == offset and url in self.errors:
                del self.speeds[url]
            else:
                self.speeds[url] = (self.file_size - offset) / max(time.monotonic() - start_time, 1e-3)
            self.errors[url] = str(error)
            return False

    def _receive(self, url: str, response: "HTTPResponse", is_resumed: bool) -> bool:
        """Append the body of `response`. Return False if it was abandoned in favor of a faster mirror."""
        if response.headers.get_content_type() == "text/html":
            raise OSError("the server sent a web page instead of the file")
        offset = self.file_size
        # A mirror without range support starts at byte 0. The first `offset` bytes are then read and discarded.
        position = offset if is_resumed else 0
        total_bytes = math.inf if response.length is None else position + response.length
        interval_start, interval_position = time.monotonic(), position
        with self.path.open("ab") as file:
            while chunk := response.read1(CHUNK_BYTES):  # Unlike `read`, `read1` does not wait for a full chunk.
                file.write(chunk[max(0, offset - position) :])
                file.flush()
                position += len(chunk)
                self.report_progress(url, max(offset, position), total_bytes)
                elapsed = time.monotonic() - interval_start
                if elapsed >= SPEED_INTERVAL_SECONDS:
                    speed = self.speeds[url] = (position - interval_position) / elapsed
                    is_slow = total_bytes - position > MAX_ETA_SECONDS * speed
                    if is_slow and max(self.speeds.values()) > MIN_MIRROR_SPEEDUP * speed:
                        return False
                    interval_start, interval_position = time.monotonic(), position
        if position < total_bytes < math.inf:
            raise OSError("the connection was closed early")
        return True


@contextmanager
def _show_progress(file_name: str) -> Iterator[ProgressCallback]:
    """Yield a callback that reports to stderr: a progress bar in a terminal, and periodic lines otherwise."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    progress_bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = progress_bar.add_task(file_name, total=None)
    last_url, last_log_time = "", 0.0

    def report_progress(url: str, downloaded_bytes: int, total_bytes: float) -> None:
        nonlocal last_url, last_log_time
        is_size_known = total_bytes < math.inf
        progress_bar.update(task, completed=downloaded_bytes, total=total_bytes if is_size_known else None)
        is_log_due = not console.is_interactive and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS
        if url != last_url or is_log_due:
            megabytes = f"{downloaded_bytes / 1e6:.0f}" + (f" of {total_bytes / 1e6:.0f}" if is_size_known else "")
            console.print(f"Downloading {file_name} from {urlsplit(url).netloc}: {megabytes} MB")
            last_url, last_log_time = url, time.monotonic()

    with progress_bar if console.is_interactive else nullcontext():
        yield report_progress
