"""Benchmark longtail against plain PyTorch on this machine, and save the results in results/speed.json."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..utils import console
from ..utils.errors import TrainingError, UserError
from . import records
from .comparisons import VARIANTS, compare_variants, compare_with_baselines
from .timing import CHECKOUT, FULL_RUN_EPOCHS, Benchmark, prepare_machine


def parse_args(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark.sh", description=__doc__)
    add = parser.add_argument
    add("--check", action="store_true", help="run the GPU tests first")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if available")
    add("--dataset", choices=["cifar10", "cifar100"], help="default: both")
    add("--precision", choices=["float32", "bfloat16"], help="default: auto, and on a CPU also float32")
    add("--epochs", type=int, help=f"default: {FULL_RUN_EPOCHS} for longtail on a GPU, and otherwise a few")
    add("--skip-cold", action="store_true", help="time one run with the existing compile cache, and no cold start")
    add("--compiled", action=argparse.BooleanOptionalAction, help="also time the compiled baseline; default: on a GPU")
    add(
        "--variants",
        nargs="*",
        metavar="NAME",
        help=f"instead, compare these variants (default: all) with LDAM-DRW on CIFAR-10: {', '.join(VARIANTS)}",
    )
    add("--root", type=Path, default=CHECKOUT / "data", help="the directory that CIFAR is read from or downloaded to")
    add("--out", type=Path, default=CHECKOUT / "results", help="the directory of speed.json and speed_variants.json")
    args = parser.parse_args(argv)
    if args.epochs is not None and not 2 <= args.epochs <= FULL_RUN_EPOCHS:
        parser.error(f"--epochs must be 2 to {FULL_RUN_EPOCHS}, since the first is a warm-up; got {args.epochs}")
    if unknown_variants := set(args.variants or ()) - set(VARIANTS):
        parser.error(f"unknown variant {', '.join(sorted(unknown_variants))}; choose from {', '.join(VARIANTS)}")
    if args.variants is not None and args.dataset == "cifar100":
        parser.error("--variants supports only --dataset cifar10")
    return args


def run_benchmarks(args: argparse.Namespace) -> None:
    has_variants = args.variants is not None
    if has_variants:
        output_path, datasets = args.out / "speed_variants.json", ["cifar10"]
    else:
        output_path, datasets = args.out / "speed.json", [args.dataset] if args.dataset else ["cifar10", "cifar100"]
    records.read_records(output_path)  # Detect a corrupt file before measuring anything.
    has_gpu = prepare_machine(datasets, args.root)
    if not has_gpu and (args.check or args.device == "cuda"):
        raise UserError("torch finds no GPU. Omit --check and --device cuda to benchmark the CPU.")
    if args.check:
        run_gpu_tests()

    device = args.device or ("cuda" if has_gpu else "cpu")
    default_precisions = ["auto", "float32"] if device == "cpu" else ["auto"]
    precisions = [args.precision] if args.precision else default_precisions
    compiled = device == "cuda" if args.compiled is None else args.compiled
    new_records = []
    for dataset in datasets:
        benchmark = Benchmark(device, dataset, args.root.resolve())
        if has_variants:
            results = compare_variants(benchmark, precisions[0], args.epochs, args.variants or list(VARIANTS))
        else:
            results = compare_with_baselines(benchmark, precisions, args.epochs, not args.skip_cold, compiled)
        for record in results:
            records.save_record(record, output_path)
            new_records.append(record)
    print_table = records.print_variant_table if has_variants else records.print_baseline_table
    print_table(new_records)
    console.log(f"Measured on {new_records[0]['hardware']}, and saved in {output_path}")


def run_gpu_tests() -> None:
    if subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=CHECKOUT).returncode:
        raise TrainingError("the GPU tests failed, so no benchmark was run.")


def main() -> int:
    try:
        run_benchmarks(parse_args(sys.argv[1:]))
    except (UserError, TrainingError) as error:
        console.log_error(str(error))
        return 2 if isinstance(error, UserError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
