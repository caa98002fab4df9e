"""Assembles report.md and the files that it links to, and writes them without overwriting the user's files."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...utils import console
from ...utils.errors import UserError
from ...utils.files import write_atomically
from ...utils.text import escape_markdown, format_list, format_suggestion
from .data_groups import DataGroup, build_data_groups
from .experiments import Experiment, collect_experiments
from .figures import FigureSpec, get_sweep_figure_spec, iter_figure_specs, render_figure
from .grids import GridRecord, Placement, attach_settings, load_grid_records
from .misclassifications import build_misclassification_section
from .paper_tables import build_overview_table, build_paper_table
from .published import PUBLISHED_DATASETS, PaperTable, get_recipe_key, load_paper_tables, load_recipe_names
from .redaction import describe_aliases, partition_messages, redact_experiment, redact_placement
from .renderers import (
    Table,
    format_markdown_link,
    format_markdown_list,
    print_table,
    render_csv,
    render_latex_document,
    render_latex_fragment,
    render_markdown,
)
from .row_labels import add_overrides_to_rows
from .tables import (
    Comparison,
    build_accuracy_table,
    build_calibration_table,
    build_class_table,
    build_comparison_table,
    build_summary_table,
    build_sweep_table,
    compare_rows,
)

PAGE_FILE = "report.md"
MANIFEST_FILE = ".longtail-report.json"  # the checksum of each file that a report wrote

# Figures take most of a report's time.
MAX_PLOTTED_GROUPS = 4
MAX_PLOTTED_SWEEPS = 12
MAX_TABULATED_CLASSES = 20
MAX_LOGGED_MESSAGES = 10


def write_report(
    directories: list[Path],
    output_directory: Path,
    grid: GridRecord | None = None,
    reference: str | None = None,
    cost: bool = False,
    misclassifications: bool = False,
) -> Path:
    """Write a report on the runs below `directories`, and return the path of report.md.

    With `grid`, the report is that grid's, and its main table is also printed. Otherwise the row names come from the
    stored grid records. `reference` is the row that the others are compared with, and `cost` adds the cost columns.
    No file contains an image or a path of private data, unless `misclassifications` adds the misclassified images.
    """
    for directory in directories:
        if not grid and not directory.is_dir():
            raise UserError(f"{directory} is not a directory. Pass the directories that contain runs, such as runs.")
    experiments, skipped = collect_experiments(directories)
    if not experiments:
        _log_skipped([], skipped)
        raise UserError(f"No finished run under {format_list(directories, 3)}. A finished run has a result.json.")

    record = grid or load_grid_records(experiments)
    placements = add_overrides_to_rows(list(map(redact_placement, attach_settings(record.placements, experiments))))
    alias_descriptions = describe_aliases(experiments)
    experiments = list(map(redact_experiment, experiments))
    config_errors: list[str] = []
    papers, recipe_names = _load_published(experiments, config_errors)
    groups = build_data_groups(experiments, placements, recipe_names, reference or record.reference)
    if reference:
        _validate_reference(reference, groups)
    comparisons = {group: compare_rows(group, skipped) for group in groups}

    builder = ReportBuilder(experiments, skipped, cost or record.shows_cost, misclassifications)
    if grid:
        builder.add_grid_overview(papers, placements)
    else:
        builder.add_overview(papers, placements)
    builder.add_groups(groups, comparisons)
    if grid:
        overview = build_overview_table(placements, experiments, shows_cost=False) if len(groups) > 1 else None
        for table in [overview] if overview else [build_summary_table(group, comparisons[group]) for group in groups]:
            print_table(table)

    public_messages, unlisted_messages = partition_messages(skipped, experiments)
    listed_messages = config_errors + public_messages
    builder.add_skipped(listed_messages, len(unlisted_messages))
    if stale_files := save_report(output_directory, builder.build_files()):
        console.log(f"Not updated, from a previous report in {output_directory}: {format_list(stale_files, 3)}.")
    for description in alias_descriptions:
        console.log(description)
    _log_skipped(listed_messages, unlisted_messages)
    return output_directory / PAGE_FILE


def _load_published(experiments: list[Experiment], errors: list[str]) -> tuple[list[PaperTable], dict[str, str]]:
    """Return the papers' tables and the recipe names. They are slow to load, so this is done only for CIFAR runs."""
    if any(experiment.settings["data.name"] in PUBLISHED_DATASETS for experiment in experiments):
        model_names = frozenset(experiment.settings["model.name"].lower() for experiment in experiments)
        try:
            return load_paper_tables(), load_recipe_names(model_names)
        except UserError as error:
            errors.append(f"No published results are shown, because a config in configs/tables is invalid: {error}")
    return [], {}


def _validate_reference(reference: str, groups: Sequence[DataGroup]) -> None:
    if not any(group.find_rows(reference) for group in groups):
        labels = list(dict.fromkeys(row.label for group in groups for row in group.rows))
        suggestion = format_suggestion(reference, labels)
        raise UserError(f"--reference {reference!r} matches no row.{suggestion} The rows are: {format_list(labels)}")


def _log_skipped(listed_messages: list[str], unlisted_messages: list[str]) -> None:
    """Log all messages that report.md does not list, and the first ones that it does."""
    for message in unlisted_messages + listed_messages[:MAX_LOGGED_MESSAGES]:
        console.log(f"Skipped: {message}")
    if len(listed_messages) > MAX_LOGGED_MESSAGES:
        console.log(f"Skipped: {len(listed_messages) - MAX_LOGGED_MESSAGES} more, which {PAGE_FILE} lists.")


class ReportBuilder:
    """Accumulates the Markdown blocks of report.md and the files that they link to."""

    def __init__(
        self, experiments: list[Experiment], skipped: list[str], shows_cost: bool, shows_misclassifications: bool
    ) -> None:
        self._experiments = experiments
        self._skipped = skipped  # messages about corrupt or unfinished runs; more are appended while files are read
        self._shows_cost = shows_cost
        self._shows_misclassifications = shows_misclassifications
        self._blocks: list[str] = []
        self._tables: list[Table] = []
        self._files: dict[str, bytes] = {}
        self._used_stems = {"report", "experiments", "comparisons"}

    def add_overview(self, papers: list[PaperTable], placements: list[Placement]) -> None:
        """Add each paper's table that contains any of the experiments, or else an overview of all of them."""
        self._add_paper_tables(papers)
        if self._tables:
            return
        keys_in_grids = {placement.key for placement in placements}
        placements = placements + [
            Placement(settings=experiment.settings)
            for experiment in self._experiments
            if experiment.key not in keys_in_grids
        ]
        if table := build_overview_table(placements, self._experiments, self._shows_cost):
            self._add_table("##", "overview", table, with_csv=True)

    def add_grid_overview(self, papers: list[PaperTable], placements: list[Placement]) -> None:
        """Add the paper's table if the grid is one, and an overview unless that table contains all of its runs."""
        positions = {(placement.row_in_file, placement.column) for placement in placements}
        papers = [paper for paper in papers if positions.issubset(paper.cells)]
        self._add_paper_tables(papers)
        paper_recipes = {cell.recipe for paper in papers for cell in paper.cells.values()}
        if all(get_recipe_key(placement.settings) in paper_recipes for placement in placements):
            return
        if table := build_overview_table(placements, self._experiments, self._shows_cost):
            if papers:
                table.notes.append("These runs differ from the paper's recipe, so no published results are shown.")
            self._add_table("##", "overview", table, with_csv=True)

    def add_groups(self, groups: Sequence[DataGroup], comparisons: Mapping[DataGroup, list[Comparison]]) -> None:
        """Add a section with the tables and figures of each dataset."""
        plotted_groups = sorted(groups, key=lambda group: -len(group.rows))[:MAX_PLOTTED_GROUPS]
        sweep_count = 0
        experiment_records, comparison_records = [], []
        for group in groups:
            accuracy_table = build_accuracy_table(group, self._shows_cost)
            self._add_table("##", group.title, accuracy_table)
            experiment_records += accuracy_table.records
            if comparisons[group]:
                comparison_table = build_comparison_table(group, comparisons[group])
                self._add_table("###", f"{group.title}-comparison", comparison_table)
                comparison_records += comparison_table.records
            if calibration_table := build_calibration_table(group):
                self._add_table("###", f"{group.title}-calibration", calibration_table)
            for sweep in group.sweeps:
                if any(row.lost_sweep for row in sweep.rows):
                    self._add_table("###", f"{group.title}-sweep-{sweep.name}-table", build_sweep_table(group, sweep))
                sweep_count += 1
                if sweep_count <= MAX_PLOTTED_SWEEPS:
                    self._add_figure(group, get_sweep_figure_spec(group, sweep))
            if group in plotted_groups:
                self._add_class_table(group)
                self._add_figures(group)
                self._add_misclassifications(group)

        self._add_file("experiments.csv", render_csv(experiment_records))
        if comparison_records:
            link = self._add_file("comparisons.csv", render_csv(comparison_records))
            self._blocks.append(f"All comparisons as numbers: {link}")
        if len(groups) > MAX_PLOTTED_GROUPS or sweep_count > MAX_PLOTTED_SWEEPS:
            self._blocks.append(
                f"Figures are drawn for the {MAX_PLOTTED_GROUPS} datasets with the most experiments, and for the first "
                f"{MAX_PLOTTED_SWEEPS} sweeps. For the figures of another, report on its run directories alone."
            )

    def add_skipped(self, messages: list[str], unlisted_count: int) -> None:
        """Add the `messages` about skipped files, and the number of other such messages."""
        if unlisted_count:
            messages = [*messages, f"Messages that may contain private paths were only printed: {unlisted_count:,}."]
        if messages:
            self._blocks += ["## Skipped", format_markdown_list(messages)]

    def build_files(self) -> dict[str, bytes]:
        """Return the content of every file by name. report.md is last, so that it is written last."""
        run_count = sum(len(experiment.seeds) for experiment in self._experiments if not experiment.refit)
        refit_count = sum(len(experiment.seeds) for experiment in self._experiments if experiment.refit)
        counts = f"Runs: {run_count}. Refits: {refit_count}." if refit_count else f"Runs: {run_count}."
        links = "All metrics as numbers: [experiments.csv](experiments.csv). All tables: [report.tex](report.tex)."
        blocks = ["# Report", f"{counts} {links}", *self._blocks]
        page = "\n\n".join(blocks) + "\n"
        return self._files | {"report.tex": render_latex_document(self._tables).encode(), PAGE_FILE: page.encode()}

    def _add_paper_tables(self, papers: list[PaperTable]) -> None:
        for paper in papers:
            if table := build_paper_table(paper, self._experiments, self._shows_cost):
                self._add_table("##", paper.name, table, with_csv=True)

    def _add_table(self, heading_prefix: str, name: str, table: Table, with_csv: bool = False) -> None:
        stem = self._allocate_stem(name)
        links = "For LaTeX: " + self._add_file(f"{stem}.tex", render_latex_fragment(table, stem).encode())
        if with_csv:
            links += ". As numbers: " + self._add_file(f"{stem}.csv", render_csv(table.records))
        self._tables.append(table)
        self._blocks += [f"{heading_prefix} {escape_markdown(table.title)}", render_markdown(table), links]

    def _add_class_table(self, group: DataGroup) -> None:
        table = build_class_table(group)
        name = f"{group.title}-classes"
        if len(table.rows) <= MAX_TABULATED_CLASSES:
            self._add_table("###", name, table, with_csv=True)
        else:
            link = self._add_file(f"{self._allocate_stem(name)}.csv", render_csv(table.records))
            self._blocks.append(f"Recall, precision and F1 by class: {link}")

    def _add_figures(self, group: DataGroup) -> None:
        introduction = "A line is the mean over seeds, and its band is their range."
        plotted_count = len(group.select_plotted_rows())
        if plotted_count < len(group.rows):
            split = "validation" if group.rows[0].experiment.first.result.val else "test"
            introduction += (
                f" {plotted_count} rows are shown: the reference, and the best on the {split} images, "
                "with named rows before refits."
            )
        self._blocks += ["### Figures", introduction]
        for spec in iter_figure_specs(group, self._skipped):
            self._add_figure(group, spec)

    def _add_figure(self, group: DataGroup, spec: FigureSpec) -> None:
        stem = self._allocate_stem(f"{group.title}-{spec.name}")
        links = {suffix: self._add_file(f"{stem}.{suffix}", content) for suffix, content in render_figure(spec).items()}
        description = escape_markdown(spec.description)
        self._blocks += [f"{description}: {links['pdf']}", f"![{description}]({stem}.png)"]

    def _add_misclassifications(self, group: DataGroup) -> None:
        stem = self._allocate_stem(f"{group.title}-mistakes") if self._shows_misclassifications else None
        section = build_misclassification_section(group, stem, self._skipped)
        self._blocks += section.blocks
        self._files |= section.files

    def _add_file(self, name: str, content: bytes) -> str:
        """Add a file to the report, and return a Markdown link to it."""
        self._files[name] = content
        return format_markdown_link(name)

    def _allocate_stem(self, name: str) -> str:
        """Return a file stem that LaTeX accepts, and that is unique even on a case-insensitive file system."""
        stem = re.sub(r"[^\w-]+", "-", name, flags=re.ASCII)[-80:].strip("-")
        while stem.lower() in self._used_stems:
            stem += "_"
        self._used_stems.add(stem.lower())
        return stem


def save_report(directory: Path, files: Mapping[str, bytes]) -> list[str]:
    """Write `files` to `directory`, and return the names of the previous reports' files that were not replaced.

    Raise UserError before writing anything if that would overwrite a file that the user created or edited, which is
    one that does not match the manifest.
    """
    try:
        previous_checksums = _find_unedited_files(directory)
        checksums = {name: _compute_checksum(content) for name, content in files.items()}
        conflicts = [
            name
            for name in files
            if name not in previous_checksums
            and os.path.lexists(directory / name)
            and _compute_file_checksum(directory / name) != checksums[name]
        ]
        if conflicts:
            raise UserError(
                f"The report was not written, because it would replace {format_list(conflicts, 5)} in {directory}. "
                "A report overwrites only the unedited files of a previous report. "
                "Move or delete these files, or run `report` with another --out."
            )
        directory.mkdir(parents=True, exist_ok=True)
        # List both checksums of each file first, so that an interrupted report can be overwritten.
        _write_manifest(directory, [*previous_checksums.items(), *checksums.items()])
        for name, content in files.items():
            write_atomically(directory / name, content)
        _write_manifest(directory, list((previous_checksums | checksums).items()))
    except OSError as error:
        raise UserError(f"Cannot write the report to {directory}: {error.strerror}. Choose another --out.") from error
    return sorted(previous_checksums.keys() - files.keys())


def _find_unedited_files(directory: Path) -> dict[str, str]:
    """Return the checksums, by name, of the files that still match the manifest."""
    if not (directory / MANIFEST_FILE).exists():
        return {}
    try:
        entries = json.loads((directory / MANIFEST_FILE).read_bytes())
        return {name: checksum for name, checksum in entries if _compute_file_checksum(directory / name) == checksum}
    except (ValueError, TypeError, RecursionError):
        return {}


def _write_manifest(directory: Path, entries: list[tuple[str, str]]) -> None:
    write_atomically(directory / MANIFEST_FILE, json.dumps(sorted(entries)).encode() + b"\n")


def _compute_file_checksum(path: Path) -> str | None:
    return _compute_checksum(path.read_bytes()) if path.is_file() else None


def _compute_checksum(content: bytes) -> str:
    # Git on Windows converts line endings, which does not count as an edit.
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]
