"""Module-level and class-level variables that training changes are rejected by name."""

import importlib.util
from pathlib import Path

import pytest

from longtail.engine.training.fingerprint import GlobalVariableGuard
from longtail.methods import METHODS
from longtail.utils.errors import UserError

SOURCE = """
import functools, itertools, logging, sys
from random import shuffle

import numpy as np
import torch

from longtail.methods.plain import Plain

STEPS, COUNTS, TOTAL, RNG, IDS = [], {{}}, torch.zeros(()), np.random.default_rng(0), itertools.count()
step_count = 0
logger = logging.getLogger(__name__)
unrelated = []


class Statistics:
    class Nested:
        count = 0


@functools.lru_cache
def make_mask(size):
    return torch.ones(size)


def count_call(calls=[]):
    calls.append(1)


class Base(torch.nn.Module):
    history = []


class Layer(Base):
    @torch.no_grad()
    def forward(self):
        global step_count, created
        {statement}


class Counting(Plain):
    def forward(self, batch):
        STEPS.append(1)
        return super().forward(batch)
"""


def import_source(directory, statement="pass", module_name="user_method"):
    """Import `SOURCE` by path, without an entry in `sys.modules`."""
    path = directory / "user_method.py"
    path.write_text(SOURCE.format(statement=statement))
    spec = importlib.util.spec_from_file_location(module_name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("module_name", ["user_method", "__main__"])
@pytest.mark.parametrize(
    ("statement", "variable"),
    [
        ("STEPS.append(1)", "STEPS"),
        ("COUNTS['a'] = 1", "COUNTS"),
        ("TOTAL.add_(1)", "TOTAL"),
        ("RNG.random()", "RNG"),
        ("next(IDS)", "IDS"),
        ("step_count += 1", "step_count"),
        ("created = 1", "created"),
        ("count_call()", "count_call"),
        ("self.history.append(1)", "Base.history"),
        ("type(self).calls = 1", "Layer.calls"),
        ("Statistics.Nested.count += 1", "Statistics.Nested.count"),
    ],
)
def test_changed_variable_is_rejected(tmp_path, module_name, statement, variable):
    layer = import_source(tmp_path, statement, module_name).Layer()
    guard = GlobalVariableGuard([layer], ())
    guard.validate()
    layer()
    with pytest.raises(UserError, match=f"changes {module_name}.{variable},"):
        guard.validate()


@pytest.mark.parametrize("statement", ["make_mask(3)", "logger.debug('step')", "shuffle([1, 2, 3])"])
def test_caches_loggers_and_global_generators_are_accepted(tmp_path, statement):
    layer = import_source(tmp_path, statement).Layer()
    guard = GlobalVariableGuard([layer], ())
    layer()
    guard.validate()


def test_script_variable_that_no_function_names_is_ignored(tmp_path):
    script = import_source(tmp_path, module_name="__main__")
    guard = GlobalVariableGuard([script.Layer()], ())
    script.unrelated.append(1)
    guard.validate()


@pytest.mark.slow
def test_run_that_counts_steps_in_a_global_list_stops_before_the_first_checkpoint(tiny, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "plain", import_source(tmp_path).Counting)
    output = cli(tiny, "runtime.checkpoint_seconds=0", "--out", "run", status=2)
    assert "user_method.STEPS" in output.err
    assert not Path("run/checkpoint.safetensors").exists()
