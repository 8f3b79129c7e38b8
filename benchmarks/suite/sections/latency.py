"""Latency and throughput by image size, and the pipeline's overhead."""

from __future__ import annotations

import io
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from headtally import Counter
from headtally.backends.base import Backend
from headtally.concurrency import map_ordered
from headtally.media.images import read_image
from headtally.modelcard import DEFAULT_MODEL
from headtally.output.rows import RowWriter, build_row

from ..context import BenchmarkContext
from ..networks import BackendWrapper, prepare_counter
from ..plan import BenchmarkPlan, Size
from ..results import Check, Row, Spread, Table, check_target
from ..timing import time_call

MAX_GROWTH_RATIO = 1.25
"""A figure is called flat if its largest value is at most this many times its smallest."""
_P99_CALLS = 100
_MAX_COMMON_PIXELS = 3840 * 2160


def time_image_sizes(context: BenchmarkContext) -> Iterator[Table | Check]:
    all_images = {size: context.write_mosaic(size) for size in context.plan.sizes}
    for name in context.list_small_models():
        has_all_sizes = name == DEFAULT_MODEL or context.plan.include_slow_cases
        images = {
            size: path
            for size, path in all_images.items()
            if has_all_sizes or math.prod(size) <= _MAX_COMMON_PIXELS
        }
        counter = context.get_model(name).create_counter()
        calls = _time_calls_interleaved(counter, images, context.plan)
        measured = [
            _build_size_row(counter, size, path, calls[size], context.plan)
            for size, path in images.items()
        ]
        note = (
            f"JPEG files, {prepare_counter(counter)[1]}. Latency is one `count` at a time, and "
            f"throughput is `count_many`. Below {_P99_CALLS} calls, p99 is the slowest. "
            "Throughput is left out where one round of it would take too long."
        )
        yield Table(f"{name} by image size", note, [row for row, _ in measured])
        cost_by_megapixels = {
            megapixels: cost
            for size, (_, cost) in zip(images, measured, strict=True)
            if (megapixels := round(math.prod(size) / 1e6, 1)) >= 1
        }
        if len(cost_by_megapixels) > 1:
            description = f"{name}: time for a pixel, slowest size over fastest"
            figure, span = (
                max(cost_by_megapixels.values()) / min(cost_by_megapixels.values()),
                (min(cost_by_megapixels), max(cost_by_megapixels)),
            )
            yield check_target(
                description,
                figure,
                "at most",
                MAX_GROWTH_RATIO,
                "{:g} to {:g} megapixels".format(*span),
            )


def measure_overhead(context: BenchmarkContext) -> Iterator[Table | Check]:
    images, rows = context.sample_images("overhead"), []
    for name in context.list_small_models():
        stages = _prepare_stages(context.get_model(name).create_counter(), images)
        rounds = [
            [time_call(function) for function in stages.values()]
            for _ in range(2 + context.plan.repeats)
        ]
        del rounds[0]
        ratio = Spread.from_values(
            [end_to_end / (decoder + network) for decoder, network, end_to_end in rounds]
        )
        row: Row = {"Model": name, "Images": len(images)}
        for stage, seconds in zip(stages, zip(*rounds, strict=True), strict=True):
            row[f"{stage}, ms"] = Spread.from_values(
                [1000 * each / len(images) for each in seconds]
            )
        rows.append(row | {"Ratio": ratio})
        description = f"{name}: file to row, over the network and the decoder alone"
        yield check_target(description, ratio, "at most", 1.25)
    note = "Warm, for one image. All stages use the same number of threads."
    yield Table("Pipeline overhead", note, rows)


def _time_calls_interleaved(
    counter: Counter, images: Mapping[Size, Path], plan: BenchmarkPlan
) -> dict[Size, list[float]]:
    """Return the seconds of each size's first call, then of its interleaved warm calls."""
    count_functions = {size: partial(counter.count, path) for size, path in images.items()}
    calls = {size: [time_call(count)] for size, count in count_functions.items()}
    rounds = 1 + plan.repeats
    for _ in range(rounds):
        for size, count in count_functions.items():
            times: list[float] = []
            while sum(times) < plan.latency_seconds / rounds:
                times.append(time_call(count))
            # The first call of a round includes the cost of the shape change.
            calls[size] += times[1:] or times
    return calls


def _build_size_row(
    counter: Counter, size: Size, path: Path, calls: Sequence[float], plan: BenchmarkPlan
) -> tuple[Row, float]:
    """Return the table row and the milliseconds per megapixel."""
    (first, *times), count_many = calls, prepare_counter(counter)[0]
    concurrent_images = counter.backend.workers * counter.estimator.images_per_batch
    copies = [path] * concurrent_images * math.ceil(len(times) / concurrent_images)
    median, rate = 1000 * float(np.median(times)), None
    if concurrent_images * median / 1000 <= 2 * plan.latency_seconds:
        list(count_many(copies[:concurrent_images]))
        rate = len(copies) / time_call(lambda: list(count_many(copies)))
    cost = median / math.prod(size) * 1e6
    row: Row = {
        "Size": "{}x{}".format(*size),
        "Calls": len(times),
        "First, ms": 1000 * first,
        "Median, ms": median,
        "p99, ms": 1000 * float(np.percentile(times, 99, method="higher")),
        "ms per megapixel": cost,
        "Images per second": rate,
    }
    return row, cost


class _Recorder(BackendWrapper):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.calls: list[Callable[[], object]] = []

    def after_run(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        device_outputs: Collection[str],
        outputs: dict[str, Any],
    ) -> None:
        self.calls.append(
            partial(
                self._backend.run,
                graph,
                inputs,
                device_outputs=device_outputs,
                single_threaded=True,
            )
        )


def _prepare_stages(counter: Counter, images: Sequence[Path]) -> dict[str, Callable[[], object]]:
    recorder, workers = _Recorder(counter.backend), counter.backend.workers
    deque(Counter(counter.card, recorder).count_many(images), 0)

    def end_to_end() -> None:
        writer = RowWriter(io.StringIO(), "jsonl")
        for result in counter.count_many(images):
            writer.write(build_row(result))

    return {
        "Decoder": lambda: deque(map_ordered(read_image, images, workers), 0),
        "Network": lambda: deque(map_ordered(lambda call: call(), recorder.calls, workers), 0),
        "File to row": end_to_end,
    }
