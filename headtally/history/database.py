"""The SQLite file: its schema, its version, and connections to it."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from headtally.errors import HeadtallyError
from headtally.history.times import HOUR, MINUTE, QUARTER_HOUR

APPLICATION_ID = 0x48544C59  # "HTLY"
RAW = 0
SUMMARY_PERIODS = (MINUTE, QUARTER_HOUR, HOUR)
"""Quarter-hours keep local days exact in the time zones that are not whole hours from UTC."""

# Migration N upgrades version N to N + 1. Append one for a change, and never edit a released one.
# Times and durations are in milliseconds, and values in hundredths. Keys start with the time, so
# that a commit rewrites few pages however many cameras there are.
_MIGRATIONS = (
    """
    CREATE TABLE cameras (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, every REAL NOT NULL DEFAULT 1,
        zones TEXT NOT NULL DEFAULT '[]', thresholds TEXT NOT NULL DEFAULT '[]'
    );
    CREATE TABLE series (
        id INTEGER PRIMARY KEY, camera INTEGER NOT NULL,
        zone TEXT NOT NULL, -- empty for the whole frame
        measure TEXT NOT NULL,
        condition TEXT NOT NULL, -- if not empty, the values are the durations for which it held
        UNIQUE (camera, zone, measure, condition)
    );
    CREATE TABLE days (
        start INTEGER PRIMARY KEY,
        resolution INTEGER NOT NULL DEFAULT 0 -- the shortest period that is kept, 0 for raw rows
    );
    CREATE TABLE counts (
        time INTEGER, camera INTEGER,
        serial INTEGER, -- separates equal times after the clock stepped back
        duration INTEGER NOT NULL, warning INTEGER NOT NULL, error TEXT,
        hundredths TEXT NOT NULL, -- JSON, by series.id
        PRIMARY KEY (time, camera, serial)
    ) WITHOUT ROWID;
    CREATE TABLE summaries (
        period INTEGER, start INTEGER, series INTEGER,
        row_count INTEGER NOT NULL, warning_count INTEGER NOT NULL, duration INTEGER NOT NULL,
        total INTEGER NOT NULL, minimum INTEGER NOT NULL, peak INTEGER NOT NULL,
        peak_offset INTEGER NOT NULL,
        PRIMARY KEY (period, start, series)
    ) WITHOUT ROWID;
    CREATE TABLE alerts (
        sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, time INTEGER NOT NULL,
        camera INTEGER NOT NULL, event TEXT NOT NULL
    );
    CREATE INDEX alerts_by_camera ON alerts (camera, time);
    CREATE TABLE heatmaps (
        period INTEGER, start INTEGER, camera INTEGER, row_count INTEGER NOT NULL,
        aspect REAL NOT NULL, cells BLOB NOT NULL,
        UNIQUE (period, start, camera)
    );
    CREATE TABLE frames (
        time INTEGER, camera INTEGER, jpeg BLOB NOT NULL, UNIQUE (time, camera)
    )
    """,
)
SCHEMA_VERSION = len(_MIGRATIONS)

_BUSY_TIMEOUT = 2.0  # seconds
_MAX_WAL_BYTES = 1 << 24
_MAX_READ_CACHE_KIB = 1 << 17  # all series share their pages, so each reads what the first cached


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Open `path`, and create or upgrade its schema. Another program's file is left unchanged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT, isolation_level=None)
    try:
        version = _read_version(connection, path)
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")  # a commit survives a killed process
        connection.execute(f"PRAGMA journal_size_limit = {_MAX_WAL_BYTES}")
        if version < SCHEMA_VERSION:
            with write_transaction(connection):
                _migrate_schema(connection, _read_version(connection, path))
    except BaseException:
        connection.close()
        raise
    return connection


@contextmanager
def open_for_reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a consistent, read-only snapshot. It does not block the writer."""
    with translate_errors("read", path):
        if not path.is_file():
            raise HeadtallyError(f"there is no history in {path} yet")
        uri = f"{path.absolute().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, timeout=_BUSY_TIMEOUT, uri=True)) as connection:
            connection.execute(f"PRAGMA cache_size = -{_MAX_READ_CACHE_KIB}")
            connection.execute("BEGIN")
            if _read_version(connection, path) == 0:
                raise HeadtallyError(f"there is no history in {path} yet")
            yield connection


@contextmanager
def write_transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:  # commits, or rolls back
        yield


@contextmanager
def translate_errors(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise HeadtallyError(f"cannot {verb} the history in {path}: {reason}") from error


def _read_version(connection: sqlite3.Connection, path: Path) -> int:
    application_id, version, table_count = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application_id != APPLICATION_ID and (table_count or version):
        raise HeadtallyError(f"{path} is an SQLite database, but not a headtally history")
    if version > SCHEMA_VERSION:
        raise HeadtallyError(
            f"{path} has schema version {version}, and this release reads up to "
            f"{SCHEMA_VERSION}; upgrade headtally"
        )
    return int(version)


def _migrate_schema(connection: sqlite3.Connection, version: int) -> None:
    for migration in _MIGRATIONS[version:]:
        for statement in migration.split(";"):  # `executescript` would commit first
            connection.execute(statement)
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
