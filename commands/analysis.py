"""The `report` and `refit` commands."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import TextWrapper

from ..utils.files import expand_user
from .arguments import create_parser, create_run_parser, pause_garbage_collection

# Notes are wrapped at spaces, because a terminal would wrap them in the middle of a number.
_NOTE_WRAPPER = TextWrapper(
    width=80, initial_indent="  ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
)


def run_report(argv: Sequence[str]) -> None:
    parser = create_parser("report", "Write tables and figures for the finished runs in one or more directories.")
    parser.add_argument("directories", nargs="+", type=expand_user, metavar="DIR")
    parser.add_argument("--out", type=expand_user, default=Path("reports"), metavar="DIR", help="default: reports")
    parser.add_argument("--reference", metavar="ROW", help="the row to compare the others with; default: the first")
    parser.add_argument("--cost", action="store_true", help="add columns for parameters, epochs and training cost")
    parser.add_argument(
        "--misclassifications", action="store_true", help="write the misclassified images and their paths"
    )
    args = parser.parse_intermixed_args(argv)

    with pause_garbage_collection():
        from ..analysis.report import write_report

    options = {"reference": args.reference, "cost": args.cost, "misclassifications": args.misclassifications}
    print(write_report(args.directories, args.out, **options))


def run_refit(argv: Sequence[str]) -> None:
    parser = create_run_parser("refit", "Fit new classifiers to the frozen features of a run.")
    parser.add_argument("refit_arguments", nargs="*", default=[], metavar="METHOD or key=value")
    args = parser.parse_args(argv)

    with pause_garbage_collection():
        from ..analysis.refit import METHODS
        from ..analysis.refit.runner import parse_refit_arguments, run_refits
        from ..analysis.trained import REFIT_DIRECTORY
        from ..utils import console
        from .result_table import format_overlap, print_refit_row

    jobs, overrides = parse_refit_arguments(args.refit_arguments, METHODS)
    for index, (name, result) in enumerate(run_refits(args.run_directory, jobs, overrides)):
        print_refit_row(name, result["test"], show_header=index == 0)
        if result["test"].get("overlap"):
            console.log(_NOTE_WRAPPER.fill(format_overlap(result["test"])))
        if refit := result.get("refit"):
            for note in refit["notes"]:
                console.log(_NOTE_WRAPPER.fill(f"{refit['method']}: {note}"))
    console.log(f"Saved each result in {args.run_directory / REFIT_DIRECTORY}/<name>/.")
