"""The `--output` file: written, replaced or resumed without losing the user's data.

The rows are the record of what is done. A hidden file next to them holds the settings, so that
counts made with different settings are never mixed, and the videos that a kill interrupted.
"""

from __future__ import annotations

import json
import logging
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from headtally.batch.counter_options import VERIFIER_KEY
from headtally.batch.resume import RESTART_HINT, ResumeState
from headtally.batch.row_reader import RowReader
from headtally.errors import HeadtallyError
from headtally.files import write_file
from headtally.output.rows import (
    OPTIONAL_COLUMNS,
    VIDEO_COLUMNS,
    Format,
    Row,
    RowWriter,
    format_table_line,
)

_UNFINISHED_KEY = "unfinished_videos"

log = logging.getLogger(__name__)


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device, or the file that standard output is redirected to."""
    with suppress(OSError):
        is_device_link = os.path.abspath(path).startswith(("/dev/", "/proc/"))
        if is_device_link and any(os.path.samestat(path.stat(), os.fstat(fd)) for fd in (1, 2)):
            return True
    return path.exists() and not path.is_file()


@contextmanager
def open_output_file(
    path: Path,
    output_format: Format,
    columns: Sequence[str],
    settings: Mapping[str, object],
    resume: bool,
) -> Iterator[OutputFile]:
    """Lock and check the regular file `path`. It is not modified until a row is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_for_append(path) as file:
        _lock_file(file, path)
        output = OutputFile(file, path, output_format, columns, settings, resume)
        yield output
        output.finish()


def open_for_append(path: Path) -> TextIO:
    return path.open("a", encoding="utf-8", errors="surrogateescape", newline="")


class OutputFile:
    def __init__(
        self,
        file: TextIO,
        path: Path,
        output_format: Format,
        columns: Sequence[str],
        settings: Mapping[str, object],
        resume: bool,
    ) -> None:
        self._file, self._path, self._format, self._columns = file, path, output_format, columns
        target = path.resolve()
        self._settings_path = target.with_name(f".{target.name}.settings")
        self._settings = json.loads(json.dumps({"--format": output_format, **settings}))
        self._writer: RowWriter | None = None
        self._deferred_rows: deque[Row] = deque()
        self._kept_bytes, self._would_discard_rows = 0, False
        self.state = ResumeState(output_format)
        self.has_unknown_settings = False
        """Whether there are rows to resume, but no settings file."""
        self._read_rows(resume)
        if self.state.row_count:
            self._read_settings()

    def write(self, row: Row) -> None:
        """Append `row`. Failures are deferred until a count justifies replacing earlier rows."""
        self._deferred_rows.append(row)
        if self._would_discard_rows and row["count"] is None:
            return
        self._writer = self._writer or self._start_writing()
        while self._deferred_rows:
            self._writer.write(self._deferred_rows.popleft())
        if row["count"] is None and "frame" not in row:
            self.state.resumed_videos.discard(self.state.format_source(row["source"]))
        if row["warning"] and self._format == "csv" and "warning" not in self._columns:
            log.warning("%s: %s", row["source"], row["warning"])

    def finish(self) -> None:
        if self._would_discard_rows:
            lines = "\n".join(map(format_table_line, self._deferred_rows))
            log.warning("no input was counted, so %s is unchanged\n%s", self._path, lines)
            return
        self._writer = self._writer or self._start_writing()
        self._file.flush()
        os.fsync(self._file.fileno())
        if self.state.resumed_videos:
            self.state.unfinished_videos -= self.state.resumed_videos
            self._write_settings()

    def _start_writing(self) -> RowWriter:
        # In this order, a kill never leaves rows next to the settings of other rows.
        self._file.truncate(self._kept_bytes)
        self._would_discard_rows = False
        self._write_settings()
        return RowWriter(self._file, self._format, self._columns, header=not self._kept_bytes)

    def _read_rows(self, resume: bool) -> None:
        with self._path.open("rb") as file:
            reader = RowReader(file)
            try:
                for row in reader:
                    if resume:
                        self.state.add_row(row)
                    else:
                        self._would_discard_rows = True
            except ValueError as error:
                raise HeadtallyError(
                    f"line {max(1, reader.line_number)} of {self._path} is not a row written by "
                    "headtally, so the file is left unchanged; give another --output, or delete it"
                ) from error
        if self.state.row_count:
            self._check_layout(reader)
            self._kept_bytes, self._columns = reader.byte_count, reader.columns or self._columns

    def _check_layout(self, reader: RowReader) -> None:
        if reader.format == "csv":
            required = {*self._columns} - {"warning"}  # older files have no such column
            matches = required <= {*reader.columns} <= {*self._columns, *VIDEO_COLUMNS}
        else:
            has_zones = any(name.startswith("zone:") for name in self._columns)
            matches = has_zones == ("zones" in reader.fields) and all(
                (name in self._columns) == (name in reader.fields) for name in OPTIONAL_COLUMNS
            )
        if reader.format != self._format or not matches:
            raise HeadtallyError(
                f"line 1 of {self._path} has another format or other columns than this command "
                f"writes; use the same --format, --zones, --confidence and --points, {RESTART_HINT}"
            )

    def _read_settings(self) -> None:
        stored: dict[str, Any] = self._settings
        self.has_unknown_settings = not self._settings_path.is_file()
        try:
            if not self.has_unknown_settings:
                stored = dict(json.loads(self._settings_path.read_bytes()))
            unfinished = {*stored.get(_UNFINISHED_KEY, ())}
        except (ValueError, TypeError) as error:
            raise HeadtallyError(f"{self._settings_path} is damaged; delete it") from error
        flags = [name for name in self._settings | stored if name.startswith("--")]
        if VERIFIER_KEY in stored:
            flags.append(VERIFIER_KEY)
        elif not stored.get("--no-verify"):  # the first release had no verifier, and neither key
            flags.remove("--no-verify")
            if self._settings[VERIFIER_KEY]:
                log.warning(
                    "the rows in %s predate the verifier, so new rows may count fewer false "
                    "positives; --no-verify keeps them comparable",
                    self._path,
                )
        if changed := [name for name in flags if stored.get(name) != self._settings.get(name)]:
            raise HeadtallyError(
                f"the rows to resume were made with another {', '.join(changed)}; "
                f"use the same, {RESTART_HINT}"
            )
        if self.state.last_row:
            unfinished.add(self.state.last_row.source)
        self.state.unfinished_videos = unfinished & self.state.last_frames.keys()

    def _write_settings(self) -> None:
        if self._format == "table":  # a table cannot be resumed
            self._settings_path.unlink(missing_ok=True)
            return
        unfinished = {_UNFINISHED_KEY: sorted(self.state.unfinished_videos)}
        write_file(self._settings_path, json.dumps(self._settings | unfinished))


def _lock_file(file: TextIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise HeadtallyError(f"another headtally is writing {path}; wait for it") from error
