"""The JSON header of a checkpoint, which is read without its tensors and without torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ..utils.errors import UserError
from .legacy import upgrade_digests
from .run_directory import FORMAT_VERSION, convert_read_errors

RECOVERY_HINT = "Delete it to restart the run from epoch 1."


def encode_header(
    config: dict[str, Any] | None, origin: Mapping[str, Any], rows: list[dict[str, Any]], seconds: list[float]
) -> dict[str, str]:
    """Return the safetensors metadata of a checkpoint. `rows` and `seconds` have one entry per trained epoch."""
    header = {"format": FORMAT_VERSION, "config": config, "origin": origin, "rows": rows, "seconds": seconds}
    return {"longtail": json.dumps(header)}


def read_header(path: Path) -> dict[str, Any]:
    with convert_read_errors(path, RECOVERY_HINT), safe_open(path, "np") as file:
        header = json.loads(file.metadata()["longtail"])
        if header["format"] > FORMAT_VERSION:
            raise UserError(f"{path} has format {header['format']}, from a later longtail. Upgrade to resume it.")
        header["origin"]["digests"] = upgrade_digests(header["origin"]["digests"], header["config"] or {})
        return {key: header[key] for key in ("format", "config", "origin", "rows", "seconds")}
