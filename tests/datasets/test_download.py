"""Tests of mirror selection and resuming, against a loopback server that simulates slow and faulty mirrors."""

import hashlib
import random
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from longtail.datasets import download

CONTENT = random.Random(0).randbytes(100_000)
MD5 = hashlib.md5(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """The request path selects the behavior of the mirror."""

    def do_GET(self):
        behavior = self.path[1:]
        content = {"wrong": CONTENT[::-1], "short": CONTENT[:10], "html": b"<p>Log in"}.get(behavior, CONTENT)
        is_resumed = "Range" in self.headers and behavior not in ("no-resume", "html")
        start = int(self.headers["Range"][6:-1]) if is_resumed else 0
        self.server.requests.append((behavior, start))
        if behavior == "unresponsive":
            return time.sleep(0.5)
        if behavior == "missing" or start >= len(content):
            return self.send_error(404 if behavior == "missing" else 416)
        self.send_response(206 if is_resumed else 200)
        self.send_header("Content-Type", "text/html" if behavior == "html" else "application/gzip")
        if behavior != "no-length":
            self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        body = content[start:][: 30_000 if behavior == "disconnects" else None]
        step = {"slow": 1000, "slower": 100}.get(behavior, len(body))
        with suppress(ConnectionError):
            for offset in range(0, len(body), step):
                self.wfile.write(body[offset : offset + step])
                time.sleep(0.005 * (step < len(body)))

    def log_message(self, *_):
        pass


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """A function that downloads from mirrors with the specified behaviors, and returns each (behavior, offset)."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "SPEED_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(download, "MAX_ETA_SECONDS", 0.1)
    path = tmp_path / "file"

    def call(*behaviors, partial_content=None):
        server.requests = []
        if partial_content is not None:
            path.write_bytes(partial_content)
        download.download_file(
            [f"http://127.0.0.1:{server.server_port}/{behavior}" for behavior in behaviors], path, MD5
        )
        assert path.read_bytes() == CONTENT
        return server.requests

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield call
        server.shutdown()


def test_partial_file_is_resumed(fetch, capsys):
    assert fetch("good", "missing", partial_content=CONTENT[:95_000]) == [("good", 95_000)]
    output = capsys.readouterr()
    assert output.out == "" and "Downloading file from 127.0.0.1" in output.err
    assert fetch("good", partial_content=CONTENT) == []


def test_dropped_connection_is_resumed(fetch):
    assert [start for _, start in fetch("disconnects")] == [0, 30_000, 60_000, 90_000]


def test_download_switches_from_slow_mirror_and_resumes(fetch):
    first, (behavior, start) = fetch("slower", "good")
    assert first == ("slower", 0) and behavior == "good" and 0 < start < 50_000


@pytest.mark.slow
def test_fastest_of_slow_mirrors_finishes(fetch):
    behaviors = [behavior for behavior, _ in fetch("slow", "slower", "missing")]
    assert behaviors[:3] == ["slow", "slower", "missing"] and behaviors[-1] == "slow"


@pytest.mark.slow
def test_unresponsive_mirror_times_out(fetch, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.9)
    assert fetch("unresponsive", "good") == [("unresponsive", 0), ("good", 0)]


def test_failure_reports_every_error_and_preserves_partial_file(fetch, tmp_path):
    with pytest.raises(OSError, match=r"404.*web page"):
        fetch("missing", "html", partial_content=CONTENT[:500])
    assert (tmp_path / "file").read_bytes() == CONTENT[:500]
    with pytest.raises(OSError, match="wrong checksum"):
        fetch("wrong")


@pytest.mark.slow
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    bad_mirrors=st.lists(st.sampled_from(["wrong", "short", "html", "missing"]), unique=True),
    good=st.sampled_from(["good", "disconnects", "no-resume", "no-length"]),
    position=st.integers(0, 4),
    partial_content=st.sampled_from([b"", CONTENT[:777], b"corrupt", CONTENT + b"too long"]),
)
def test_one_valid_mirror_is_sufficient(fetch, bad_mirrors, good, position, partial_content):
    assert len(fetch(*bad_mirrors[:position], good, *bad_mirrors[position:], partial_content=partial_content)) < 30
