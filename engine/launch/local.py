"""Training of job groups on this machine: interleaved on one device, or in one process per GPU.

A small network leaves much of a GPU idle. Each concurrent run therefore gets its own CUDA stream, and a single thread
launches their steps in round-robin order.
"""

import gc
import math
import multiprocessing
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import torch

from ...utils import console
from ...utils.errors import TrainingError, UserError
from ...utils.system import init_worker_process
from ..runs.runner import run_job
from ..training import rng
from ..training.device import Coroutine, configure_process
from ..training.distributed import DistributedContext
from .progress import RunEvent
from .scheduling import JobGroup

Failures = dict[Path, Exception]  # by run directory
Listener = Callable[[RunEvent], object]


def train_groups(
    groups: Iterable[JobGroup],
    stream_count: int,
    distributed: DistributedContext,
    listener: Listener | None = None,
    get_footer: Callable[[], str] = str,
) -> Failures:
    """Train up to `stream_count` groups concurrently in this process. An error stops only the run that raised it.

    `get_footer` returns the text that a terminal shows below the progress bars.
    """
    failures: Failures = {}
    group_queue = iter(groups)
    with console.ProgressDisplay(get_footer) as display:
        coroutines = [
            _train_from_queue(group_queue, distributed, display, failures, listener or _ignore_event, stream_count > 1)
            for _ in range(stream_count)
        ]
        try:
            while coroutines:
                coroutines = [coroutine for coroutine in coroutines if _advance_coroutine(coroutine)]
        finally:
            for coroutine in coroutines:
                coroutine.close()
    return failures


def _train_from_queue(
    group_queue: Iterator[JobGroup],
    distributed: DistributedContext,
    display: console.ProgressDisplay,
    failures: Failures,
    listener: Listener,
    is_interleaved: bool,
) -> Coroutine[None]:
    """Take groups from the shared `group_queue` until it is empty, train their jobs, and add errors to `failures`."""
    streams: dict[torch.device, torch.cuda.Stream] = {}
    for index, job in enumerate(job for group in group_queue for job in group):
        listener(RunEvent(job.directory, "started"))
        if index > 0:
            _free_memory()
        run_display = display.bind_listener(partial(_notify_epochs, listener, job.directory))
        try:
            device = configure_process(job.config.runtime).device
            if device.type == "cuda" and device not in streams:
                streams[device] = torch.cuda.Stream(device)
            coroutine = run_job(job, distributed, run_display)
            yield from _run_interleaved(coroutine, device, streams.get(device), is_interleaved)
        except BrokenPipeError:  # stdout is closed, as after `| head`
            raise
        except Exception as error:
            failures[job.directory] = _convert_run_error(error)
            # Divergence is raised on all ranks together. After any other error they may be out of sync, and would hang.
            if distributed.size > 1 and not isinstance(error, TrainingError):
                raise failures[job.directory] from None
        listener(RunEvent(job.directory, "ended"))


def _run_interleaved(
    coroutine: Coroutine[None], device: torch.device, stream: "torch.cuda.Stream | None", preserve_rng: bool
) -> Coroutine[None]:
    """Run `coroutine`, restoring its CUDA stream and its RNG states whenever it resumes after the other runs."""
    # Restoring the seed of the CUDA generator is not enough. In torch 2.11, all graphs that were captured with one
    # generator read their seed from one device buffer, which a graph on another stream may overwrite at any time.
    generator = rng.get_default_generator(device)
    generator_state = generator.clone_state()
    try:
        while True:
            if stream is not None:
                torch.cuda.set_stream(stream)
                generator.graphsafe_set_state(generator_state)
            if not _advance_coroutine(coroutine):
                return
            with rng.fork_rng() if preserve_rng else nullcontext():
                yield
    finally:
        coroutine.close()
        if stream is not None:
            torch.cuda.set_stream(torch.cuda.default_stream(stream.device))


def _advance_coroutine(coroutine: Coroutine[None]) -> bool:
    """Run `coroutine` until its next `yield`. Return False if it has finished."""
    try:
        next(coroutine)
    except StopIteration:
        return False
    return True


def _notify_epochs(listener: Listener, directory: Path, completed_epochs: float) -> None:
    listener(RunEvent(directory, "training", completed_epochs))


def _ignore_event(event: RunEvent) -> None:
    """Do nothing. This is the listener of a run that is not part of a grid."""


def _free_memory() -> None:
    """Free the previous run's trainer, which reference cycles keep alive, and the memory of its CUDA graphs."""
    gc.collect()
    torch.cuda.empty_cache()


def _convert_run_error(error: Exception) -> Exception:
    """Return an error with a recovery hint. It is a new object, as a traceback would keep the run's tensors alive."""
    if isinstance(error, UserError | TrainingError):
        return type(error)(str(error))
    if isinstance(error, OSError):
        return TrainingError(f"{error}. The saved files are intact, and the same command resumes the run.")
    # On the CPU, PyTorch raises a plain RuntimeError when an allocation fails.
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return TrainingError("Out of memory. Reduce optim.batch_size, or pass --per-gpu 1.")
    if re.search("Connection (closed|reset) by peer", str(error)):  # torch.distributed has no exception type for it
        return TrainingError("Another process of this distributed run has exited.")
    console.log("".join(traceback.format_exception(error)))
    return TrainingError(f"{type(error).__name__}: {error}")


def train_in_processes(
    groups: Sequence[JobGroup], stream_count: int, gpu_indices: Sequence[int | None], listener: Listener | None = None
) -> Failures:
    """Train with one worker process per GPU, each taking the next group whenever it has a free stream.

    A worker that crashes does not stop the others. A GPU index of None starts a worker without selecting a GPU.
    """
    context = multiprocessing.get_context("spawn")
    next_group_index = context.Value("i", 0)
    # Without this limit, the first worker to start could take all groups.
    stream_count = min(stream_count, math.ceil(len(groups) / len(gpu_indices)))
    failures: Failures = {}
    with ExitStack() as stack:
        workers = {}
        for gpu_index in gpu_indices:
            connection, worker_connection = context.Pipe()
            arguments = (worker_connection, next_group_index, stream_count, gpu_index)
            process = context.Process(target=_run_worker, args=arguments)
            process.start()
            stack.callback(process.kill)  # for Ctrl-C; it is safe to kill a run at any time
            worker_connection.close()
            workers[connection] = process
        # Passing a long list of groups as an argument would make each `start` block until that worker imported torch.
        for connection in workers:
            with suppress(ConnectionError):
                connection.send(groups)

        while workers:
            ready_connections = wait(list(workers))
            connection = next(connection for connection in workers if connection in ready_connections)
            try:
                message = connection.recv()  # a RunEvent, or the worker's Failures as its last message
            except (EOFError, ConnectionError):
                process = workers.pop(connection)
                process.join()
                if process.exitcode:
                    console.log_error(f"A worker process exited with status {process.exitcode}.")
                continue
            if isinstance(message, dict):
                failures |= message
            elif listener:
                listener(message)
    return failures


def _run_worker(
    connection: Connection, next_group_index: "Synchronized[int]", stream_count: int, gpu_index: int | None
) -> None:
    init_worker_process()
    # Print plain lines, since the progress bars of several processes would overwrite each other.
    sys.stdout.isatty = lambda: False  # type: ignore[method-assign]
    groups = connection.recv()
    if gpu_index is not None:
        torch.cuda.set_device(gpu_index)

    def pop_group() -> JobGroup | None:
        with next_group_index.get_lock():
            index = next_group_index.value
            next_group_index.value += 1
        return groups[index] if index < len(groups) else None

    connection.send(train_groups(iter(pop_group, None), stream_count, DistributedContext(), connection.send))
