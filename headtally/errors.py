"""The errors that a user can cause and fix. Each message names the cause and the remedy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class HeadtallyError(Exception):
    """The operation failed. The command line prints the message and exits with status 2."""


class InputError(HeadtallyError):
    """One image or frame cannot be counted. The others still can."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import inside the block to an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise HeadtallyError(
            f"this needs the package {error.name}, which comes with the [{extra}] extra: "
            f"in the checkout, run pip install '.[{extra}]'"
        ) from error
