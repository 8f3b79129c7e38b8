"""Deletion of what has expired.

Retention counts the UTC days that have rows, and not calendar days. A clock that jumps years ahead
therefore costs one day, and not the whole history.
"""

from __future__ import annotations

import sqlite3

from headtally.history.settings import HistoryConfig
from headtally.history.times import DAY, HOUR, MINUTE, QUARTER_HOUR


def delete_expired(connection: sqlite3.Connection, settings: HistoryConfig, now: int) -> bool:
    """Delete a bounded portion, so that the transaction is short. Return whether there was any."""
    query = "SELECT start FROM days WHERE start <= ? ORDER BY start DESC"
    days = [start for (start,) in connection.execute(query, (now,))]

    def delete_oldest(table: str, column: str, cutoff: int, span: int, where: str = "1") -> int:
        oldest = f"(SELECT min({column}) FROM {table} WHERE {where})"
        statement = f"DELETE FROM {table} WHERE {where} AND {column} < min(?, {oldest} + ?)"
        return connection.execute(statement, (cutoff, span)).rowcount

    def set_resolution(cutoff: int, resolution: int) -> None:
        statement = "UPDATE days SET resolution = ?1 WHERE start < ?2 AND resolution < ?1"
        connection.execute(statement, (resolution, cutoff))

    # Frames show people, so they expire by the calendar.
    frame_age = settings.frame_days * DAY
    deleted_count = delete_oldest("frames", "time", now - frame_age, HOUR)
    connection.execute("DELETE FROM frames WHERE time > ?", (now + frame_age,))
    if len(days) > settings.raw_days:
        set_resolution(cutoff := days[settings.raw_days], MINUTE)
        deleted_count += delete_oldest("counts", "time", cutoff, 10 * MINUTE)
    if len(days) > settings.minute_days:
        set_resolution(cutoff := days[settings.minute_days], QUARTER_HOUR)
        deleted_count += delete_oldest("summaries", "start", cutoff, 2 * HOUR, f"period = {MINUTE}")
        deleted_count += delete_oldest("heatmaps", "start", cutoff, DAY, f"period = {HOUR}")
    if len(days) > settings.hour_days + 1:
        # Whole days, so that a query never sees part of one.
        cutoff = days[-2]
        for table, period in (("summaries", QUARTER_HOUR), ("summaries", HOUR), ("heatmaps", DAY)):
            statement = f"DELETE FROM {table} WHERE period = ? AND start < ?"
            connection.execute(statement, (period, cutoff))
        connection.execute("DELETE FROM alerts WHERE time < ?", (cutoff,))
        deleted_count += connection.execute("DELETE FROM days WHERE start < ?", (cutoff,)).rowcount
    return deleted_count > 0
