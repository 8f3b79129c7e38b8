"""Cold starts and peak memory, each in a process of its own."""

from __future__ import annotations

import math
import random
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path

from headtally.modelcard import DEFAULT_MODEL

from ..context import BenchmarkContext
from ..networks import build_count_command, capture_output
from ..results import Check, Row, Spread, Table, check_target
from .latency import MAX_GROWTH_RATIO

_API_SCRIPT = "import headtally, sys; print(headtally.load(sys.argv[1]).count(sys.argv[2]).count)"
_COLD_START_SIZE = (1024, 768)


def measure_cold_start_and_memory(context: BenchmarkContext) -> Iterator[Table | Check]:
    plan, largest = context.plan, max(context.plan.sizes, key=math.prod)
    image, largest_image = context.write_mosaic(_COLD_START_SIZE), context.write_mosaic(largest)
    image_label, largest_label = (
        "one image of {}x{}".format(*size) for size in (_COLD_START_SIZE, largest)
    )
    large_inputs = {largest_label: largest_image} | {
        f"{n} files of mixed sizes": _create_mixed_size_directory(context, n) for n in plan.files
    }
    names = context.list_small_models() if plan.include_slow_builds else [DEFAULT_MODEL]
    environments = {name: context.create_cold_environment() for name in names}
    for name, environment in environments.items():
        model, rows = context.get_model(name).model, []
        api = [sys.executable, "-c", _API_SCRIPT, str(model.directory), str(image)]
        jobs = [
            (f"Command line, {image_label}, first use", build_count_command(model, image), 1),
            (f"Command line, {image_label}", build_count_command(model, image), plan.repeats),
            (f"Python API, {image_label}", api, plan.repeats),
        ]
        if name == DEFAULT_MODEL or not plan.samples:
            jobs += [
                (f"Command line, {each}", build_count_command(model, large_inputs[each]), 1)
                for each in large_inputs
            ]
        measurements = [
            measure_process(command, run_count, environment) for _, command, run_count in jobs
        ]
        for (description, _, _), (seconds, megabytes) in zip(jobs, measurements, strict=True):
            row: Row = {"Process": description, "Seconds": seconds, "Peak memory, MB": megabytes}
            rows.append(row)
        note = "From the interpreter's start to its exit. First use is with an empty model cache."
        yield Table(f"{name} in a new process", note, rows)
        first, cold, _, *large_measurements = measurements
        first_use_note = f"at first use, {first[0].median:.2f} s and {first[1]:.0f} MB"
        yield check_target(
            f"{name}: seconds for {image_label}, cold", cold[0], "at most", 1, first_use_note
        )
        yield check_target(f"{name}: MB for {image_label}", cold[1], "at most", 300)
        if large_measurements:
            at_largest, at_few, at_many = (megabytes for _, megabytes in large_measurements)
            yield check_target(f"{name}: MB for {largest_label}", at_largest, "at most", 1500)
            description = "{}: memory for {} files over that for {}".format(
                name, *reversed(plan.files)
            )
            yield check_target(description, at_many / at_few, "at most", MAX_GROWTH_RATIO)
    if "prm-lite" in environments:
        yield _compare_cold_starts(context, image, environments)


def _compare_cold_starts(
    context: BenchmarkContext, image: Path, environments: Mapping[str, Mapping[str, str]]
) -> Check:
    def time_start(name: str) -> float:
        command = build_count_command(context.get_model(name).model, image)
        return measure_process(command, 1, environments[name])[0].median

    rounds = range(context.plan.repeats + context.plan.extra_repeats)
    ratio = Spread.from_values([time_start("prm-lite") / time_start("hanet-lite") for _ in rounds])
    return check_target("prm-lite: cold start over hanet-lite's", ratio, "at most", 1.3)


def measure_process(
    command: Sequence[str], run_count: int, environment: Mapping[str, str]
) -> tuple[Spread, float]:
    """Return the wall time of `command` and its highest peak resident memory in MB."""
    launcher = [sys.executable, "-I", "-S", str(Path(__file__).with_name("launch.py"))]
    runs = [capture_output([*launcher, *command], environment).split() for _ in range(run_count)]
    return Spread.from_values([float(run[0]) for run in runs]), max(
        int(run[1]) for run in runs
    ) / 1e6


def _create_mixed_size_directory(context: BenchmarkContext, file_count: int) -> Path:
    """Copy `file_count` Part A test images. A larger count includes more distinct sizes."""
    directory = context.scratch / f"mixed-{file_count}"
    directory.mkdir()
    shuffled = random.Random(0).sample(context.part_a, len(context.part_a))
    for index, sample in enumerate(islice(cycle(shuffled), file_count)):
        shutil.copyfile(sample.image, directory / f"{index:05}.jpg")
    return directory
