"""The command line: one file per command, which parses, calls the library and prints."""

from __future__ import annotations

import atexit
import gc
import logging
import os
import sys
from collections.abc import Sequence

import typer

from headtally import __version__
from headtally.cli.compile import compile
from headtally.cli.count import count
from headtally.cli.doctor import doctor
from headtally.cli.evaluate import evaluate
from headtally.cli.export import export
from headtally.cli.inspect import inspect
from headtally.cli.report import report
from headtally.cli.serve import serve
from headtally.cli.terminal import StatusHandler, print_status
from headtally.cli.train import train
from headtally.cli.watch import watch
from headtally.errors import HeadtallyError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(count)
app.command()(evaluate)
app.command()(train)
app.command()(export)
app.command()(inspect)
app.command()(serve)
app.command()(watch)
app.command()(report)
app.command()(doctor)
app.command()(compile)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"headtally {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, help="Print the version."
    ),
) -> None:
    """Count the people in crowded images and camera streams."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 on success, 1 if some input failed, and 2 if the command could not run."""
    logger = logging.getLogger("headtally")
    logger.handlers, logger.propagate = [StatusHandler()], False
    logger.setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    atexit.register(_skip_final_garbage_collection)
    try:
        app(args=arguments, prog_name="headtally")
    except (HeadtallyError, OSError) as error:
        print_status(f"error: {error}")
        sys.exit(2)


def _skip_final_garbage_collection() -> None:
    """It takes a sixth of a short `count` run. torch and onnx report leaks if it is skipped."""
    if {"torch", "onnx"}.isdisjoint(sys.modules):
        gc.freeze()
