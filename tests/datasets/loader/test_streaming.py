"""Tests of the life cycle of the decoding workers. test_loader.py compares full epochs."""

import multiprocessing
import os
import select
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from run_helpers import CHECKOUT

from longtail.datasets import ImageFiles
from longtail.datasets.loader import streaming
from longtail.datasets.loader.streaming import stream_images

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), dtype=np.uint8)

# Decodes twice in a child process, as in a multi-GPU launch. With the argument "hang", it then waits to be killed.
PROGRAM = """
import multiprocessing, sys, time
import numpy as np
from longtail.datasets import ImageFiles
from longtail.datasets.loader import streaming

def decode_twice(method):
    multiprocessing.set_start_method(method, force=True)
    streaming.MAX_WORKERS, worker_pids = 1, set()
    for index in 3, 7:
        files = ImageFiles([f"{n}.png" for n in range(12)], 8)
        total = next(streaming._decode_with_prefetch(files, [np.array([index])])).sum()
        worker_pids |= {child.pid for child in multiprocessing.active_children()}
    print(total, len(worker_pids), "torch" in sys.modules, flush=True)
    time.sleep(60 * ("hang" in sys.argv))

if __name__ == "__main__":
    if "hang" in sys.argv:
        decode_twice(sys.argv[1])
    multiprocessing.Process(target=decode_twice, args=[sys.argv[1]]).start()
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    (tmp_path / "program.py").write_text(PROGRAM)
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(f"{index}.png")
    return ImageFiles([f"{index}.png" for index in range(12)], 8)


@pytest.mark.slow
@pytest.mark.parametrize("max_threads", [0, 8])
def test_concurrent_streams_are_independent(files, monkeypatch, max_threads):
    monkeypatch.setattr(streaming, "MAX_THREADS", max_threads)
    monkeypatch.setattr(streaming, "MIN_SIZE_FOR_THREADS", 1)
    monkeypatch.setattr(streaming, "MAX_TASK_IMAGES", 3)
    rng = np.random.default_rng(1)
    request_lists = [[rng.integers(0, 12, size) for size in rng.integers(0, 11, 30)] for _ in range(3)]
    streams = [stream_images(files, requests, CPU) for requests in request_lists]
    next(streams[2])
    streams[2].close()
    for step in range(30):
        for index in 0, 1:
            np.testing.assert_array_equal(next(streams[index]), PIXELS[request_lists[index][step]])


@pytest.mark.slow
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_workers_start_once_without_torch_and_do_not_block_exit(files, method):
    process = subprocess.run([sys.executable, "program.py", method], capture_output=True, text=True, timeout=60)
    assert (process.stdout.split(), process.stderr) == ([str(PIXELS[7].sum()), "1", "False"], "")


@pytest.mark.slow
def test_workers_exit_when_parent_is_killed(files):
    with subprocess.Popen([sys.executable, "program.py", "fork", "hang"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        # The workers inherit this pipe, so it reaches EOF only when they have exited.
        assert select.select([process.stdout], [], [], 30)[0] and process.stdout.read() == b""


@pytest.mark.slow
def test_worker_crash_fails_only_current_stream(files):
    class KillsWorker:
        def __reduce__(self):
            return os._exit, (1,)

    with pytest.raises(OSError, match="terminated unexpectedly"):
        list(stream_images(ImageFiles([KillsWorker()], 8), [np.arange(1)], CPU))
    np.testing.assert_array_equal(next(stream_images(files, [np.arange(12)], CPU)), PIXELS)


def test_torchrun_processes_divide_cpu_cores(monkeypatch):
    monkeypatch.setattr(streaming, "count_cpus", lambda: 12)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert streaming.count_workers() == 3
