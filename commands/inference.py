"""The `evaluate`, `predict` and `export` commands, which load the model of a finished run or refit."""

import csv
import io
import sys
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from ..utils.errors import UserError
from ..utils.files import expand_user
from ..utils.text import escape_csv
from .arguments import create_run_parser, pause_garbage_collection


def run_evaluate(argv: Sequence[str]) -> None:
    parser = create_run_parser("evaluate", "Evaluate a finished run on its test split, or on other data.")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    args = parser.parse_args(argv)

    with pause_garbage_collection():
        from ..analysis.evaluate import evaluate
        from .result_table import print_result

    evaluation = evaluate(args.run_directory, args.overrides)
    print_result(evaluation, is_in_result_file=not evaluation["is_other_data"])


def run_predict(argv: Sequence[str]) -> None:
    parser = create_run_parser("predict", "Print path,class,probability for each image, as CSV.")
    parser.add_argument("paths", nargs="+", type=Path, metavar="IMAGE_OR_DIR")
    parser.add_argument("--top", type=int, default=1, metavar="K", help="print the top K classes of each image")
    parser.add_argument(
        "--min-probability", type=float, default=0, metavar="P", help="leave the class empty below this probability"
    )
    args = parser.parse_intermixed_args(argv)
    if args.top < 1:
        parser.error(f"--top must be at least 1, got {args.top}")
    if not 0 <= args.min_probability <= 1:
        parser.error(f"--min-probability must be from 0 to 1, such as 0.9, got {args.min_probability:g}")

    with pause_garbage_collection():
        from ..analysis.trained import load_run

    predictions = load_run(args.run_directory).predict(*args.paths, top=args.top)
    first_prediction = next(predictions)  # an invalid path raises here, before the header is printed
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # a file name need not be valid UTF-8
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "class", "probability"])
    try:
        for path, class_name, probability in chain([first_prediction], predictions):
            is_confident = round(probability, 6) >= args.min_probability  # compare the value as it is printed
            class_cell = escape_csv(class_name) if is_confident else ""
            writer.writerow([escape_csv(str(path)), class_cell, f"{probability:.6f}"])
    finally:
        sys.stdout.flush()  # the rows precede the list of unreadable files


def run_export(argv: Sequence[str]) -> None:
    parser = create_run_parser("export", "Write a run's classifier as an ONNX model, or its features as an npz file.")
    parser.add_argument("--onnx", type=expand_user, metavar="FILE", help="a model from uint8 images to probabilities")
    parser.add_argument("--features", type=expand_user, metavar="FILE", help="each split's features, logits and labels")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as data.root=NEW_PATH")
    args = parser.parse_intermixed_args(argv)
    output_paths = [path for path in (args.onnx, args.features) if path is not None]
    if not output_paths:
        parser.error("Pass --onnx FILE, --features FILE or both")
    if len({path.resolve() for path in output_paths}) < len(output_paths):
        raise UserError(f"--onnx and --features must not be the same file, got {args.onnx} and {args.features}.")

    with pause_garbage_collection():
        from ..analysis.export import check_destination, export_features, export_onnx
        from ..analysis.trained import load_run
        from ..engine.config.loading import parse_overrides

    for path in output_paths:
        check_destination(path)
    overrides = parse_overrides(args.overrides)
    if args.onnx:
        run = load_run(args.run_directory, overrides | {"runtime.device": "cpu", "runtime.precision": "float32"})
        max_difference = export_onnx(run, args.onnx)
        height, width = run.size
        print(f"Wrote {args.onnx}. It takes uint8 RGB images of shape (N, {height}, {width}, 3).")
        print("The example in docs/export.md preprocesses image files as predict does, using the model's metadata.")
        print(f"Its probabilities in onnxruntime are within {max_difference:.1e} of those of predict in float32.")
    if args.features:
        export_features(load_run(args.run_directory, overrides), args.features)
        print(f"Wrote {args.features}.")
