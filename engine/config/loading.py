"""Loading and merging of settings: a file overrides its `base`, and grid cells and `key=value` override the file."""

import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeGuard

from ...utils.errors import UserError, prefix_errors
from ...utils.files import PACKAGE_ROOT, expand_user
from ...utils.text import format_suggestion
from .options import match_choice
from .registry import get_option_keys
from .schema import DEFAULT_NAMES, FIXED_SECTIONS, SECTIONS
from .yaml_io import parse_yaml, read_yaml

MAX_BASE_FILES = 100
PARENT_KEYS = (("model", "init_from"), ("method", "teacher"))
# On the command line, these keys take a path or a column name, which may contain `#` or look like a number.
STRING_KEY_SUFFIXES = (
    ".root",
    "data.images",
    "data.val",
    "data.test",
    "data.exclude",
    "_column",
    ".init_from",
    ".teacher",
)

Layer = dict[str, Any]  # the settings of one file, grid entry or command line, nested by section


def find_config(name: str, directory: Path = Path()) -> Path:
    """Find a config file in `directory`, or else among the configs that ship with longtail."""
    path = expand_user(name.replace("\\", "/"))
    local_path = directory / path
    for candidate in (local_path, PACKAGE_ROOT / path, PACKAGE_ROOT / "configs" / path):
        if candidate.exists() and not candidate.is_dir():
            return candidate
    if local_path.is_dir():
        raise UserError(f"{local_path} is a directory, but a config must be a YAML file.")
    sibling_paths = [path.parent / file.name for file in local_path.parent.glob("*.y*ml")]
    shipped_paths = [file.relative_to(PACKAGE_ROOT) for file in PACKAGE_ROOT.glob("configs/**/*.yaml")]
    hint = format_suggestion(str(path), map(str, sibling_paths + shipped_paths))
    hint = hint or f" The configs that ship with longtail are in {PACKAGE_ROOT / 'configs'}."
    raise UserError(f"Config file {local_path} does not exist.{hint}")


def is_config_file(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value.lower().endswith((".yaml", ".yml"))


def expand_base_configs(
    settings: Mapping[str, Any], directory: Path, location: str, include_chain: tuple[Path, ...] = ()
) -> list[tuple[Layer, Path]]:
    """Return the layers of the `base` files of `settings`, recursively, followed by the layer of `settings` itself.

    Each layer is paired with the directory that its paths are relative to. `location` identifies `settings` in error
    messages. `include_chain` holds the resolved paths of the files that lead here, ending with the file of `settings`.
    """
    if include_chain and not settings:
        raise UserError(f"{location} is empty. A config needs at least one setting, such as `data: cifar10`.")
    local_settings = {key.lower(): value for key, value in settings.items() if not key.lower().startswith("x-")}
    base_names = local_settings.pop("base", None) or []
    if not isinstance(base_names, list):
        base_names = [base_names]
    with prefix_errors(location):
        layer = nest_dotted_keys(local_settings)
        _resolve_parent_paths(layer, directory)
        base_paths = [find_config(str(name), directory) for name in base_names]

    layers: list[tuple[Layer, Path]] = []
    for path in base_paths:
        if path.resolve() in include_chain:
            cycle = " -> ".join(file.name for file in (*include_chain, path))
            raise UserError(f"The `base` keys form a cycle: {cycle}. Remove one of them.")
        if len(include_chain) + len(layers) >= MAX_BASE_FILES:
            raise UserError(
                f"{location}: `base` includes more than {MAX_BASE_FILES} files, counting repeats. Merge some of them."
            )
        layers += expand_base_configs(read_yaml(path), path.parent, str(path), (*include_chain, path.resolve()))
    return [*layers, (layer, directory)]


def parse_overrides(tokens: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` tokens into a dict. The last value of a repeated key takes precedence."""
    overrides = {}
    for token in tokens:
        key, separator, text = token.partition("=")
        if not (key and separator and text):
            raise UserError(f"{token!r} should be key=value with no spaces, as in optim.epochs=20.")
        is_list = text.startswith("[") and text.endswith("]")
        is_string = key.lower().endswith(STRING_KEY_SUFFIXES) and text != "null" and not is_list
        overrides[key] = text if is_string else parse_yaml(text, token)
        if key.lower() in SECTIONS and overrides[key] is None:
            raise UserError(f"{token} has no effect. Set a key of the section, or its name, as in mix=none.")
    return overrides


def nest_dotted_keys(settings: Mapping[str, Any]) -> Layer:
    """Group dotted keys by section, in lower case. `loss: ldam` is short for `loss: {name: ldam}`."""
    layer: Layer = {}
    for dotted_key, value in settings.items():
        raw_section, _, subkey = dotted_key.partition(".")
        section = _match_section(raw_section)
        if subkey:
            value = {subkey: value}
        elif (section in DEFAULT_NAMES or section == "optim") and isinstance(value, str):
            value = {"name": value}
        if section == "seed" or (section == "grid" and value is None):
            layer[section] = value
            continue
        if not isinstance(value, dict | None):
            raise UserError(f"{section} is {reprlib.repr(value)}, but it should be a mapping of `key: value` pairs.")
        layer[section] = layer.get(section) or {}
        for raw_key, item in (value or {}).items():
            key = raw_key.strip().lower()
            if section in FIXED_SECTIONS:
                match_choice(key, FIXED_SECTIONS[section].model_fields, f"{section} key")
            if key in layer[section]:
                raise UserError(f"Duplicate key {section}.{key}. Remove one of the two.")
            layer[section][key] = item
    return layer


def merge_layers(layers: Iterable[Layer]) -> Layer:
    """Merge layers; later ones take precedence. Changing a section's `name` drops the options that no longer apply."""
    merged: Layer = {}
    for layer in layers:
        for section, overrides in layer.items():
            if section not in SECTIONS:
                merged[section] = overrides
                continue
            inherited = merged.get(section, {})
            if "name" in overrides and section in DEFAULT_NAMES and inherited.keys() - {"name"}:
                inherited = _drop_stale_options(section, inherited, overrides["name"])
            merged[section] = inherited | overrides
    return merged


def _resolve_parent_paths(layer: Layer, directory: Path) -> None:
    """Make the paths of parent configs absolute, in place. As for `base`, `directory` is searched first."""
    for section, key in PARENT_KEYS:
        name = layer.get(section, {}).get(key)
        if is_config_file(name):
            search_directory = directory if (directory / name).exists() else Path()
            layer[section][key] = str(find_config(name, search_directory).absolute())


def _drop_stale_options(section: str, values: dict[str, Any], new_name: object) -> dict[str, Any]:
    """Drop the keys that the section's current name accepts and `new_name` does not.

    A misspelled key belongs to neither name, so it remains and is reported by the resolver.
    """
    # A `schedule.start` without a `schedule.name` is treated as an option of the deferred schedules.
    old_name = values.get("name", "drw" if section == "schedule" else DEFAULT_NAMES[section])
    if new_name == old_name:
        return values
    new_keys = set(get_option_keys(section, new_name))
    stale_keys = set(get_option_keys(section, old_name)) - new_keys
    return {key: value for key, value in values.items() if key not in stale_keys}


def _match_section(raw_key: str) -> str:
    """Return the canonical name of a top-level key, or raise UserError."""
    key = raw_key.strip().lower()
    if key == "base":
        raise UserError("`base` is only valid at the top level of a config file, or in a row or column of its grid.")
    qualified_keys = [f"{section}.{key}" for section, schema in FIXED_SECTIONS.items() if key in schema.model_fields]
    if qualified_keys:
        raise UserError(f"Unknown key {raw_key!r}. Did you mean {' or '.join(qualified_keys)}?")
    return match_choice(raw_key, ("base", "seed", *SECTIONS, "grid"), "key")
