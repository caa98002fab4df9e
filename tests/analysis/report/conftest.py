import pytest
from synthetic_runs import read_page, write_synthetic_run

from longtail.analysis.report import builder
from longtail.commands import training_plans
from longtail.engine.config.grid import Grid
from longtail.engine.launch.launcher import LaunchOptions


@pytest.fixture
def figure_specs(monkeypatch):
    """Collect a report's figures by name instead of rendering them, which takes nearly all of its time."""
    specs = {}

    def record_spec(spec):
        specs[spec.name] = spec
        return {"png": b"", "pdf": b""}

    monkeypatch.setattr(builder, "render_figure", record_spec)
    return specs


@pytest.fixture
def run_grid(tmp_path, monkeypatch):
    """Return a function that runs a grid in `tmp_path` without training, and returns the text of its report.

    `get_results(config)` returns the arguments of `write_synthetic_run`, or None to leave the run unfinished.
    """

    def run(config, *overrides, rows=(), columns=(), get_results=lambda config: {}):
        def launch_jobs(jobs, options):
            for job in jobs:
                if not job.is_finished and (results := get_results(job.config)) is not None:
                    write_synthetic_run(tmp_path, job.config, **results)
            return {}

        monkeypatch.setattr(training_plans, "launch_jobs", launch_jobs)
        if isinstance(config, str):
            (tmp_path / "grid.yaml").write_text(config, encoding="utf-8")
            config = tmp_path / "grid.yaml"
        grid = Grid(config, overrides)
        training_plans.GridPlan(grid.resolve_cells(rows, columns), tmp_path, config.stem, grid).train(LaunchOptions())
        return read_page(tmp_path / "reports" / config.stem / "report.md")

    return run
