"""Status messages and progress bars. They go to standard error, and results to standard output."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from headtally.output.rows import escape_control_characters

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")


def print_status(message: str) -> None:
    # One write, so that a row from another thread cannot come between the text and its newline.
    text = "".join(escape_control_characters(line) + "\n" for line in message.split("\n"))
    print(text, end="", file=sys.stderr, flush=True)


class StatusHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print_status(prefix + record.getMessage())


def create_progress_bar() -> Progress:
    """Create a progress bar with the remaining time. It is disabled unless stderr is a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    return Progress(
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )


def track_progress(items: Iterable[T], total: int | None, description: str) -> Iterator[T]:
    if not sys.stderr.isatty() or total == 1:
        yield from items
        return
    with create_progress_bar() as bar:
        yield from bar.track(items, total, description=description)
