"""The argument parser and the start-up helper that all commands use."""

import argparse
import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from ..utils.errors import UserError
from ..utils.system import configure_allocator


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that raises UserError instead of exiting, so that all errors have the same format."""

    def error(self, message: str) -> NoReturn:
        hint = " Config overrides are written key=value, without dashes." if "unrecognized" in message else ""
        raise UserError(f"{message}.{hint}\nSee {self.prog} --help.")


def create_parser(command: str, description: str) -> Parser:
    return Parser(f"{Path(sys.argv[0]).name} {command}", description=description)


def create_run_parser(command: str, description: str) -> Parser:
    """Create the parser of a command whose first argument is a run directory."""
    parser = create_parser(command, description)
    parser.add_argument("run_directory", type=Path, metavar="RUN", help="the directory of a finished run")
    return parser


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Speed up importing torch, whose objects the garbage collector would traverse during the import and at exit.

    This also calls `configure_allocator`.
    """
    configure_allocator()
    if "torch" in sys.modules:
        yield
        return
    atexit.register(gc.freeze)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
