"""Detects refits whose run has since been retrained in the same directory."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..utils.errors import UserError
from ..utils.files import hash_file
from .result import read_result
from .run_directory import RESULT_FILE, WEIGHTS_FILE

FEATURES_FILE = "features.safetensors"

# A refit's result is initialised as a copy of its run's, and leaves these keys unchanged.
_INHERITED_KEYS = ("format", "config", "digests")


def hash_weights(run_directory: Path) -> str:
    return hash_file(run_directory / WEIGHTS_FILE)


def read_features_metadata(refit_root: Path) -> dict[str, str]:
    """Return the metadata of RUN/refit/features.safetensors, or {} if the file is missing or corrupt."""
    with suppress(OSError, SafetensorError), safe_open(refit_root / FEATURES_FILE, "numpy") as file:
        return file.metadata() or {}
    return {}


def is_refit_outdated(directory: Path, result: Mapping[str, Any]) -> bool:
    """Return whether the refit in RUN/refit/METHOD, whose result.json is `result`, was fitted to other weights."""
    refit_root = directory.resolve().parent
    run_directory = refit_root.parent
    has_weights = (run_directory / WEIGHTS_FILE).exists()
    if has_weights and (expected_hash := result["refit"].get("weights")):
        return expected_hash != hash_weights(run_directory)
    # Without a recorded hash, the cached features and the inherited keys are the remaining evidence.
    if has_weights and read_features_metadata(refit_root).get("weights") not in (None, hash_weights(run_directory)):
        return True
    if not (run_directory / RESULT_FILE).exists():
        return False
    run_result = read_result(run_directory)
    return any(result.get(key) != run_result.get(key) for key in _INHERITED_KEYS)


def validate_refit(directory: Path, result: Mapping[str, Any]) -> None:
    if is_refit_outdated(directory, result):
        raise UserError(
            f"{directory} was fitted to other weights than its run has now, so the run has been trained again. "
            f"Run the refit {result['refit']['method']} again."
        )
