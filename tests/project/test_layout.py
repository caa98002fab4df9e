"""The import structure that docs/architecture.md describes: ordered packages, and no cycle between modules."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]

# Each package may import only itself and the packages that precede it.
PACKAGE_ORDER = [
    "utils",
    "storage",
    "metrics",
    "datasets",
    "losses",
    "models",
    "methods",
    "engine.config",
    "engine.training",
    "engine.acceleration",
    "engine.runs",
    "engine.launch",
    "analysis",
    "commands",
]
UNSHIPPED_PACKAGES = ["benchmarks", "scripts", "tests"]


def get_module_name(root, path):
    return ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def is_module(root, name):
    path = root.joinpath(*name.split("."))
    # Listing the parent makes the comparison case-sensitive: `losses.Loss` is a class, even if losses/loss.py exists.
    return path.parent.is_dir() and any(entry.name in (path.name, f"{path.name}.py") for entry in path.parent.iterdir())


def find_imported_modules(root, path):
    """Return the longtail modules that `path` imports anywhere, including in functions and under TYPE_CHECKING."""
    package = ".".join(["longtail", *path.relative_to(root).parent.parts])
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{source}.{alias.name}" for alias in node.names]
    local_names = [name.removeprefix("longtail.") for name in names if name.startswith("longtail.")]
    # In `from a import b`, `b` is either a submodule or an attribute of `a`.
    return {name if is_module(root, name) else name.rpartition(".")[0] for name in local_names}


def build_import_graph(root, package):
    """Map each module of `package` to the modules that it imports."""
    paths = sorted(root.joinpath(*package.split(".")).rglob("*.py"))
    return {get_module_name(root, path): find_imported_modules(root, path) for path in paths}


def is_in_packages(module, packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def find_cycle(graph):
    """Return the modules of one import cycle, each importing the next, or None."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


@pytest.mark.parametrize("package", PACKAGE_ORDER)
def test_package_imports_only_preceding_packages_and_has_no_cycle(package):
    graph = build_import_graph(CHECKOUT, package)
    assert graph
    allowed_packages = PACKAGE_ORDER[: PACKAGE_ORDER.index(package) + 1]
    violations = [
        f"{module} imports {imported_module}"
        for module, imported_modules in graph.items()
        for imported_module in sorted(imported_modules)
        if not is_in_packages(imported_module, allowed_packages)
    ]
    assert violations == []
    cycle = find_cycle(graph)
    assert cycle is None, " -> ".join(cycle)


def test_every_shipped_module_belongs_to_ordered_package():
    paths = [path for init_path in CHECKOUT.glob("*/__init__.py") for path in init_path.parent.rglob("*.py")]
    modules = {get_module_name(CHECKOUT, path) for path in paths} - {"engine"}
    assert [module for module in modules if not is_in_packages(module, PACKAGE_ORDER + UNSHIPPED_PACKAGES)] == []


@pytest.mark.parametrize(
    "source",
    [
        "import longtail.package.second",
        "import longtail.package.second as alias",
        "from longtail.package import second",
        "from . import second",
        "from .second import name",
        "def function():\n    from ..package.second import name",
        "if TYPE_CHECKING:\n    from .second import Name",
    ],
)
def test_cycle_is_detected_for_each_import_form(tmp_path, source):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/first.py").write_text(source)
    (tmp_path / "package/second.py").write_text("import os")
    assert find_cycle(build_import_graph(tmp_path, "package")) is None
    (tmp_path / "package/second.py").write_text("from .first import name")
    assert set(find_cycle(build_import_graph(tmp_path, "package"))) == {"package.first", "package.second"}
