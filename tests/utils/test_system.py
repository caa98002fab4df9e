"""Threads are bound when OpenMP is loaded, so each case runs in a subprocess."""

import json
import os
import subprocess
import sys

import pytest
from run_helpers import CHECKOUT

from longtail.utils import system

pytestmark = pytest.mark.skipif(
    sys.platform != "linux"
    or len(system._group_cpus_by_core(os.sched_getaffinity(0))) < 2
    or not system._find_openmp_library(),
    reason="requires Linux, two cores and a PyTorch build with GNU OpenMP",
)

CPU_OVERRIDE = "runtime.device=cpu"
SCRIPT = """
import json, os, pathlib, sys
from longtail.utils import system

def get_affinity(thread_id=0):
    return sorted(os.sched_getaffinity(thread_id))

environment = dict(os.environ)
system.GPU_DEVICE_FILES = [pathlib.Path()]  # simulate a GPU
system.bind_threads(sys.argv[1:])
state = {"is_environment_unchanged": dict(os.environ) == environment, "before": get_affinity()}
with system.bind_to_main_core():
    state |= {"cpu_count": system.count_cpus(), "inside": get_affinity()}
state["after"] = get_affinity()
if system._binding:
    import torch

    torch.ones(2**22).sum()
    state["threads"] = [get_affinity(int(thread_id)) for thread_id in os.listdir("/proc/self/task")]
print(json.dumps(state))
"""


def measure_affinities(*overrides, **variables):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "MKL_", "CUDA_"))
    }
    command = [sys.executable, "-c", SCRIPT, *overrides]
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT, env=environment | variables))


@pytest.mark.slow
def test_bind_threads_assigns_disjoint_cores_and_restricts_nothing_else():
    state, all_cpus = measure_affinities(CPU_OVERRIDE), sorted(os.sched_getaffinity(0))
    assert state["is_environment_unchanged"] and state["before"] == state["after"] == all_cpus
    assert state["cpu_count"] == len(all_cpus)
    worker_affinities = [cpus for cpus in state["threads"] if cpus != all_cpus]
    bound_cpus = [cpu for cpus in [state["inside"], *worker_affinities] for cpu in cpus]
    assert worker_affinities and len(bound_cpus) == len(set(bound_cpus))


@pytest.mark.parametrize(
    ("override", "variables"),
    [("seed=1", {}), (CPU_OVERRIDE, {"OMP_NUM_THREADS": "1"}), (CPU_OVERRIDE, {"OMP_WAIT_POLICY": "passive"})],
)
def test_bind_threads_is_a_no_op_with_a_gpu_or_openmp_variables(override, variables):
    state = measure_affinities(override, **variables)
    assert state["inside"] == sorted(os.sched_getaffinity(0)) and "threads" not in state
