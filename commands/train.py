"""The default command, `train.py CONFIG`, which trains one run or a grid."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..utils.system import bind_threads
from .arguments import Parser, pause_garbage_collection

MAX_RUNS_PER_GPU = 16


def run_train(argv: Sequence[str], description: str | None) -> None:
    args = _create_parser(description).parse_intermixed_args(argv)

    bind_threads(args.overrides)
    with pause_garbage_collection():
        from ..engine.config.grid import Grid

        # Resolve the config before the imports below, so that a config error does not wait for torch.
        grid = Grid(args.config, args.overrides)
        cells = grid.resolve_cells(args.rows, args.columns)

        from ..engine.launch.launcher import LaunchOptions
        from ..engine.launch.slurm import parse_slurm_parameters
        from .training_plans import GridPlan, SingleRunPlan

    plan = GridPlan(cells, args.out, args.config.stem, grid) if grid else SingleRunPlan(cells[0], args.out)
    if args.print_directories:
        print(*(job.directory for job in plan.jobs), sep="\n")
    elif args.dry_run:
        plan.print_dry_run(fresh=args.fresh)
    else:
        slurm_parameters = None if args.slurm is None else parse_slurm_parameters(args.slurm)
        plan.train(LaunchOptions(args.fresh, args.reuse, args.per_gpu, slurm_parameters))


def _create_parser(description: str | None) -> Parser:
    parser = Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="a YAML file")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="config overrides")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run directory; for a grid, it replaces runs/")
    parser.add_argument("--dry-run", action="store_true", help="print the resolved config and plan as YAML, and exit")
    parser.add_argument(
        "--folders", action="store_true", dest="print_directories", help="print the run directories, and exit"
    )
    existing_runs = parser.add_mutually_exclusive_group()
    existing_runs.add_argument("--fresh", action="store_true", help="archive existing runs and train from scratch")
    existing_runs.add_argument("--reuse", action="store_true", help="reuse existing runs even if code or data changed")
    for axis in ("rows", "columns"):
        parser.add_argument(
            f"--{axis}",
            type=_parse_names,
            action="extend",
            default=[],
            metavar="A,B",
            help=f"train only these {axis} of a grid; * is a wildcard",
        )
    parser.add_argument("--per-gpu", type=_parse_runs_per_gpu, metavar="N", help="the number of runs that share a GPU")
    parser.add_argument("--slurm", nargs="?", const="", metavar="KEY=VALUE,...", help="train on a SLURM cluster")
    return parser


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parse_runs_per_gpu(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_RUNS_PER_GPU:
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to {MAX_RUNS_PER_GPU}, got {text!r}")
    return int(text)
