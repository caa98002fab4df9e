"""Test helpers that interrupt runs, and read and compare run directories."""

import csv
import json
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from longtail.engine.runs.recorder import RunRecorder

CHECKOUT = Path(__file__).parents[1]
# For subprocesses: they import this checkout, and use the same thread count so that they round identically.
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(CHECKOUT), str(CHECKOUT / "tests")]),
    "OMP_NUM_THREADS": str(torch.get_num_threads()),
}


def interrupt_run(cli, *argv, after):
    """Run a command, and raise `KeyboardInterrupt` once a run has recorded the epoch number `after`."""
    add_epoch = RunRecorder.add_epoch

    def add_epoch_and_interrupt(recorder, history, create_checkpoint):
        add_epoch(recorder, history, create_checkpoint)
        if history[-1].row["epoch"] == after:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunRecorder, "add_epoch", add_epoch_and_interrupt)
        return cli(*argv, status=130)


def load_result(run_directory):
    return json.loads(Path(run_directory, "result.json").read_text())


def load_metric_rows(run_directory):
    with Path(run_directory, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def load_curves(run_directory):
    """Return the (epoch, value) points of every TensorBoard scalar, by tag."""
    curves = defaultdict(list)
    for path in sorted(Path(run_directory).glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    curves[value.tag].append((event.step, value.simple_value))
    return dict(curves)


def snapshot_run(run_directory):
    """Return the contents of a finished run, without its timings and environment."""
    result = {
        key: value for key, value in load_result(run_directory).items() if "seconds" not in key and key != "environment"
    }
    files = {
        path.name: path.read_bytes()
        for path in Path(run_directory).iterdir()
        if not path.match("events.*") and path.name != ".lock"
    }
    return files | {"result.json": result, "curves": load_curves(run_directory)}


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock"}


def count_trained_epochs(output):
    return output.out.count("  epoch ")
