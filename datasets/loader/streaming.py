"""Streams image files to the device, with a pool of workers that decode ahead of the consumer.

The workers start once, serve every epoch of every run in the process, and have no random state. Worker processes
return pixels through a pipe, because Docker limits shared memory to 64 MB by default. They import this module, so
torch is imported lazily: it would cost each worker seconds under the start methods `spawn` and `forkserver`.
"""

import math
import multiprocessing
import multiprocessing.util
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ...utils.system import count_cpus, init_worker_process, use_all_cores
from ..images.image_files import ImageCrops, ImageFiles, find_all_unreadable
from ..images.read_errors import UnreadableImagesError

if TYPE_CHECKING:
    import torch

LazyImages = ImageFiles | ImageCrops

MAX_WORKERS = 8
# Pillow releases the GIL, so a few threads decode large images 25% faster than processes, which must send the pixels
# back. With more workers or smaller images, the threads would contend for the GIL.
MAX_THREADS = 2
MIN_SIZE_FOR_THREADS = 128

# A worker's task is part of a batch, so that the prefetched memory does not grow with the batch size.
MAX_TASK_BYTES = 2 * 2**20
MAX_TASK_IMAGES = 64  # Batches of small images are split too, so that all workers contribute to the first batch.
PREFETCH_TASKS_PER_WORKER = 8


class ProcessGroup(Protocol):
    """Distributed processes that need the same images, and each decode one shard of them."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def interleave(self, shard: "torch.Tensor", row_count: int, /) -> "torch.Tensor":
        """Gather all shards into `row_count` rows. Rank r provides the rows r, r + size, r + 2 · size, ..."""


def stream_images(
    files: LazyImages, requests: Sequence[np.ndarray], device: "torch.device"
) -> Iterator["torch.Tensor"]:
    """Yield the images on `device` for each index array in `requests`. Several streams may be open at once."""
    import torch

    image_shape = files.shape[1:]
    task_size = max(1, min(MAX_TASK_IMAGES, MAX_TASK_BYTES // math.prod(image_shape)))
    tasks = (indices[start : start + task_size] for indices in requests for start in range(0, len(indices), task_size))
    with closing(_decode_with_prefetch(files, tasks)) as results:
        for indices in requests:
            # The copy to a GPU is asynchronous only from pinned memory.
            images = torch.empty((len(indices), *image_shape), dtype=torch.uint8, pin_memory=device.type == "cuda")
            for start in range(0, len(indices), task_size):
                images.numpy()[start : start + task_size] = next(results)
            yield images.to(device, non_blocking=True)


def count_workers() -> int:
    """Return the number of decoding workers. Under torchrun, the local processes divide the CPU cores equally."""
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(MAX_WORKERS, count_cpus() // local_world_size))


def _decode_with_prefetch(files: LazyImages, tasks: Iterable[np.ndarray]) -> Generator[np.ndarray, None, None]:
    max_pending = PREFETCH_TASKS_PER_WORKER * count_workers()
    pending: deque[Future[np.ndarray]] = deque()
    try:
        for indices in tasks:
            pending.append(_submit_task(files.take(indices)))  # Send the worker only the paths that it needs.
            if len(pending) > max_pending:
                yield _wait_for_result(pending.popleft())
        while pending:
            yield _wait_for_result(pending.popleft())
    except UnreadableImagesError as error:
        raise find_all_unreadable(files.paths, error) from None
    finally:
        for future in pending:  # The stream was closed early.
            future.cancel()


def _submit_task(files: LazyImages) -> Future[np.ndarray]:
    with use_all_cores():  # `submit` may start a worker, which inherits the CPU affinity.
        if count_workers() <= MAX_THREADS and files.shape[1] >= MIN_SIZE_FOR_THREADS:
            return _get_thread_pool(os.getpid()).submit(_decode_all, files)
        try:
            return _get_process_pool(os.getpid()).submit(_decode_in_directory, files, Path.cwd())
        except BrokenProcessPool:  # A worker was killed earlier. Replace the pool, so that later runs do not fail too.
            _get_process_pool.cache_clear()
            return _get_process_pool(os.getpid()).submit(_decode_in_directory, files, Path.cwd())


def _wait_for_result(future: Future[np.ndarray]) -> np.ndarray:
    try:
        return future.result()
    except BrokenProcessPool:
        raise OSError("An image decoding process terminated unexpectedly. The system may be out of memory.") from None


# The pools are cached by process ID, because a forked process cannot use its parent's pool.
@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_workers())


@cache
def _get_process_pool(process_id: int) -> ProcessPoolExecutor:
    # Requesting the default context would fix the start method, and the user's program could no longer set it.
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    pool = ProcessPoolExecutor(count_workers(), multiprocessing.get_context(method), initializer=init_worker_process)
    # At exit, a `multiprocessing.Process` joins its children before the pool would shut them down, and so would hang.
    multiprocessing.util.Finalize(None, pool.shutdown, kwargs={"cancel_futures": True}, exitpriority=100)
    return pool


def _decode_in_directory(files: LazyImages, working_directory: Path) -> np.ndarray:
    os.chdir(working_directory)  # Paths may be relative, and the parent may have changed directory since start-up.
    return _decode_all(files)


def _decode_all(files: LazyImages) -> np.ndarray:
    images = np.empty(files.shape, dtype=np.uint8)
    for index in range(len(files)):
        images[index] = files[index]
    return images
