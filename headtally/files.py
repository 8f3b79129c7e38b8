"""Atomic file writes: a killed process leaves the old file or the new one, never a partial one."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO

_TOKEN_LENGTH = 12
_TEMPORARY_PATTERN = f".{'[0-9a-f]' * _TOKEN_LENGTH}.partial*"


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file next to `path`, and rename it to `path` if the block succeeds.

    A process's first write to a directory deletes the temporary files that killed writers left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with _create_temporary_file(path.parent.absolute(), path.suffix) as temporary:
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    """Write bytes, or text as UTF-8, through `replace_atomically`."""
    with replace_atomically(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def get_cache_directory() -> Path:
    """Return the directory for compiled models and engines: `HEADTALLY_CACHE`, or the XDG cache."""
    if configured := os.environ.get("HEADTALLY_CACHE"):
        return Path(configured)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headtally"


@contextmanager
def _create_temporary_file(directory: Path, suffix: str) -> Iterator[Path]:
    """The file is locked during the block. The kernel releases the lock if the process dies."""
    _delete_orphaned_files(directory)
    while True:
        path = directory / f".{uuid.uuid4().hex[:_TOKEN_LENGTH]}.partial{suffix}"
        with path.open("xb") as file:
            if sys.platform == "win32":
                file.close()  # Windows cannot rename an open file
            with suppress(OSError):  # without locks, no process can classify it as orphaned either
                _lock_file(file, blocking=True)
            if path.exists():  # another process may have deleted it before it was locked
                yield path
                return


@lru_cache(4096)  # once per directory: listing it for each of its files would be quadratic
def _delete_orphaned_files(directory: Path) -> None:
    for path in directory.glob(_TEMPORARY_PATTERN):
        with suppress(OSError), path.open("rb+") as file:
            _lock_file(file, blocking=False)
            path.unlink()


def _lock_file(file: IO[bytes], blocking: bool) -> None:
    """Take an exclusive lock, or raise `OSError`."""
    if sys.platform == "win32":
        raise OSError("Windows has no advisory locks")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
