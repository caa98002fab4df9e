"""The disk cache behind `FeatureCache`."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from longtail.engine.training import feature_cache
from longtail.engine.training.feature_cache import load_or_compute_array

VALUES = np.arange(1000, dtype=np.float32)


def make_key(number):
    return f"{number:064x}"


def reject_computation():
    pytest.fail("The array was recomputed.")


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: b"", lambda content: content[:-9], lambda content: content[:-9] + b"123456789"],
    ids=["empty", "truncated", "overwritten"],
)
def test_corrupt_file_is_recomputed(tmp_path, corrupt):
    load_or_compute_array(tmp_path, make_key(1), VALUES.copy)
    path = tmp_path / f"{make_key(1)}.safetensors"
    path.write_bytes(corrupt(path.read_bytes()))
    assert np.array_equal(load_or_compute_array(tmp_path, make_key(1), VALUES.copy), VALUES)
    assert np.array_equal(load_or_compute_array(tmp_path, make_key(1), reject_computation), VALUES)


def test_concurrent_callers_compute_once(tmp_path):
    calls = []

    def compute_slowly():
        calls.append(1)
        time.sleep(0.05)
        return VALUES

    with ThreadPoolExecutor(3) as pool:
        arrays = list(pool.map(lambda _: load_or_compute_array(tmp_path, make_key(1), compute_slowly), range(3)))
    assert len(calls) == 1 and all(np.array_equal(array, VALUES) for array in arrays)


def test_pruning_deletes_only_expired_and_least_recently_used_cache_files(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", 3.5 * VALUES.nbytes)
    for number in range(3):
        load_or_compute_array(tmp_path, make_key(number), VALUES.copy)
    for name in ("unrelated.safetensors", f".{make_key(7)}.safetensors.1.partial", f"{make_key(8)}.safetensors"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    for number in range(3):
        last_used = time.time() - 100 + number
        os.utime(tmp_path / f"{make_key(number)}.safetensors", (last_used, last_used))

    load_or_compute_array(tmp_path, make_key(0), reject_computation)
    load_or_compute_array(tmp_path, make_key(3), VALUES.copy)
    remaining_stems = {path.stem for path in tmp_path.iterdir() if not path.name.startswith(".lock")}
    assert remaining_stems == {"unrelated", make_key(0), make_key(2), make_key(3)}


def test_unwritable_directory_logs_a_message_and_returns_the_array(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert np.array_equal(load_or_compute_array(tmp_path / "file/cache", make_key(1), VALUES.copy), VALUES)
    assert "LONGTAIL_CACHE" in capsys.readouterr().err
