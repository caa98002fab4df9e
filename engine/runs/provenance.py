"""What a run was trained from: the digests of its code, data and parents, and its environment."""

import functools
import json
import platform
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch

from ...models import find_weights_file
from ...storage.legacy import get_compatibility, upgrade_digests
from ...storage.result import RunResult
from ...storage.run_directory import ACCEPTED_FILE, RESULT_FILE, convert_read_errors
from ...utils.errors import convert_to_user_error
from ...utils.files import PACKAGE_ROOT, hash_file, write_atomically
from ..config.resolver import resolve_config
from ..config.schema import Config, Parent
from ..training.data_setup import is_input_adapted
from ..training.device import DeviceContext, get_hardware_name
from ..training.feature_cache import FeatureCache
from ..training.network import Network
from .code_identity import compute_code_digest, find_code_edits, find_model_edits, format_code_digest

Digests = Mapping[str, str]

EDIT_PREFIX = "code:"  # of the digest of one edited file or registry entry, as in "code:losses/ldam.py"


class Origin(TypedDict):
    """What determines a run's numbers besides its config. Runs share epochs only if their origins are equal."""

    digests: dict[str, str]
    device: str
    precision: str
    acceleration: list[str]
    processes: int


class CodeVersion(NamedTuple):
    digest: str  # seeds are averaged only if this is equal
    reused: bool  # whether --reuse has accepted a change of the run's code or data


def get_origin(
    config: Config, data_digests: Digests, device_context: DeviceContext, techniques: Iterable[str], process_count: int
) -> Origin:
    return Origin(
        digests=compute_digests(config, data_digests),
        device=device_context.device.type,
        precision=device_context.precision,
        acceleration=list(techniques),
        processes=process_count,
    )


def compute_digests(config: Config, data_digests: Digests) -> dict[str, str]:
    """Return the digests of the data, the code and the parents' weights. An unfinished parent has none."""
    digests = dict(data_digests)
    digests["code"] = compute_code_digest(config)
    digests |= {EDIT_PREFIX + name: digest for name, digest in find_code_edits(config).items()}
    for name, parent in get_named_parents(config).items():
        if parent.config is None or (parent.directory / RESULT_FILE).exists():
            with convert_to_user_error():
                digests[name] = hash_file(find_weights_file(parent.directory))[:16]
    return digests


def get_named_parents(config: Config) -> dict[str, Parent]:
    """Return the run's parents, keyed by the names of their digests."""
    teachers = {f"teacher {number}": teacher for number, teacher in enumerate(config.teachers, 1)}
    return ({"initial weights": config.initial_weights} if config.initial_weights else {}) | teachers


def find_changed_digests(directory: Path, config: Mapping[str, Any], stored: Digests, current: Digests) -> list[str]:
    """Return the keys that differ between `stored` and `current`, or [] if --reuse has accepted `current`.

    `config` is the stored run's. The keys of edited files are included, also of those that only `stored` has.
    """
    changed_keys: list[str] = []
    for known in _list_known_digests(directory, config, stored):
        # A digest that the run did not record cannot be compared.
        changed_keys = [key for key in current if key in known and current[key] != known[key]]
        if not changed_keys:
            return []
        edit_keys = sorted(key for key in current.keys() ^ known.keys() if key.startswith(EDIT_PREFIX))
        changed_keys += edit_keys
    return changed_keys


def get_code_version(directory: Path, result: RunResult) -> CodeVersion:
    known_digests = _list_known_digests(directory, result.config, result.digests)
    digest = known_digests[-1]["code"]
    if not get_compatibility(directory).adapts_input and is_input_adapted(resolve_config(result.config)):
        digest += "-native-input"  # a new seed of this config gets another input
    return CodeVersion(digest, reused=len(known_digests) > 1)


def find_model_changes(directory: Path, result: RunResult, config: Config) -> list[str]:
    """Return the model's files and registry entry that differ from those that the run is known to have used."""
    known = _list_known_digests(directory, result.config, result.digests)[-1]
    if not known["code"].startswith("v"):  # edited code of an earlier release, whose files are unknown
        return []
    return [name for name, digest in find_model_edits(config).items() if known.get(EDIT_PREFIX + name) != digest]


def accept_digests(directory: Path, digests: Digests) -> None:
    """Record that the run counts as trained from `digests`. Any further change is rejected again."""
    write_atomically(directory / ACCEPTED_FILE, json.dumps([*_read_accepted_digests(directory), digests]).encode())


def _list_known_digests(directory: Path, config: Mapping[str, Any], stored: Digests) -> list[dict[str, str]]:
    """Return the digests that the run was trained with, followed by those that --reuse has accepted."""
    return [upgrade_digests(digests, config) for digests in (stored, *_read_accepted_digests(directory))]


def _read_accepted_digests(directory: Path) -> list[Digests]:
    if not (path := directory / ACCEPTED_FILE).exists():
        return []
    with convert_read_errors(path, "Delete it, and pass --reuse again."):
        return [dict(digests) for digests in json.loads(path.read_bytes())]


def describe_environment(
    device_context: DeviceContext, techniques: Iterable[str], process_count: int
) -> dict[str, Any]:
    """Return the `environment` entry of result.json."""
    device = device_context.device
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
    return {
        "device": device.type,
        "hardware": get_hardware_name(device),
        "precision": device_context.precision,
        "acceleration": list(techniques),
        "processes": process_count,
        "peak_gpu_bytes": torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None,
        "versions": versions | ({"cuda": torch.version.cuda} if device.type == "cuda" else {}),
        "commit": get_git_commit(),
    }


@functools.cache
def get_git_commit() -> str | None:
    """Return the checkout's commit, with `-dirty` if it has uncommitted changes. Return None for an installed copy."""
    if not (PACKAGE_ROOT / ".git").exists():
        return None
    # `git describe --dirty` would lock the index, which could make a concurrent `git commit` fail.
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, cwd=PACKAGE_ROOT, capture_output=True, check=True).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError):
        return None
    is_dirty = any(not line.startswith(b"#") for line in lines)
    return lines[0].split()[-1].decode()[:12] + ("-dirty" if is_dirty else "")


def create_feature_cache(config: Config, network: Network) -> FeatureCache:
    """Create a cache whose keys cover the model's options, its code and that of the training path."""
    code_digest = format_code_digest(find_model_edits(config, include_training_path=True))
    return FeatureCache(network, repr((config.model, code_digest)))
