"""Identifies the code that determines a run's numbers.

The identity is `NUMERICS_VERSION` plus the hash of each source file and registry entry that the run depends on and that
differs from the shipped one in code_manifest.json. A run depends on the training path, on the components that its
config selects, and on everything that these import. Whole files are hashed, which errs toward "changed".
"""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from ...datasets import SOURCES
from ...datasets.augment import AUGMENTATIONS
from ...datasets.mixing import MIXES
from ...losses import LOSSES
from ...methods import METHODS
from ...models import MODELS, Backbone
from ...utils.files import PACKAGE_ROOT
from ..config.schema import Config
from .source_files import SourceFile, find_source_path, hash_bytes, parse_source, read_source, snapshot_loaded_sources

# Increment this when a change to the shipped code changes the numbers of a run. The golden-loss tests detect that.
NUMERICS_VERSION = 1

MANIFEST_PATH = Path(__file__).with_name("code_manifest.json")  # written by scripts/update_code_manifest.py
TRAINING_PATH_ROOT = "longtail.engine.runs.runner"

# The resolved config and the data digest cover the effect of these modules, or they change no number.
_IGNORED_PREFIXES = tuple(
    f"longtail.{name}"
    for name in (
        *("utils.console", "utils.errors", "utils.plotting", "utils.text", "storage", "metrics.confusion"),
        *("datasets.custom", "datasets.download", "datasets.splitting", "engine.config", "engine.runs"),
    )
)
_NEVER_IGNORED = (TRAINING_PATH_ROOT, "longtail.engine.config.rebalancing", "longtail.engine.config.schema")
_MAX_OBJECT_DEPTH = 24

snapshot_loaded_sources()


def compute_code_digest(config: Config) -> str:
    """Return `v1` for the shipped code of `NUMERICS_VERSION` 1, and `v1-HASH` if the run depends on edited code."""
    return format_code_digest(find_code_edits(config))


def format_code_digest(edits: Mapping[str, str]) -> str:
    suffix = "-" + hash_bytes(json.dumps(edits, sort_keys=True).encode()) if edits else ""
    return f"v{NUMERICS_VERSION}{suffix}"


def find_code_edits(config: Config) -> dict[str, str]:
    """Return the hash of each edited or added file and registry entry that `config` and its parents depend on."""
    entries = _get_model_entry(config) | {f"LOSSES[{config.loss.name}]": LOSSES[config.loss.name]}
    entries |= {f"METHODS[{method.name}]": METHODS[method.name] for method in config.methods}
    if config.mix.name in MIXES:
        entries[f"MIXES[{config.mix.name}]"] = MIXES[config.mix.name]
    if SOURCES[config.data.name].statistics:  # the data digest covers a source's images, but not its mean and std
        entries[f"SOURCES[{config.data.name}]"] = SOURCES[config.data.name]
    augmentation_names = AUGMENTATIONS if _uses_augmentation_registry(entries.values()) else [config.data.augment]
    entries |= {f"AUGMENTATIONS[{name}]": AUGMENTATIONS[name] for name in augmentation_names}

    edits = _find_edits(entries, [TRAINING_PATH_ROOT])
    for parent in config.parents:
        if parent.config:
            edits |= find_code_edits(parent.config)
    return edits


def find_model_edits(config: Config, include_training_path: bool = False) -> dict[str, str]:
    """Like `find_code_edits`, for the model of `config` alone."""
    return _find_edits(_get_model_entry(config), [TRAINING_PATH_ROOT] if include_training_path else [])


def build_manifest() -> dict[str, dict[str, Any]]:
    """Return the content of code_manifest.json for the current source files and registries."""
    registries: dict[str, Mapping[str, Any]] = {
        "MODELS": {**MODELS, "*": Backbone},
        "LOSSES": LOSSES,
        "METHODS": METHODS,
        "MIXES": MIXES,
        "AUGMENTATIONS": AUGMENTATIONS,
        "SOURCES": {name: source for name, source in SOURCES.items() if source.statistics},
    }
    fingerprints = {
        f"{registry_name}[{name}]": Fingerprint(entry)
        for registry_name, registry in registries.items()
        for name, entry in registry.items()
    }
    roots = [TRAINING_PATH_ROOT, *(name for fingerprint in fingerprints.values() for name in fingerprint.modules)]
    return {
        "modules": dict(sorted(_collect_source_files(roots, cached_files={}).items())),
        "entries": {key: fingerprint.hash for key, fingerprint in fingerprints.items()},
    }


class Fingerprint:
    """The hash of a registry entry, such as `partial(CifarResNet, 32)`, and the modules that define its parts.

    A top-level class or function is represented by its name, since its file is hashed. Any other, such as a lambda or
    a class from a notebook cell, is represented by its bytecode and the values that it refers to.
    """

    def __init__(self, entry: Any) -> None:
        self.modules: set[str] = set()
        self.is_interactive = False  # whether a part has no source file, and may be redefined at any time
        self._ancestors: list[int] = []
        self.hash = hash_bytes(repr(self._describe(entry)).encode())

    def _describe(self, value: Any) -> Any:
        if id(value) in self._ancestors or len(self._ancestors) > _MAX_OBJECT_DEPTH:
            return "..."
        self._ancestors.append(id(value))
        description = [self._describe(part) for part in parts] if (parts := self._split(value)) else repr(value)
        self._ancestors.pop()
        return description

    def _split(self, value: Any) -> list[Any]:
        """Return the values that `value` consists of, or [] if its `repr` identifies it."""
        match value:
            case None | str() | bytes() | int() | float() | range() | PurePath() | Enum() | torch.dtype():
                return []
            case np.ndarray() | np.generic() | torch.Tensor():
                return [repr(value.tolist())]
            case list() | tuple():
                return list(value)
            case dict():
                return list(value.items())
            case set() | frozenset():
                return sorted(value, key=repr)
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [value.fget]
            case staticmethod() | classmethod():
                return [value.__func__]
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names]
            case ModuleType():
                self.modules.add(value.__name__)
                return [value.__name__]
            case _ if isinstance(getattr(value, "__qualname__", None), str):
                return self._split_definition(value)
        return [type(value), getattr(value, "__dict__", None)]

    def _split_definition(self, definition: Any) -> list[Any]:
        module_name, name = getattr(definition, "__module__", None) or "builtins", definition.__qualname__
        self.modules.add(module_name)
        is_interactive = module_name == "__main__" and not find_source_path(module_name)
        self.is_interactive |= is_interactive
        if is_interactive or ("<" in name and find_source_path(module_name)):
            if isinstance(definition, type):
                members = {key: item for key, item in vars(definition).items() if key[:2] != "__" or callable(item)}
                return [definition.__bases__, members]
            if isinstance(definition, FunctionType):
                closure = [cell.cell_contents for cell in definition.__closure__ or ()]
                used_globals = [definition.__globals__.get(key) for key in _iter_used_names(definition.__code__)]
                return [definition.__code__, definition.__defaults__, definition.__kwdefaults__, closure, used_globals]
        return [f"{module_name}.{name}"]


def _iter_used_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_used_names(constant)


# Each entry is stored too, so that its id is not reused.
_fingerprints: dict[int, tuple[Any, Fingerprint]] = {}


def _get_fingerprint(entry: Any) -> Fingerprint:
    if id(entry) not in _fingerprints or _fingerprints[id(entry)][1].is_interactive:
        _fingerprints[id(entry)] = entry, Fingerprint(entry)
    return _fingerprints[id(entry)][1]


def _get_model_entry(config: Config) -> dict[str, Any]:
    name = config.model.name
    return {f"MODELS[{name}]": MODELS[name]} if name in MODELS else {"MODELS[*]": Backbone}


def _uses_augmentation_registry(entries: Iterable[Any]) -> bool:
    """Return whether a component imports the augmentations, in which case it may look up any of them."""
    roots = [name for entry in entries for name in _get_fingerprint(entry).modules]
    return "longtail.datasets.augment" in _collect_source_files(roots, _load_shipped_files())


def _find_edits(entries: Mapping[str, Any], root_modules: list[str]) -> dict[str, str]:
    fingerprints = {key: _get_fingerprint(entry) for key, entry in entries.items()}
    roots = root_modules + [name for fingerprint in fingerprints.values() for name in fingerprint.modules]
    shipped_files, shipped_entries = _load_shipped_files(), _load_manifest()["entries"]
    edits = {
        _get_display_path(name): file.code_hash
        for name, file in _collect_source_files(roots, shipped_files).items()
        if name not in shipped_files or file.code_hash != shipped_files[name].code_hash
    }
    edits |= {key: value.hash for key, value in fingerprints.items() if value.hash != shipped_entries.get(key)}
    return dict(sorted(edits.items()))


def _collect_source_files(roots: Iterable[str], cached_files: Mapping[str, SourceFile]) -> dict[str, SourceFile]:
    """Return the modules `roots` and their transitive imports. A file is parsed only if `cached_files` lacks it."""
    files: dict[str, SourceFile] = {}
    pending = list(roots)
    while pending:
        name = pending.pop()
        is_ignored = name.startswith(_IGNORED_PREFIXES) and name not in _NEVER_IGNORED
        if name in files or is_ignored or (path := find_source_path(name)) is None:
            continue
        source = read_source(name, path)
        if name in cached_files and cached_files[name].bytes_hash == hash_bytes(source):
            files[name] = cached_files[name]
        else:
            files[name] = parse_source(source, name if path.name == "__init__.py" else name.rpartition(".")[0])
        pending += files[name].imports
    return files


def _get_display_path(module_name: str) -> str:
    """Return the module's path relative to the checkout or to its import root, which is the same on every machine."""
    path = find_source_path(module_name)
    assert path is not None
    if module_name.startswith("longtail."):
        return path.relative_to(PACKAGE_ROOT).as_posix()
    return "/".join(path.parts[-(module_name.count(".") + 1 + (path.name == "__init__.py")) :])


@functools.cache
def _load_manifest() -> dict[str, dict[str, Any]]:
    return json.loads(MANIFEST_PATH.read_bytes())


@functools.cache
def _load_shipped_files() -> dict[str, SourceFile]:
    return {name: SourceFile(*fields) for name, fields in _load_manifest()["modules"].items()}
