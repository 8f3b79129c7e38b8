"""The command line of `speed.py`."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Annotated

import typer

from .plan import EVERY_IMAGE, FULL, QUICK

_THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def run_benchmark(
    data: Annotated[Path, typer.Option(help="The ShanghaiTech directory.")],
    output: Annotated[Path, typer.Option(help="The directory for the report files.")],
    quick: Annotated[bool, typer.Option("--quick", help="A sample, in under 3 minutes.")] = False,
    every_image: Annotated[
        bool, typer.Option("--every-picture", help="Use every image. The default on a GPU.")
    ] = False,
    only: Annotated[str, typer.Option(help="A comma-separated list of sections to run.")] = "",
    model: Annotated[
        list[Path] | None, typer.Option(help="A model directory, trained or imported.")
    ] = None,
    exports: Annotated[
        Path | None, typer.Option(help="A cache directory for the untrained networks' exports.")
    ] = None,
) -> None:
    """Benchmark headtally against its alternatives.

    Exits with 1 if a section or a headtally case failed. A missed target does not count as a
    failure.
    """
    # These variables would limit PyTorch but not headtally.
    for name in _THREAD_LIMIT_VARIABLES:
        os.environ.pop(name, None)
    from headtally.cli.terminal import StatusHandler, print_status
    from headtally.errors import HeadtallyError, require_extra

    logger = logging.getLogger(__package__)
    logger.handlers, logger.propagate = [StatusHandler()], False
    logger.setLevel(logging.INFO)
    try:
        if quick and every_image:
            raise HeadtallyError("pass --quick or --every-picture, not both")
        with require_extra("benchmark"):
            from headtally.data import open_dataset

            from .context import BenchmarkContext
            from .machine import DEVICE
            from .runner import SECTIONS, run_sections
        names = [name.strip() for name in only.split(",")] if only else list(SECTIONS)
        if unknown := [name for name in names if name not in SECTIONS]:
            raise HeadtallyError(f"unknown section {unknown[0]!r}; choose {', '.join(SECTIONS)}")
        plan = QUICK if quick else EVERY_IMAGE if every_image or DEVICE.type == "cuda" else FULL
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            context = BenchmarkContext(
                plan, open_dataset(data), Path(scratch), model or (), exports
            )
            output.mkdir(parents=True, exist_ok=True)
            sections = run_sections(context, list(dict.fromkeys(names)), output).values()
    except (HeadtallyError, OSError) as error:
        print_status(f"error: {error}")
        sys.exit(2)
    print_status(f"wrote {output / 'speed.md'}")
    headtally_timings = [
        t for s in sections for table in s.tables for t in table.timings if t.kind == "ours"
    ]
    sys.exit(any(s.error for s in sections) or any(t.error for t in headtally_timings))


def main() -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(run_benchmark)
    app()
