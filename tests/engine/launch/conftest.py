from pathlib import Path

import pytest

from longtail.engine.config.grid import load_grid_cells
from longtail.engine.launch.scheduling import create_job
from longtail.losses import LOSSES


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    """Skip the report at the end of a grid, which takes longer than the training in these tests."""
    monkeypatch.setattr("longtail.analysis.report.write_report", lambda *args, **kwargs: Path("report"))


@pytest.fixture
def create_jobs(tiny):
    """A function that creates the jobs of the tiny config with overrides, under a root directory."""

    def create(root, *overrides):
        return [create_job(Path(root), cell.config) for cell in load_grid_cells(tiny, overrides)]

    return create


@pytest.fixture
def edit_loss_code(monkeypatch):
    """A function that changes the code digest of the runs that use the named loss, without changing their numbers."""

    def replace_with_subclass(name):
        class EditedLoss(LOSSES[name]):
            is_edited = True

        monkeypatch.setitem(LOSSES, name, EditedLoss)

    return replace_with_subclass
