"""Keeps the paths of private data out of a report, which is often shared.

A setting that is such a path, or is derived from one, is replaced with an alias before any label is built. The name of
a run directory counts as derived, because it starts with the name of `data.root`.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from ...datasets import SOURCES
from ...engine.config.experiment_id import HASH_LENGTH
from ...engine.config.grid import format_value
from .experiments import Experiment, Settings
from .grids import Placement
from .row_labels import ALIAS_PREFIX, format_dataset_name, is_default

_PATH_KEYS = ("data.images", "data.val", "data.test", "data.exclude", "model.init_from")
_EXPERIMENT_NAME = re.compile(rf"([\w.]+)-[\w.-]*\b[0-9a-f]{{{HASH_LENGTH}}}\b")  # captures the name of the data


def redact_experiment(experiment: Experiment) -> Experiment:
    return replace(experiment, settings=experiment.settings | _create_aliases(experiment.settings))


def redact_placement(placement: Placement) -> Placement:
    """Replace the paths in the settings and the sweep point, and those that overrides added to the names."""
    aliases = _create_aliases(placement.settings)
    if not aliases:
        return placement
    settings = placement.settings | aliases
    # An override is appended as in `Name (key=value key=value)`, and its value may contain spaces and parentheses.
    alias_keys, all_keys = ("|".join(map(re.escape, keys)) for keys in (aliases, settings))
    override_pattern = re.compile(rf"\b({alias_keys})=.*?(?= (?:{all_keys})=|\)$)", re.DOTALL)
    row, column = (
        name and override_pattern.sub(lambda match: f"{match[1]}={aliases[match[1]]}", name)
        for name in (placement.row, placement.column)
    )
    if column and column != placement.column_in_file and "data.root" in aliases:
        # If an override replaces the data of a column, the grid renames it after `data.root`.
        imbalance_suffix = rf"(-{settings['data.imbalance']}[\d.e+]+)?"
        if re.fullmatch(re.escape(Path(placement.settings["data.root"]).stem) + imbalance_suffix, column):
            column = format_dataset_name(settings)
    point = {key: aliases.get(key, value) for key, value in placement.point.items()}
    return placement.model_copy(update={"settings": settings, "row": row, "column": column, "point": point})


def describe_aliases(experiments: Iterable[Experiment]) -> list[str]:
    """Return the meaning of each alias in the report of the unredacted `experiments`, for the terminal."""
    descriptions = (
        f"In the report, {alias.removeprefix(ALIAS_PREFIX)} stands for {key}={format_value(experiment.settings[key])}"
        for experiment in experiments
        for key, alias in _create_aliases(experiment.settings).items()
    )
    return list(dict.fromkeys(descriptions))


def partition_messages(messages: Iterable[str], experiments: Iterable[Experiment]) -> tuple[list[str], list[str]]:
    """Split `messages` into those that a report may list, and those that may contain a private path.

    The former are about runs on public data, in a report without private data.
    """
    has_private_data = not all(_is_public_source(experiment.settings["data.name"]) for experiment in experiments)
    public_messages: list[str] = []
    private_messages: list[str] = []
    for message in dict.fromkeys(messages):
        is_public = (
            not has_private_data and _EXPERIMENT_NAME.search(message) and not _contains_private_run_name(message)
        )
        (public_messages if is_public else private_messages).append(message)
    return public_messages, private_messages


def _create_aliases(settings: Settings) -> dict[str, str]:
    """Return the alias of each private setting by key. It depends only on the value, so it is stable across reports."""
    has_private_data = not _is_public_source(settings["data.name"])
    return {
        key: ALIAS_PREFIX + hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
        for key, value in settings.items()
        if _contains_private_run_name(value) or (has_private_data and _is_path(key, value))
    }


def _contains_private_run_name(value: Any) -> bool:
    return isinstance(value, str) and not all(map(_is_public_source, _EXPERIMENT_NAME.findall(value)))


def _is_path(key: str, value: Any) -> bool:
    if key in _PATH_KEYS:
        return bool(value) and not is_default(key, value)
    if key == "data.root":
        return True
    if not isinstance(value, str) or key == "model.name":  # a model's name may have a slash without being a path
        return False
    return len(PureWindowsPath(value).parts) > 1 or bool(_EXPERIMENT_NAME.search(value))  # such as a teacher


def _is_public_source(name: str) -> bool:
    return name in SOURCES and SOURCES[name].public
