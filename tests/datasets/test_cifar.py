"""Tests of reading, verifying and downloading CIFAR, using a small archive in its format on a loopback server."""

import hashlib
import io
import os
import pickle
import socket
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from longtail.datasets import SOURCES, download, load_data
from longtail.datasets.cifar import CIFAR10, CIFAR100, Cifar
from longtail.datasets.download import Archive

IMAGES = np.random.RandomState(0).randint(0, 256, (10, 32, 32, 3), dtype=np.uint8)
LABELS = [0, 1, 1, 0, 1, 0, 0, 1, 1, 0]


def make_batch(start, stop):
    rows = [np.concatenate([image[..., channel].ravel() for channel in range(3)]) for image in IMAGES[start:stop]]
    return pickle.dumps({b"data": np.array(rows), b"labels": LABELS[start:stop]})


def make_archive(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"mini/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


FILES = {
    "meta": pickle.dumps({b"names": [b"cat", b"dog"]}),
    "a": make_batch(0, 4),
    "b": make_batch(4, 8),
    "test": make_batch(8, 10),
}
ARCHIVE = make_archive(FILES)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(ARCHIVE)))
        self.end_headers()
        self.wfile.write(ARCHIVE[: self.server.bytes_sent])
        self.server.may_disconnect.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.bytes_sent, server.may_disconnect = 0, 200, None, threading.Event()
        server.may_disconnect.set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_disconnect.set()
        server.shutdown()


@pytest.fixture
def cifar(server):
    archive = Archive(f"http://127.0.0.1:{server.server_port}/mini.tar.gz", hashlib.md5(ARCHIVE).hexdigest())
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    return Cifar(archive, "mini", checksums, labels_key=b"labels", names_key=b"names")


@pytest.fixture
def extracted_root(tmp_path):
    (tmp_path / "mini").mkdir()
    for name, content in FILES.items():
        (tmp_path / "mini" / name).write_bytes(content)
    return tmp_path


def assert_complete(splits):
    assert splits.class_names == ["cat", "dog"]
    np.testing.assert_array_equal(splits.train.images, IMAGES[:8])
    np.testing.assert_array_equal(splits.test.images, IMAGES[8:])
    assert [*splits.train.labels, *splits.test.labels] == LABELS


def test_archives_and_file_names_match_torchvision():
    from torchvision import datasets

    for actual, reference in [(CIFAR10, datasets.CIFAR10), (CIFAR100, datasets.CIFAR100)]:
        assert (actual.archive.name, actual.archive.md5, actual.directory) == (
            reference.filename,
            reference.tgz_md5,
            reference.base_folder,
        )
        assert list(actual.sha256) == [
            reference.meta["filename"],
            *dict(reference.train_list),
            *dict(reference.test_list),
        ]
        assert actual.names_key.decode() == reference.meta["key"]


def test_extracted_files_are_read_without_writing(cifar, server, extracted_root):
    before = sorted(extracted_root.rglob("*"))
    assert_complete(cifar.read(extracted_root))
    assert_complete(cifar.read(extracted_root / "mini"))
    assert sorted(extracted_root.rglob("*")) == before
    assert server.requests == 0


def test_statistics_match_cao_et_al(cifar, extracted_root, monkeypatch):
    monkeypatch.setitem(SOURCES, "cifar100", replace(SOURCES["cifar100"], read=cifar.read))
    data = load_data("cifar100", extracted_root, "step", 2)
    assert data.class_counts == [4, 2]
    assert data.train.images.flags.c_contiguous
    assert data.compute_statistics() == ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))


def test_modified_file_is_never_unpickled(cifar, extracted_root):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(extracted_root / "ran"),)

    (extracted_root / "mini/b").write_bytes(pickle.dumps(CreatesDirectory()))
    with pytest.raises(ValueError, match="mini/b has the wrong checksum"):
        cifar.read(extracted_root)
    assert not (extracted_root / "ran").exists()
    (extracted_root / "mini/b").unlink()  # the fix that the message suggests
    assert_complete(cifar.read(extracted_root))


def test_existing_archive_is_not_downloaded(cifar, server, tmp_path):
    (tmp_path / "mini.tar.gz").write_bytes(ARCHIVE)
    assert_complete(cifar.read(tmp_path))
    assert server.requests == 0
    assert (tmp_path / "mini/test").is_file()


def test_archive_in_read_only_root_is_extracted_elsewhere(cifar, tmp_path, monkeypatch):
    (tmp_path / "mini.tar.gz").write_bytes(ARCHIVE)
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # chmod has no effect on root
    assert_complete(cifar.read(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["mini.tar.gz"]


def test_unwritable_root_raises(cifar, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="is not writable"):
        cifar.read(tmp_path / "file/data")


def test_truncated_archive_is_reported_and_not_deleted(cifar, server, tmp_path):
    (tmp_path / "mini.tar.gz").write_bytes(ARCHIVE[:-100])
    with pytest.raises(ValueError, match=r"mini\.tar\.gz has the wrong checksum"):
        cifar.read(tmp_path)
    assert (tmp_path / "mini.tar.gz").read_bytes() == ARCHIVE[:-100]
    assert server.requests == 0


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["timed out", "closed early", "404"])
def test_failed_download_reports_url_and_path_and_can_be_retried(cifar, server, tmp_path, monkeypatch, cause):
    server.bytes_sent, server.status = 100, 404 if cause == "404" else 200
    with monkeypatch.context() as patch:
        if cause == "timed out":
            patch.setattr(download, "TIMEOUT_SECONDS", 0.2)
            server.may_disconnect.clear()
        with pytest.raises(OSError, match=cause) as error_info:
            cifar.read(tmp_path)
    assert cifar.archive.url in str(error_info.value)
    assert str(tmp_path / "mini.tar.gz") in str(error_info.value)
    assert socket.getdefaulttimeout() is None
    server.bytes_sent, server.status = None, 200
    assert_complete(cifar.read(tmp_path))


def test_interrupted_download_is_completed(cifar, tmp_path):
    (tmp_path / ".mini.tar.gz.partial").mkdir()
    (tmp_path / ".mini.tar.gz.partial/mini.tar.gz").write_bytes(ARCHIVE[:100])
    assert_complete(cifar.read(tmp_path))
    assert not (tmp_path / ".mini.tar.gz.partial").exists()


def test_concurrent_reads_download_once(cifar, server, tmp_path):
    cifar.read(tmp_path / "sequential")
    requests_per_download = server.requests
    with ThreadPoolExecutor(3) as pool:
        for splits in pool.map(cifar.read, [tmp_path / "concurrent"] * 3):
            assert_complete(splits)
    assert server.requests == 2 * requests_per_download
