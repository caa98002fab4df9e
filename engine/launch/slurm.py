"""Training of job groups as a SLURM job array, through submitit."""

import json
import math
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import sleep
from typing import Any

import torch

from ...utils import console
from ...utils.errors import TrainingError, UserError
from ...utils.files import PACKAGE_ROOT
from ..config.yaml_io import parse_yaml
from ..training.distributed import DistributedContext
from .local import Failures, train_groups
from .scheduling import JobGroup

DEFAULT_PARAMETERS = {"job_name": "longtail", "time": 240, "cpus_per_task": 4}
GPU_PARAMETERS = {"gpus_per_node", "gpus_per_task", "gres"}
# submitit interprets the following parameters itself. All others are passed on as strings.
INTEGER_PARAMETERS = {"time", "array_parallelism", "signal_delay_s", "nodes", "ntasks_per_node"}
BOOLEAN_PARAMETERS = {"exclusive", "stderr_to_stdout", "use_srun"}
COLLECTION_PARAMETERS: dict[str, tuple[type, str]] = {  # the type, and an example for the error message
    "setup": (list, "[module load cuda]"),
    "teardown": (list, "[echo done]"),
    "srun_args": (list, "[--cpu-bind=none]"),
    "additional_parameters": (dict, "{reservation: NAME}"),
}
MAX_ARRAY_SIZE = 1000  # SLURM's default limit
MAX_REQUEUES = 100
POLL_INTERVAL_SECONDS = 10

# A comma that is followed by a key and is not inside a list or mapping, as it is in setup=[export A=1,B=2].
_PARAMETER_SEPARATOR = re.compile(r",\s*(?=[\w-]+=)(?![^\[{]*[\]}])")


class ArrayTask:
    """The callable that submitit runs for one element of the job array."""

    def __init__(self, groups: Sequence[JobGroup], stream_count: int) -> None:
        self.groups = groups
        self.stream_count = stream_count

    def __call__(self) -> Failures:
        return train_groups(self.groups, self.stream_count if torch.cuda.is_available() else 1, DistributedContext())

    def checkpoint(self) -> Any:
        """Requeue the task unchanged, since its runs resume. submitit calls this on preemption or timeout."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def parse_slurm_parameters(text: str) -> dict[str, Any]:
    """Parse the argument of `--slurm`, such as `partition=a,b,time=60`. Only a comma before a key ends a value.

    Values remain strings unless submitit interprets them, so an account `0123` or a constraint `[a|b]` reaches SLURM
    unchanged. A key may contain hyphens, as for `sbatch`. The value `null` removes a default.
    """
    if not text.strip():
        return {}
    parameters = {}
    for token in _PARAMETER_SEPARATOR.split(text.strip()):
        key, _, value = token.partition("=")
        if not (re.fullmatch(r"[\w-]+", key) and value and value.isprintable()):
            raise UserError(f"--slurm expects key=value pairs, as in partition=gpu,time=90, got {token!r}.")
        key = key.lstrip("-").replace("-", "_")
        parameters[key] = None if value == "null" else _parse_value(key, value)
    return parameters


def _parse_value(key: str, text: str) -> Any:
    if key in INTEGER_PARAMETERS:
        if not text.isdecimal():
            expected = "time as an integer number of minutes, as in time=90" if key == "time" else f"an integer {key}"
            raise UserError(f"--slurm expects {expected}, got {text}.")
        return int(text)
    if key in BOOLEAN_PARAMETERS:
        value = parse_yaml(text, f"{key}={text}")
        if isinstance(value, bool):
            return value
    if key in COLLECTION_PARAMETERS:
        expected_type, example = COLLECTION_PARAMETERS[key]
        value = parse_yaml(text, f"{key}={text}")
        if not isinstance(value, expected_type):
            raise UserError(f"--slurm expects {key} in the form {key}={example}, got {text}.")
        return value
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text


def train_on_slurm(groups: Sequence[JobGroup], stream_count: int, parameters: Mapping[str, Any]) -> Failures:
    """Submit the jobs that are not queued yet, and wait for all. `parameters` are those of submitit's SlurmExecutor.

    The result has an error for every job, so the caller must ignore the entries of finished runs.
    """
    try:
        import submitit
    except ImportError as error:
        raise UserError("--slurm requires submitit. Install it with: pip install submitit") from error
    if not groups:
        return {}
    first_job = groups[0][0]
    root = first_job.prefix_directory.parents[1] if first_job.prefix_directory else first_job.directory
    log_directory = root / ".slurm"

    task_ids = _find_queued_runs(groups, log_directory)
    if task_ids:
        console.log(f"{len(task_ids):,} of these runs are in SLURM's queue already.")
    new_groups = [[job for job in group if job.directory not in task_ids] for group in groups]
    new_groups = [group for group in new_groups if group]
    if new_groups:
        task_ids |= _submit_array(new_groups, stream_count, parameters, log_directory)

    tasks = {task_id: submitit.SlurmJob[Failures](log_directory, task_id) for task_id in task_ids.values()}
    array_ids = " ".join(sorted({task_id.partition("_")[0] for task_id in tasks}))
    console.log(
        f"Waiting for SLURM, with logs in {log_directory}.\n"
        f"Ctrl-C only stops waiting. To cancel the jobs, run: scancel {array_ids}"
    )
    _wait_for_tasks(tasks)

    failures: Failures = {}
    for task in tasks.values():
        if task.paths.result_pickle.exists():
            with suppress(RuntimeError):  # the task itself crashed, and its log has the traceback
                failures |= task.result()
    for directory, task_id in task_ids.items():
        default_error = TrainingError(f"SLURM job {task_id} ended early. Its logs are in {log_directory}.")
        failures.setdefault(directory, default_error)
    return {directory: failures[directory] for directory in task_ids}


def _find_queued_runs(groups: Sequence[JobGroup], log_directory: Path) -> dict[Path, str]:
    """Return the task ID of each run that an earlier command submitted and that is still in the queue."""
    directories = {str(job.directory.resolve()): job.directory for group in groups for job in group}
    task_ids: dict[Path, str] = {}
    for task_id in _list_queued_task_ids():
        manifest_path = log_directory / f"{task_id}.json"
        if manifest_path.exists():
            paths = json.loads(manifest_path.read_bytes())
            task_ids |= {directories[path]: task_id for path in paths if path in directories}
    return task_ids


def _submit_array(
    groups: Sequence[JobGroup], stream_count: int, parameters: Mapping[str, Any], log_directory: Path
) -> dict[Path, str]:
    """Submit `groups` as one job array, and return the task ID of each run directory."""
    import submitit

    if (PACKAGE_ROOT / "longtail.py").exists():  # the tasks must import this checkout, even if it is not installed
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGE_ROOT), os.environ.get("PYTHONPATH")]))
    needs_gpu = any(group[0].config.runtime.device != "cpu" for group in groups)
    parameters = _apply_default_parameters(parameters, needs_gpu)
    if not GPU_PARAMETERS & parameters.keys():
        stream_count = 1
    task_count = min(math.ceil(len(groups) / stream_count), MAX_ARRAY_SIZE)
    tasks = [ArrayTask(groups[index::task_count], stream_count) for index in range(task_count)]
    try:
        executor = submitit.SlurmExecutor(log_directory, max_num_timeout=MAX_REQUEUES)
        executor.update_parameters(**parameters)
        submissions = executor.submit_array(tasks)
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        raise UserError(f"Submitting to SLURM failed: {_format_submitit_error(error)}") from error
    console.log(f"Submitted {task_count:,} {'task' if task_count == 1 else 'tasks'}.")

    task_ids: dict[Path, str] = {}
    for task, submission in zip(tasks, submissions, strict=True):
        directories = [job.directory for group in task.groups for job in group]
        # This manifest lets a repeated command find the runs that are queued, so that none is submitted twice.
        manifest = json.dumps([str(directory.resolve()) for directory in directories])
        (log_directory / f"{submission.job_id}.json").write_text(manifest)
        task_ids |= dict.fromkeys(directories, submission.job_id)
    return task_ids


def _apply_default_parameters(user_parameters: Mapping[str, Any], needs_gpu: bool) -> dict[str, Any]:
    parameters = {**DEFAULT_PARAMETERS, **user_parameters}
    if needs_gpu and not GPU_PARAMETERS & parameters.keys():
        parameters["gpus_per_node"] = 1
    if parameters.get("gpus_per_node", "") in ("0", None):
        del parameters["gpus_per_node"]
    if parameters.get("exclusive") is False:  # sbatch does not accept --exclusive=False
        del parameters["exclusive"]
    # A cluster with JobRequeue=0 only requeues the jobs that request it.
    parameters["additional_parameters"] = {"requeue": True, **(user_parameters.get("additional_parameters") or {})}
    return parameters


def _format_submitit_error(error: Exception) -> str:
    """Format the error on one line. For an unknown parameter, submitit lists each valid one with its default."""
    message = re.sub(r" \(default: .*\)", ",", str(error)).replace("\n  -", "")
    return " ".join(message.split()).rstrip(",")


def _wait_for_tasks(tasks: Mapping[str, Any]) -> None:
    """Wait until every task has written its result or left the queue.

    submitit can wait too, but on a cluster without accounting it never detects a cancelled task.
    """
    while pending_ids := {task_id for task_id, task in tasks.items() if not task.paths.result_pickle.exists()}:
        with suppress(UserError):  # a busy controller may fail to respond
            if not pending_ids & _list_queued_task_ids():
                return
        sleep(POLL_INTERVAL_SECONDS)


def _list_queued_task_ids() -> set[str]:
    """Return the IDs of the user's pending and running tasks."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    try:
        return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    except FileNotFoundError as error:
        raise UserError("squeue is not on PATH. Use --slurm on the login node of a cluster.") from error
    except subprocess.CalledProcessError as error:
        raise UserError(f"squeue failed: {error.stderr.strip()}") from error
