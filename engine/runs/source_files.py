"""Hashes Python source files and finds the files that they import. Installed libraries are never followed."""

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ...utils.files import PACKAGE_ROOT

REGISTRY_NAMES = ("LOSSES", "METHODS", "MODELS", "MIXES", "AUGMENTATIONS", "SOURCES")

# The source of each module as it was first seen, with its spec, which `importlib.reload` replaces.
_loaded_sources: dict[str, tuple[object, bytes]] = {}


class SourceFile(NamedTuple):
    bytes_hash: str
    code_hash: str  # ignores comments, docstrings, annotations, formatting and registry entries
    imports: list[str]  # module names


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def find_source_path(module_name: str) -> Path | None:
    """Return the file of longtail's or the user's module without importing it. Return None for a library's."""
    package_name, *submodule_names = module_name.split(".")
    if package_name == "longtail":
        roots = [PACKAGE_ROOT]
    elif loaded_file := getattr(sys.modules.get(module_name), "__file__", None):
        path = Path(loaded_file)
        return path if path.suffix == ".py" and not _is_installed(path, package_name) and path.is_file() else None
    else:
        roots = [root for root in _find_package_roots(package_name) if not _is_installed(root, package_name)]
    for root in roots:
        stem = root.joinpath(*submodule_names)
        for path in (stem / "__init__.py", Path(f"{stem}.py")):
            if path.is_file():
                return path
    return None


def read_source(module_name: str, path: Path) -> bytes:
    """Return the source that the module runs: an edit to the file of a loaded module has no effect until a reload."""
    if module_name not in sys.modules:
        return path.read_bytes()
    spec = getattr(sys.modules[module_name], "__spec__", None)
    if module_name not in _loaded_sources or _loaded_sources[module_name][0] is not spec:
        _loaded_sources[module_name] = spec, path.read_bytes()
    return _loaded_sources[module_name][1]


def snapshot_loaded_sources() -> None:
    """Read the loaded modules now, since a grid may reach a run hours after the user has edited their files."""
    for module_name, module in sys.modules.copy().items():
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        is_candidate = file and (module_name.startswith("longtail.") or not file.startswith(_get_library_directories()))
        if is_candidate and (path := find_source_path(module_name)):
            read_source(module_name, path)


@functools.lru_cache(maxsize=1000)
def parse_source(source: bytes, package_name: str) -> SourceFile:
    """Hash `source` and list its imports. `package_name` resolves the relative ones."""
    statements = _remove_registry_entries(ast.parse(source).body)
    nodes = (node for statement in statements for node in ast.walk(statement))
    imports = {module_name for node in nodes for module_name in _iter_imported_modules(node, package_name)}
    code_hash = hash_bytes(_serialize_ast(statements).encode())
    return SourceFile(hash_bytes(source), code_hash, sorted(filter(find_source_path, imports)))


def _remove_registry_entries(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Remove the registries and the imports that only they use, so that adding a loss changes no other run's code.

    The entries that a run selects are hashed separately.
    """
    remaining = [statement for statement in statements if _get_assigned_name(statement) not in REGISTRY_NAMES]
    if len(remaining) == len(statements):
        return statements
    remaining = [statement for statement in remaining if _get_assigned_name(statement) != "__all__"]
    used_names = {node.id for statement in remaining for node in ast.walk(statement) if isinstance(node, ast.Name)}
    for statement in remaining:
        if isinstance(statement, ast.ImportFrom):
            statement.names = [alias for alias in statement.names if (alias.asname or alias.name) in {*used_names, "*"}]
    return [statement for statement in remaining if not isinstance(statement, ast.ImportFrom) or statement.names]


def _get_assigned_name(statement: ast.stmt) -> str | None:
    """Return NAME for `NAME = ...` and `NAME[key] = ...`."""
    target = statement.targets[0] if isinstance(statement, ast.Assign) else getattr(statement, "target", None)
    return getattr(target.value if isinstance(target, ast.Subscript) else target, "id", None)


def _iter_imported_modules(node: ast.AST, package_name: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and (package_name or not node.level):
        module_name = importlib.util.resolve_name("." * node.level + (node.module or ""), package_name)
        if module_name.partition(".")[0] == "longtail":
            exports = vars(sys.modules[module_name]) if module_name in sys.modules else {}
            # A registry's package re-exports names whose imports `_remove_registry_entries` drops.
            yield from (getattr(exports.get(alias.name), "__module__", None) or module_name for alias in node.names)
        yield module_name
        yield from (f"{module_name}.{alias.name}" for alias in node.names)


def _serialize_ast(node: Any) -> str:
    """Like `ast.dump`, but without docstrings and annotations, and equal across Python versions."""
    if isinstance(node, list):
        return "[" + ",".join(filter(None, map(_serialize_ast, node))) + "]"
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.JoinedStr):  # Python 3.12 adds empty constants to f-strings
        return _serialize_ast([part for part in node.values if getattr(part, "value", None) != ""])
    fields = (
        f"{name}={_serialize_ast(value)}"
        for name, value in ast.iter_fields(node)
        if value not in (None, []) and name not in ("annotation", "returns")
    )
    return f"{type(node).__name__}({','.join(fields)})"


def _find_package_roots(package_name: str) -> list[Path]:
    """Return the directories of a top-level package, or the path of a top-level module without its suffix."""
    try:
        spec = importlib.util.find_spec(package_name)
    except ValueError:  # `__main__` of an interactive session has no spec
        return []
    if spec and spec.submodule_search_locations:
        return [Path(directory) for directory in spec.submodule_search_locations]
    return [Path(spec.origin).with_suffix("")] if spec and spec.origin and spec.has_location else []


def _is_installed(path: Path, package_name: str) -> bool:
    """Return whether `path` belongs to the standard library or to a distribution, wherever pip has put it."""
    if str(path).startswith(_get_library_directories()) or {"site-packages", "dist-packages"} & set(path.parts):
        return True
    package_path = next((parent for parent in (path, *path.parents) if parent.stem == package_name), path)
    return package_name in _list_installed_packages(package_path.parent)


@functools.cache
def _get_library_directories() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@functools.cache
def _list_installed_packages(directory: Path) -> frozenset[str]:
    """Return the top-level names in the RECORD files of `directory`, such as the target of `pip install --target`."""
    distributions = importlib.metadata.distributions(path=[str(directory)])
    lines = (line for distribution in distributions for line in (distribution.read_text("RECORD") or "").splitlines())
    return frozenset(line.partition(",")[0].partition("/")[0].removesuffix(".py") for line in lines)
