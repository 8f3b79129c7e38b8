"""Statistics of a series per interval. They are integers, so merging intervals is exact."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headtally.history.records import SCALE, Integers

_INDEX_BITS = 32


class Summaries(NamedTuple):
    """Columns in order of `start`. An interval without a count has no entry."""

    start: Integers
    row_count: Integers
    warning_count: Integers
    duration: Integers
    """The milliseconds that the rows represent."""
    total: Integers
    minimum: Integers
    peak: Integers
    peak_time: Integers
    """When the peak first occurred."""

    @classmethod
    def from_values(
        cls, times: Integers, warnings: Integers, durations: Integers, values: Integers
    ) -> Summaries:
        return cls(times, np.ones_like(times), warnings, durations, values, values, values, times)

    @classmethod
    def concatenate(cls, parts: Sequence[Summaries]) -> Summaries:
        empty = [np.empty(0, np.int64)] * len(cls._fields)
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    @property
    def mean(self) -> NDArray[np.float64]:
        """In people, unlike the columns, which are in hundredths."""
        return self.total / (self.row_count * SCALE)

    def sort_by_start(self) -> Summaries:
        order = np.argsort(self.start, kind="stable")
        return Summaries(*(column[order] for column in self))

    def merge_periods(self, period: int) -> Summaries:
        return self._merge_equal_starts(self.start // period * period)

    def merge_intervals(self, edges: Integers) -> Summaries:
        """Merge into the intervals between `edges`, which must enclose every entry."""
        return self._merge_equal_starts(edges[np.searchsorted(edges, self.start, "right") - 1])

    def merge_all(self) -> Summaries:
        return self.merge_intervals(self.start[:1])

    def _merge_equal_starts(self, starts: Integers) -> Summaries:
        if not len(starts):
            return self
        first_indices = np.flatnonzero(np.append(True, starts[1:] != starts[:-1]))
        # The low bits hold the negated index, so the maximum also identifies the earliest peak.
        ranks = (self.peak << _INDEX_BITS) - np.arange(len(starts))
        peak_indices = -np.maximum.reduceat(ranks, first_indices) & ((1 << _INDEX_BITS) - 1)
        return Summaries(
            starts[first_indices],
            np.add.reduceat(self.row_count, first_indices),
            np.add.reduceat(self.warning_count, first_indices),
            np.add.reduceat(self.duration, first_indices),
            np.add.reduceat(self.total, first_indices),
            np.minimum.reduceat(self.minimum, first_indices),
            self.peak[peak_indices],
            self.peak_time[peak_indices],
        )
