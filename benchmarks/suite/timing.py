"""Interleaved timing, so that a change in the machine's load affects all cases equally."""

from __future__ import annotations

import gc
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from headtally.media.images import read_pixel_count

from .results import NOT_INSTALLED, Row, Spread, Timing, format_root_cause

CountFunction: TypeAlias = Callable[[Sequence[Path]], Iterable[float]]
"""Maps files to counts. A count is on the host, so the GPU has finished when it is yielded."""

SHORT_PASS_SECONDS = 1.0
_PAUSE_SECONDS = 0.05  # lets the previous case's threads stop spinning

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchmarkCase:
    name: str
    kind: Literal["ours", "default", "tuned"]
    prepare: Callable[[], tuple[CountFunction, str]]
    """Returns the count function and its precision."""
    images: Sequence[Path]
    timeout: float = math.inf
    """Seconds after which a pass is aborted."""


def time_interleaved(
    cases: Sequence[BenchmarkCase], warm_up: Sequence[Path], repeats: int, extra: int = 0
) -> list[Timing]:
    """Set up each case, then run all of them 1 + `repeats` times. A failed case is dropped.

    Short passes are noisy, so those cases run `extra` more rounds.
    """
    timings = [Timing(r.name, r.kind, len(r.images), count_pixels(r.images)) for r in cases]
    count_functions: dict[int, CountFunction] = {}
    for round_index in range(2 + repeats + extra):
        for index, (case, timing) in enumerate(zip(cases, timings, strict=True)):
            if timing.error or (
                round_index > 1 + repeats and min(timing.passes) >= SHORT_PASS_SECONDS
            ):
                continue
            try:
                if round_index == 0:
                    count_functions[index] = _set_up_case(case, timing, warm_up)
                else:
                    _run_pass(case, timing, count_functions[index])
            except Exception as error:  # a third-party library may raise anything
                timing.error = format_root_cause(error)
                log.info("  %s: %s", case.name, timing.error)
    gc.collect()
    return timings


def compute_speedup(ours: Timing, baseline: Timing | None, first: bool = False) -> Spread | None:
    """Return the speed-up of `ours`, paired by round: the warm rounds, or the `first`.

    If the two cases counted different images, the baseline's time is scaled by pixels.
    """
    if baseline is None or ours.error or baseline.error:
        return None
    pass_pairs = list(zip(ours.passes, baseline.passes, strict=False))
    selected = pass_pairs[:1] if first else pass_pairs[1:]
    return Spread.from_values(
        [
            baseline_seconds / baseline.pixels * ours.pixels / own_seconds
            for own_seconds, baseline_seconds in selected
        ]
    )


def find_fastest(timings: Iterable[Timing], first: bool = False) -> Timing | None:
    def get_seconds_per_pixel(timing: Timing) -> float:
        return (timing.passes[0] if first else timing.get_warm_spread().median) / timing.pixels

    return min(
        (each for each in timings if not each.error), key=get_seconds_per_pixel, default=None
    )


def build_timing_row(timing: Timing) -> Row:
    if timing.error:
        prefix = "" if timing.error.startswith(NOT_INSTALLED) else "failed: "
        return {"Case": timing.name, "Note": prefix + timing.error}
    return {
        "Case": timing.name,
        "Precision": timing.precision,
        "Images": timing.pictures,
        "Set-up, s": timing.setup,
        "First pass, ms": 1000 * timing.passes[0] / timing.pictures,
        "Warm, ms": timing.get_warm_ms_per_image(),
    }


def count_pixels(paths: Iterable[Path]) -> int:
    return sum(map(read_pixel_count, paths))


def time_call(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def _set_up_case(case: BenchmarkCase, timing: Timing, warm_up: Sequence[Path]) -> CountFunction:
    started = time.perf_counter()
    count, timing.precision = case.prepare()
    list(count(warm_up))
    timing.setup = time.perf_counter() - started
    log.info("  %s: set up in %.1f s", case.name, timing.setup)
    return count


def _run_pass(case: BenchmarkCase, timing: Timing, count: CountFunction) -> None:
    time.sleep(_PAUSE_SECONDS)
    counts, started = [], time.perf_counter()
    for value in count(case.images):
        counts.append(value)
        elapsed = time.perf_counter() - started
        if elapsed > case.timeout and len(counts) < timing.pictures:
            raise TimeoutError(f"{len(counts)} of {timing.pictures} images took {elapsed:.0f} s")
    timing.passes.append(time.perf_counter() - started)
    if len(counts) != timing.pictures or not all(map(math.isfinite, counts)):
        raise ValueError("the case did not return a finite count for each image")
    timing.counts = counts
