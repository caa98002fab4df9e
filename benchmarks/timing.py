"""Runs the baselines and longtail through their command lines, and measures their time and memory."""

import io
import json
import multiprocessing
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import train
from ..datasets import load_data
from ..utils.console import log
from ..utils.errors import TrainingError, convert_to_user_error

CHECKOUT = Path(__file__).resolve().parent.parent
FULL_RUN_EPOCHS = 200


@dataclass(frozen=True)
class Timing:
    """The measurements of one training run."""

    wall_seconds: float  # from process start to exit
    peak_host_bytes: int | None  # the peak resident memory of the largest process
    result: Mapping[str, Any]  # result.json, or the subset of it that a baseline writes

    @property
    def epochs(self) -> int:
        return len(self.result["epoch_seconds"])

    @property
    def epoch_seconds(self) -> float:
        """The mean time of an epoch and its evaluation, excluding the first epoch, which is a warm-up."""
        return statistics.fmean(self.result["epoch_seconds"][1:])

    @property
    def startup_seconds(self) -> float:
        """The fixed cost of a run: imports, loading, compilation, the excess of the first epoch, and final writes."""
        first, *rest = self.result["epoch_seconds"]
        return self.wall_seconds - sum(rest) - min(first, self.epoch_seconds)

    @property
    def full_run_seconds(self) -> float:
        """The wall time, extrapolated to `FULL_RUN_EPOCHS`."""
        return self.wall_seconds + (FULL_RUN_EPOCHS - self.epochs) * self.epoch_seconds

    def to_record(self, prefix: str = "") -> dict[str, Any]:
        """Return the fields that results/speed.json stores, with `prefix` prepended to each key."""
        fields = {
            "seconds": round(self.full_run_seconds, 1),
            "seconds_are": "measured" if self.epochs == FULL_RUN_EPOCHS else f"scaled from {self.epochs} epochs",
            "epoch_seconds": round(self.epoch_seconds, 4),
            "startup_seconds": round(self.startup_seconds, 1),
            "peak_host_bytes": self.peak_host_bytes,
            "peak_gpu_bytes": self.result["environment"].get("peak_gpu_bytes"),
        }
        return {prefix + key: value for key, value in fields.items()}


@dataclass(frozen=True)
class Benchmark:
    """Times LDAM-DRW runs of longtail and of the baselines on one device and dataset."""

    device: str
    dataset: str
    root: Path

    def time_baseline(self, epochs: int, *options: str) -> Timing:
        log(f"Timing the baseline: {self.dataset}, {epochs} epochs {' '.join(options)}")
        return self._time_baseline_script([str(CHECKOUT / "benchmarks/baseline.py"), *options], epochs)

    def time_compiled_baseline(self, epochs: int, precision: str) -> Timing:
        log(f"Timing the compiled baseline: {self.dataset}, {epochs} epochs in {precision}")
        python_path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
        argv = ["-P", "-m", "longtail.benchmarks.compiled_baseline", f"--precision={precision}"]
        return self._time_baseline_script(argv, epochs, PYTHONPATH=python_path)

    def time_longtail(self, epochs: int, *overrides: str, cache_directory: Path | None = None) -> Timing:
        """Time train.py in a subprocess. `cache_directory` replaces the default location of compiled code."""
        environment = {}
        if cache_directory:
            for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
                environment[name] = str(cache_directory / name)
        with self._prepare_temporary_run(epochs, overrides) as (argv, result_path):
            return time_subprocess([str(CHECKOUT / "train.py"), *argv], result_path, **environment)

    def time_longtail_in_process(self, epochs: int, *overrides: str) -> Timing:
        """Time train.py in this process. This skips most of the start-up, so only the epoch times are meaningful."""
        with self._prepare_temporary_run(epochs, overrides) as (argv, result_path), redirect_stdout(io.StringIO()):
            start_time = time.perf_counter()
            if train.main(argv):
                raise TrainingError(f"the command failed: {shlex.join(['train.py', *argv])}")
            return _finish_timing(start_time, None, result_path)

    def _time_baseline_script(self, argv: Sequence[str], epochs: int, **environment: str) -> Timing:
        options = [f"--device={self.device}", f"--dataset={self.dataset}", f"--root={self.root}", f"--epochs={epochs}"]
        with tempfile.TemporaryDirectory() as directory:
            result_path = Path(directory, "result.json")
            return time_subprocess([*argv, *options, f"--out={result_path}"], result_path, **environment)

    @contextmanager
    def _prepare_temporary_run(self, epochs: int, overrides: Sequence[str]) -> Iterator[tuple[list[str], Path]]:
        """Yield the arguments of train.py for a run in a temporary directory, and the path of its result.json."""
        log(f"Timing longtail: {self.dataset}, {epochs} epochs {' '.join(overrides)}")
        config = CHECKOUT / "configs" / self.dataset / "ldam_drw.yaml"
        settings = [f"runtime.device={self.device}", f"data.root={self.root}", f"optim.epochs={epochs}", *overrides]
        with tempfile.TemporaryDirectory() as directory:
            yield [str(config), *settings, f"--out={directory}/run"], Path(directory, "run/result.json")


def time_subprocess(argv: Sequence[str], result_path: Path, **environment: str) -> Timing:
    """Time a Python script that writes `result_path`. Its stderr is shown, since it may report a slower fallback."""
    command = [sys.executable, *argv]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise TrainingError(f"the command failed: {shlex.join(command)}")
    return _finish_timing(start_time, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), result_path)


def _finish_timing(start_time: float, peak_host_bytes: int | None, result_path: Path) -> Timing:
    wall_seconds = time.perf_counter() - start_time
    timing = Timing(wall_seconds, peak_host_bytes, json.loads(result_path.read_text(encoding="utf-8")))
    log(f"  start-up {timing.startup_seconds:.1f} s, epoch {timing.epoch_seconds:.4f} s")
    return timing


def prepare_machine(datasets: Sequence[str], root: Path) -> bool:
    """Download the data and warm the page cache, so that no timed run pays for it. Return True if there is a GPU."""
    # Use a subprocess, because memory allocated in this process would count toward the peak of its children.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool, convert_to_user_error():
        return pool.submit(_load_libraries_and_data, datasets, root).result()


def _load_libraries_and_data(datasets: Sequence[str], root: Path) -> bool:
    import torch
    import torchvision  # noqa: F401

    for dataset in datasets:
        load_data(dataset, root)
    return torch.cuda.is_available()
