#!/usr/bin/env python3
"""Train image classifiers on class-imbalanced data, and analyze the finished runs.

  train.py CONFIG [key=value ...]          train one run, or a grid
  train.py report DIR ...                  write tables and figures for finished runs
  train.py refit RUN [METHOD ...]          fit new classifiers to a run's features
  train.py evaluate RUN [key=value ...]    evaluate on the test split, or on other data
  train.py predict RUN IMAGE_OR_DIR ...    print path,class,probability as CSV
  train.py export RUN --onnx FILE          export the model, or its features (--features)

For example: python train.py configs/cifar10/ldam_drw.yaml optim.epochs=20
"""

import io
import os
import sys
from collections.abc import Sequence

from longtail.commands.analysis import run_refit, run_report
from longtail.commands.inference import run_evaluate, run_export, run_predict
from longtail.commands.train import run_train
from longtail.utils.errors import TrainingError, UserError

SUBCOMMANDS = {
    "report": run_report,
    "refit": run_refit,
    "evaluate": run_evaluate,
    "predict": run_predict,
    "export": run_export,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    run_subcommand = SUBCOMMANDS.get(argv[0]) if argv else None
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr: the locale may not encode a class name
    try:
        if run_subcommand:
            run_subcommand(argv[1:])
        else:
            run_train(argv, description=__doc__)
        sys.stdout.flush()
    except BrokenPipeError:
        # For example with `| head`. Redirect stdout, or the flush at interpreter exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # 128 + SIGPIPE
    except (UserError, TrainingError, OSError) as error:
        from longtail.utils import console  # lazy, because it imports rich

        console.log_error(str(error))
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        hint = "" if run_subcommand else " Run the same command again to resume."
        print(f"Interrupted.{hint}", file=sys.stderr)
        return 130  # 128 + SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
