"""The two comparisons: LDAM-DRW against the baselines, and variants of the config against LDAM-DRW.

Each yields records whose keys are the stored format of results/speed.json and results/speed_variants.json.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..datasets import load_data
from .timing import FULL_RUN_EPOCHS, Benchmark, Timing

# The first epoch is a warm-up. A CPU epoch has about 100 slow steps, so one more epoch is a sufficient sample.
BASELINE_EPOCHS = {"cuda": 4, "cpu": 2}
LONGTAIL_EPOCHS = {"cuda": FULL_RUN_EPOCHS, "cpu": 3}
COLD_START_EPOCHS = 3  # Only the start-up time of this run is used.

DEPTHS = {f"resnet{depth}": depth for depth in (20, 44, 56, 110)}
LOSSES = "ce", "focal", "sigmoid", "sigmoid_focal", "cb", "hinge", "balanced_softmax", "vs"
VARIANTS = {
    **{loss: [f"loss.name={loss}"] for loss in LOSSES},
    **{schedule: [f"schedule.name={schedule}"] for schedule in ("erm", "reweight", "resample", "drs")},
    **{model: [f"model.name={model}"] for model in DEPTHS},
    "autoaugment": ["data.augment=autoaugment"],
    "cmo": ["mix.name=cmo"],
    "autoaugment_cmo": ["data.augment=autoaugment", "mix.name=cmo"],
}
VARIANT_BASELINE_EPOCHS = 3
VARIANT_LONGTAIL_EPOCHS = {"cuda": 20, "cpu": 5}
VARIANT_IMAGE_STRIDE = {"cuda": 1, "cpu": 8}  # On a CPU, every 8th training and test image suffices.


def compare_with_baselines(
    benchmark: Benchmark, precisions: Sequence[str], epochs: int | None, cold_start: bool, compiled: bool = False
) -> Iterator[dict[str, Any]]:
    """Yield one record of the 200-epoch LDAM-DRW run per precision. The eager baseline always uses float32."""
    baseline = benchmark.time_baseline(epochs or BASELINE_EPOCHS[benchmark.device])
    longtail_epochs = epochs or LONGTAIL_EPOCHS[benchmark.device]
    measured_precisions = set()
    for precision in precisions:
        if precision in measured_precisions:  # `auto` resolved to this precision.
            continue
        override = f"runtime.precision={precision}"
        if cold_start:
            cold, warm = _time_cold_and_warm(benchmark, longtail_epochs, override)
        else:
            cold, warm = None, benchmark.time_longtail(longtail_epochs, override)
        measured_precisions.add(warm.result["environment"]["precision"])
        yield {
            **describe_environment(benchmark, warm),
            "speedup": round(baseline.full_run_seconds / warm.full_run_seconds, 2),
            **warm.to_record(),
            "cold_startup_seconds": round(cold.startup_seconds, 1) if cold else None,
            "accuracy": warm.result["test"]["accuracy"] if warm.epochs == FULL_RUN_EPOCHS else None,
            **baseline.to_record("baseline_"),
            **(_compare_with_compiled_baseline(benchmark, warm) if compiled else {}),
        }


def compare_variants(
    benchmark: Benchmark, precision: str, epochs: int | None, names: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yield a record of the epoch time for LDAM-DRW, and then for each variant in `names`.

    Each depth is compared with a baseline of that depth. The other variants are compared with the LDAM-DRW baseline,
    so any time that they add reduces their speed-up in full.
    """
    stride = VARIANT_IMAGE_STRIDE[benchmark.device]
    epochs = epochs or VARIANT_LONGTAIL_EPOCHS[benchmark.device]
    with tempfile.TemporaryDirectory() as directory:
        overrides = [f"runtime.precision={precision}", *_write_sample(benchmark, stride, Path(directory, "sample.npz"))]
        reference_baseline = benchmark.time_baseline(VARIANT_BASELINE_EPOCHS, f"--every={stride}")
        reference = benchmark.time_longtail_in_process(epochs, *overrides)
        for name in ["ldam_drw", *names]:
            baseline, variant = reference_baseline, reference
            if name in DEPTHS:
                options = f"--every={stride}", f"--depth={DEPTHS[name]}"
                baseline = benchmark.time_baseline(VARIANT_BASELINE_EPOCHS, *options)
            if name in VARIANTS:
                variant = benchmark.time_longtail_in_process(epochs, *overrides, *VARIANTS[name])
            speedup = baseline.epoch_seconds / variant.epoch_seconds
            yield {
                **describe_environment(benchmark, variant),
                "variant": name,
                "share_of_images": 1 / stride,
                "epoch_seconds": round(variant.epoch_seconds, 4),
                "baseline_epoch_seconds": round(baseline.epoch_seconds, 4),
                "speedup": round(speedup, 2),
                "relative_speedup": round(speedup * reference.epoch_seconds / reference_baseline.epoch_seconds, 3),
                "relative_epoch_seconds": round(variant.epoch_seconds / reference.epoch_seconds, 3),
            }


def describe_environment(benchmark: Benchmark, timing: Timing) -> dict[str, Any]:
    """Return the fields of a record that identify the hardware, software and dataset of a longtail run."""
    environment = timing.result["environment"]
    return {
        "device": benchmark.device,
        "hardware": environment["hardware"],
        "cpu_cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "dataset": benchmark.dataset,
        **{key: environment[key] for key in ("precision", "acceleration", "versions", "commit")},
    }


def _compare_with_compiled_baseline(benchmark: Benchmark, longtail: Timing) -> dict[str, Any]:
    """Time the compiled baseline with the epochs and precision of the `longtail` run, and a warm compile cache."""
    precision = "bfloat16" if longtail.result["environment"]["precision"] == "bfloat16" else "float32"
    benchmark.time_compiled_baseline(2, precision)  # fills the compile cache
    timing = benchmark.time_compiled_baseline(longtail.epochs, precision)
    speedup = round(timing.full_run_seconds / longtail.full_run_seconds, 2)
    return {"speedup_over_compiled": speedup, **timing.to_record("compiled_")}


def _time_cold_and_warm(benchmark: Benchmark, epochs: int, override: str) -> tuple[Timing, Timing]:
    """Time longtail with an empty compile cache, and then with the cache that the first run filled."""
    with tempfile.TemporaryDirectory() as directory:
        cache_directory = Path(directory)
        cold = benchmark.time_longtail(min(epochs, COLD_START_EPOCHS), override, cache_directory=cache_directory)
        has_compiled = any(path.is_file() for path in cache_directory.rglob("*"))
        if not has_compiled and cold.epochs == epochs:  # A second run would be identical.
            return cold, cold
        return cold, benchmark.time_longtail(epochs, override, cache_directory=cache_directory)


def _write_sample(benchmark: Benchmark, stride: int, path: Path) -> list[str]:
    """Write the images that the baseline uses with `--every=stride`, and return the overrides that train on them."""
    if stride == 1:
        return []
    data = load_data(benchmark.dataset, benchmark.root)
    train_indices = np.argsort(data.train.labels, kind="stable")[::stride]
    np.savez(
        path,
        train_images=np.asarray(data.train.images)[train_indices],
        train_labels=data.train.labels[train_indices],
        test_images=np.asarray(data.test.images)[::stride],
        test_labels=data.test.labels[::stride],
    )
    return ["data.name=npz", f"data.root={path}", "data.imbalance=none", "data.augment=crop_flip"]
