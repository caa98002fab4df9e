"""Process-level settings: CPU affinity, the C memory allocator, and the lifetime of worker processes."""

import ctypes
import importlib.util
import os
import platform
import signal
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

# The number of spins before a waiting OpenMP thread sleeps. The default of 300,000 is slow when two training processes
# share the cores. Below a few thousand, the threads go to sleep between consecutive layers.
OPENMP_SPIN_COUNT = 20_000
OPENMP_VARIABLES = ("OMP_PLACES", "OMP_PROC_BIND", "OMP_WAIT_POLICY", "GOMP_CPU_AFFINITY", "GOMP_SPINCOUNT")
GPU_DEVICE_FILES = [Path("/dev/nvidiactl"), Path("/dev/dxg")]  # /dev/dxg is the GPU under WSL

# The `mallopt` parameters of glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


@dataclass
class _ThreadBinding:
    all_cpus: set[int]
    main_cpus: set[int]  # the CPUs of the core that OpenMP reserves for the main thread


_binding: _ThreadBinding | None = None  # while None, `bind_to_main_core` and `use_all_cores` are no-ops


def bind_threads(overrides: Collection[str]) -> None:
    """Bind each of PyTorch's OpenMP threads to a physical core, which keeps CPU training fast on a busy machine.

    OpenMP threads spin-wait for each other many times per step. When another process occupies a core, Linux tends to
    schedule two of them on one core, where each spins while the other needs to run. Binding prevents that, and changes
    neither the thread count nor the results.

    Call this before importing torch, and therefore before the config is resolved: `overrides` are the raw `key=value`
    arguments. It is a no-op if training may use a GPU, if any of `OPENMP_VARIABLES` is set, or if the user requested
    fewer threads than cores, in which case the scheduler must be free to move threads to idle cores.
    """
    global _binding
    if sys.platform != "linux" or "torch" in sys.modules or _binding or os.environ.keys() & OPENMP_VARIABLES:
        return
    if _has_visible_gpu() and "runtime.device=cpu" not in overrides:
        return
    all_cpus = os.sched_getaffinity(0)
    cores = _group_cpus_by_core(all_cpus)
    if len(cores) < 2 or _is_thread_count_below(len(cores)):
        return
    library_path = _find_openmp_library()
    if library_path is None:
        return

    # OpenMP reads these variables once, when it is loaded. They are then unset, so child processes do not inherit them.
    variables = {
        "OMP_PLACES": ",".join("{" + ",".join(map(str, sorted(core))) + "}" for core in cores),
        "OMP_PROC_BIND": "close",
        "GOMP_SPINCOUNT": str(OPENMP_SPIN_COUNT),
    }
    os.environ.update(variables)
    try:
        with suppress(OSError):
            ctypes.CDLL(str(library_path))
            _binding = _ThreadBinding(all_cpus, cores[0])
    finally:
        for name in variables:
            del os.environ[name]
        # Loading OpenMP also bound this thread, so libraries that are loaded later would detect a single core.
        os.sched_setaffinity(0, all_cpus)


@contextmanager
def bind_to_main_core() -> Iterator[None]:
    """Keep this thread off the cores of the OpenMP workers. New threads and processes inherit the affinity."""
    with _set_affinity(_binding.main_cpus if _binding else None):
        yield


@contextmanager
def use_all_cores() -> Iterator[None]:
    """Temporarily undo `bind_to_main_core`, to count CPUs or to start workers."""
    with _set_affinity(_binding.all_cpus if _binding else None):
        yield


def count_cpus() -> int:
    """Return the number of CPUs that this process may use."""
    with use_all_cores():
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def configure_allocator(for_training: bool = False) -> None:
    """Make glibc reuse freed memory. By default it unmaps each large tensor, so every step faults in zeroed pages.

    Training allocates and frees the same gigabytes in every step, so with `for_training` no memory is ever released.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if for_training else 2**30)
        if for_training:
            libc.mallopt(_M_MMAP_MAX, 0)


def init_worker_process() -> None:
    """Ignore SIGINT, which the parent handles, and exit with the parent. An orphan would keep its directory locks."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_wait_for_parent_and_exit, daemon=True).start()


def _wait_for_parent_and_exit() -> None:
    import multiprocessing  # lazy, because every command imports this module, even for --help

    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@contextmanager
def _set_affinity(cpus: set[int] | None) -> Iterator[None]:
    """Temporarily restrict this thread to `cpus`. None leaves the affinity unchanged."""
    if cpus is None:
        yield
        return
    previous_cpus = os.sched_getaffinity(0)
    with suppress(OSError):  # a container's cpuset may have shrunk since start-up
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, previous_cpus)


def _has_visible_gpu() -> bool:
    has_device_file = any(path.exists() for path in GPU_DEVICE_FILES)
    return has_device_file and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def _is_thread_count_below(core_count: int) -> bool:
    """Return whether the environment requests fewer than `core_count` threads, or a count that is not an integer."""
    thread_counts = [os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")]
    return any(not count.isdecimal() or int(count) < core_count for count in thread_counts if count)


def _group_cpus_by_core(cpus: set[int]) -> list[set[int]]:
    """Group logical `cpus` by physical core. With hyper-threading, a core has two logical CPUs."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(cpus):
        siblings_path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        core_id = siblings_path.read_text() if siblings_path.exists() else str(cpu)
        cores.setdefault(core_id, set()).add(cpu)
    return list(cores.values())


def _find_openmp_library() -> Path | None:
    """Return the path of the GNU OpenMP library that is bundled with the PyTorch wheel."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    return next(Path(spec.origin).parent.glob("lib/libgomp*.so*"), None)
