"""Alert state and undelivered messages: tables in memory, written to SQLite by a thread.

Memory is authoritative, so a full disk or a locked file costs only durability, until it ends.
"""

from __future__ import annotations

import json
import logging
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeAlias

from headtally.errors import HeadtallyError

Tables: TypeAlias = defaultdict[str, dict[str, Any]]
"""JSON values by table and key, in insertion order."""

SCHEMA_VERSION = 1

_SCHEMA = """CREATE TABLE IF NOT EXISTS records (
    sequence INTEGER PRIMARY KEY, category TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL,
    UNIQUE (category, key))"""
_BUSY_TIMEOUT = _RETRY_INTERVAL = 1.0  # seconds
_COMMIT_TIMEOUT = 5.0
_CLOSE_TIMEOUT = 2.0

_log = logging.getLogger(__name__)


class Store:
    """Changes that are made under one acquisition of `lock` are committed in one transaction."""

    def __init__(self, path: Path | None) -> None:
        self.lock = threading.RLock()
        self.tables: Tables = defaultdict(dict)
        """Read under `lock`, and change only through `put` and `delete`."""
        self.revision = 0
        """Incremented by each change, and by `notify_change`."""
        self._path = path
        self._condition = threading.Condition(self.lock)
        self._dirty_keys: dict[tuple[str, str], None] = {}
        self._stored_keys: set[tuple[str, str]] = set()
        self._changed_revision = self._committed_revision = 0
        self._is_failing = self._is_loaded = False
        self._closed = threading.Event()

    def check_version(self) -> None:
        """Raise `HeadtallyError` if the file has a later schema version. Creates no file."""
        if self._path is not None:
            with suppress(sqlite3.Error, OSError, ValueError):  # `start` handles these
                _read_tables(self._path)

    def start(self, restore: Callable[[Tables], None]) -> None:
        """Call `restore` under `lock` with the file's tables: now, or once the file is readable.

        `restore` must `put` or `delete` each record. Nothing is written before it has run.
        """
        if self._path is not None:
            self._synchronize(self._path, restore)
            threading.Thread(
                target=self._run_writer, args=(self._path, restore), daemon=True
            ).start()

    def put(self, table: str, key: str, value: Any) -> None:
        with self.lock:
            self.tables[table][key] = value
            self._mark_dirty(table, key)

    def delete(self, table: str, key: str) -> None:
        with self.lock:
            self.tables[table].pop(key, None)
            self._mark_dirty(table, key)

    def notify_change(self) -> None:
        """Advance `revision` for a change outside the tables. It needs no commit."""
        with self.lock:
            self.revision += 1

    def wait_for_commit(self) -> None:
        """Block until all earlier changes are committed, unless the file cannot be written."""
        with self.lock:
            revision = self._changed_revision
            if self._path is not None and not self._condition.wait_for(
                lambda: self._is_failing or self._committed_revision >= revision, _COMMIT_TIMEOUT
            ):
                self._record_failure(f"no commit within {_COMMIT_TIMEOUT:g} s")

    def close(self) -> None:
        with self.lock:
            if self._is_failing:  # wait for the result of one more attempt
                self._condition.wait_for(lambda: not self._is_failing, _CLOSE_TIMEOUT)
            self.wait_for_commit()
            self._closed.set()
            self._condition.notify_all()

    def _mark_dirty(self, table: str, key: str) -> None:
        self._changed_revision = self.revision = self.revision + 1
        if self._path is not None:
            self._dirty_keys[table, key] = None
            self._condition.notify_all()

    def _run_writer(self, path: Path, restore: Callable[[Tables], None]) -> None:
        while not self._closed.wait(_RETRY_INTERVAL if self._is_failing else 0):
            with self.lock:
                self._condition.wait_for(
                    lambda: self._dirty_keys or self._is_failing or self._closed.is_set()
                )
            if self._closed.is_set():
                return
            self._synchronize(path, restore)

    def _synchronize(self, path: Path, restore: Callable[[Tables], None]) -> None:
        try:
            if not self._is_loaded:
                tables = _recover_tables(path)
                with self.lock:
                    self._stored_keys = {(name, key) for name in tables for key in tables[name]}
                    restore(tables)
                self._is_loaded = True
            self._commit_changes(path)
        except (sqlite3.Error, OSError, HeadtallyError) as error:
            with self.lock:  # deletions of records that were never stored would accumulate
                self._dirty_keys = {
                    (table, key): None
                    for table, key in self._dirty_keys
                    if key in self.tables[table] or (table, key) in self._stored_keys
                }
                self._record_failure(str(error))

    def _commit_changes(self, path: Path) -> None:
        is_missing = not path.exists()
        with self.lock:
            if is_missing:  # the file may have been deleted while it had records
                all_keys = [(table, key) for table in self.tables for key in self.tables[table]]
                self._dirty_keys = dict.fromkeys(all_keys)
            revision, dirty_keys, self._dirty_keys = self.revision, self._dirty_keys, {}
            updates = [
                (table, key, self.tables[table][key])
                for table, key in dirty_keys
                if key in self.tables[table]
            ]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with closing(_connect_database(path)) as connection, connection:
                connection.execute("BEGIN IMMEDIATE")
                connection.execute(_SCHEMA)
                connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
                connection.executemany(
                    "DELETE FROM records WHERE category = ? AND key = ?", list(dirty_keys)
                )
                connection.executemany(
                    "INSERT INTO records (category, key, value) VALUES (?, ?, ?)",
                    ((table, key, json.dumps(value)) for table, key, value in updates),
                )
        except BaseException:
            with self.lock:
                self._dirty_keys = dirty_keys | self._dirty_keys
            raise
        with self.lock:
            self._stored_keys.difference_update(dirty_keys)
            self._stored_keys.update((table, key) for table, key, _ in updates)
            was_failing, self._is_failing = self._is_failing, False
            self._committed_revision = revision
            self._condition.notify_all()
        if was_failing:
            _log.info("%s is being written again", path)

    def _record_failure(self, reason: str) -> None:
        with self.lock:
            was_failing, self._is_failing = self._is_failing, True
            self._condition.notify_all()
        if not was_failing:
            _log.warning(
                "cannot write %s: %s; alerts are delivered, but are kept only in memory",
                self._path,
                reason,
            )


def _read_tables(path: Path) -> Tables:
    tables: Tables = defaultdict(dict)
    if not path.exists():
        return tables
    with closing(_connect_database(path)) as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise HeadtallyError(
                f"{path} has schema version {version}, and this release reads version "
                f"{SCHEMA_VERSION}; upgrade headtally, or move the file away"
            )
        if version:
            query = "SELECT category, key, value FROM records ORDER BY sequence"
            for table, key, value in connection.execute(query):
                tables[table][key] = json.loads(value)
    return tables


def _recover_tables(path: Path) -> Tables:
    """Read the tables. A corrupt file is renamed, and reads as empty."""
    try:
        return _read_tables(path)
    except sqlite3.OperationalError:  # locked or unreadable, and possibly intact
        raise
    except (sqlite3.DatabaseError, ValueError) as error:
        backup_path = path.replace(path.with_name(f"{path.name}.corrupt"))
        _log.warning("%s is corrupt (%s), and was renamed to %s", path, error, backup_path.name)
        return defaultdict(dict)


def _connect_database(path: Path) -> sqlite3.Connection:
    # The default rollback journal, unlike WAL, needs no free disk space for reading.
    return sqlite3.connect(path, timeout=_BUSY_TIMEOUT, isolation_level=None)
