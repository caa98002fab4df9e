"""Loads the papers' tables from configs/tables: the recipe of each cell and its published error."""

import csv
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ...engine.config import grid
from ...engine.config.experiment_id import get_canonical_settings
from ...engine.config.schema import DEFAULT_NAMES
from ...engine.config.yaml_io import read_yaml
from ...utils.errors import UserError
from ...utils.files import PACKAGE_ROOT
from .experiments import Settings, drop_keys, get_fingerprint

CONFIGS = PACKAGE_ROOT / "configs"
PUBLISHED_DATASETS = ("cifar10", "cifar100")
RUNTIME_KEYS = ("runtime.precision", "runtime.deterministic")  # These change only the rounding, not the recipe.

Position = tuple[str, str]  # row and column names


class PublishedCell(NamedTuple):
    recipe: str  # from `get_recipe_key`
    error: float | None  # None if no paper reports this cell


@dataclass(frozen=True)
class PaperTable:
    name: str
    title: str
    source: str
    notes: dict[str, str]  # by comma-separated row names
    cells: dict[Position, PublishedCell]
    shows_cost: bool


def get_recipe_key(settings: Settings) -> str:
    """Return a key that is equal for all runs that may be compared with the same published result."""
    return get_fingerprint(drop_keys(settings, RUNTIME_KEYS))


@cache
def load_paper_tables() -> list[PaperTable]:
    with (CONFIGS / "tables" / "published.csv").open(encoding="utf-8-sig", newline="") as file:
        records = list(csv.DictReader(file))
    names = dict.fromkeys(record["table"] for record in records)
    return [_load_paper_table(name, [record for record in records if record["table"] == name]) for name in names]


def _load_paper_table(name: str, records: list[dict[str, str]]) -> PaperTable:
    path = CONFIGS / "tables" / f"{name}.yaml"
    errors = {(record["row"], record["column"]): float(record["error"]) for record in records if record["error"]}
    cells = {}
    for cell in grid.load_grid_cells(path, ["seed=0"]):
        position = (cell.row or "", cell.column or "")
        cells[position] = PublishedCell(get_recipe_key(get_canonical_settings(cell.config)), errors.get(position))
    raw_config = read_yaml(path)
    return PaperTable(
        name=name,
        title=raw_config.get("x-title", name),
        source="; ".join(dict.fromkeys(record["source"] for record in records if record["source"])),
        notes=raw_config.get("x-notes", {}),
        cells=cells,
        shows_cost=bool(raw_config.get("x-cost")),
    )


@cache
def load_recipe_names(model_names: frozenset[str]) -> dict[str, str]:
    """Map each recipe key to its row in a paper's table, or else to its file in configs/cifar10 or configs/cifar100.

    Only the files that use one of `model_names` are resolved, since another model may take seconds to import timm.
    """
    names: dict[str, str] = {}
    for table in load_paper_tables():
        for (row, _), cell in table.cells.items():
            names.setdefault(cell.recipe, row)
    for dataset in PUBLISHED_DATASETS:
        for path in sorted((CONFIGS / dataset).glob("*.yaml")):
            try:
                config_grid = grid.Grid(path, ["seed=0"])
                model_name = config_grid.shared_settings.get("model.name", DEFAULT_NAMES["model"])
                cells = config_grid.resolve_cells() if str(model_name).lower() in model_names else []
            except UserError:
                continue  # a user's invalid config in this directory must not prevent a report
            if len(cells) == 1:
                names.setdefault(get_recipe_key(get_canonical_settings(cells[0].config)), path.stem)
    return names
