"""`headtally count`."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import typer

from headtally.backends.registry import is_gpu_backend
from headtally.batch.artifacts.options import ArtifactOptions, PrelabelFormat
from headtally.batch.artifacts.prelabel_copies import find_media_without_copies
from headtally.batch.counter_options import CounterOptions
from headtally.batch.items import Job
from headtally.batch.jobs import JobOptions, count_jobs
from headtally.batch.output_file import OutputFile, is_stream, open_for_append, open_output_file
from headtally.batch.resume import ResumeState, verify_by_recounting
from headtally.cli.options import (
    BackendOption,
    ModelOption,
    PrecisionOption,
    ScaleOption,
    VerifyOption,
)
from headtally.cli.terminal import print_status, track_progress
from headtally.errors import HeadtallyError
from headtally.geometry.zones import read_zones
from headtally.media.aspect import parse_aspect
from headtally.media.discovery import is_video
from headtally.media.images import IMAGE_SUFFIXES
from headtally.modelcard import DEFAULT_MODEL
from headtally.output.rows import Format, Row, RowWriter, build_columns
from headtally.runtime.counter import Counter

_FORMAT_BY_SUFFIX: dict[str, Format] = {".csv": "csv", ".jsonl": "jsonl", ".json": "jsonl"}
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods")
_MAX_PREFETCHED_PATHS = 10_000  # listed up front, for the progress bar and the CSV header


def count(
    inputs: Annotated[
        list[Path], typer.Argument(help="Images, videos, or directories of them.", readable=False)
    ],
    model: ModelOption = DEFAULT_MODEL,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "auto",
    output_format: Annotated[
        Format | None,
        typer.Option("--format", help="By default, from --output's suffix, or a table."),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Write the rows to this file.")] = None,
    heatmaps: Annotated[
        Path | None, typer.Option(help="Write heat maps to this directory.")
    ] = None,
    density_maps: Annotated[
        Path | None, typer.Option(help="Write density maps, as NumPy files, to this directory.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Write a page with each count's evidence to this directory.")
    ] = None,
    blur_heads: Annotated[
        bool,
        typer.Option(
            "--blur-heads",
            help="Blur counted heads in --report and --heatmaps. Uncounted heads stay visible.",
        ),
    ] = False,
    prelabels: Annotated[
        Path | None,
        typer.Option(help="Write the images and their model-labelled points to this directory."),
    ] = None,
    prelabel_format: Annotated[
        PrelabelFormat, typer.Option(help="The labelling tool that --prelabels is for.")
    ] = "cvat",
    confidence: Annotated[
        bool | None,
        typer.Option(help="Add a 90% interval, and warn of unreliable counts. On with --report."),
    ] = None,
    points: Annotated[
        bool, typer.Option("--points", help="Add the position of each counted head.")
    ] = False,
    zones: Annotated[Path | None, typer.Option(help="Count the zones in this JSON file.")] = None,
    scale: ScaleOption = 1.0,
    verify: VerifyOption = True,
    aspect: Annotated[
        str | None,
        typer.Option(metavar="W:H", help="Stretch every input to this display ratio, e.g. 16:9."),
    ] = None,
    every: Annotated[
        float, typer.Option(metavar="SECONDS", help="Count one frame per interval. 0 counts all.")
    ] = 0,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep --output's rows, and count the rest.")
    ] = False,
    ray: Annotated[bool, typer.Option("--ray", help="Count on a Ray cluster.")] = False,
    ray_address: Annotated[
        str | None,
        typer.Option(envvar="RAY_ADDRESS", help="With --ray. By default a local cluster starts."),
    ] = None,
) -> None:
    """Count the people in each image and video frame: one row each, in order."""
    if every != 0 and not 0.001 <= every < math.inf:
        raise HeadtallyError(f"--every takes seconds from 0.001 up, or 0 for all, not {every:g}")
    if blur_heads and not (report or heatmaps):
        raise HeadtallyError("--blur-heads needs --report or --heatmaps")
    if prelabel_format != "cvat" and not prelabels:
        raise HeadtallyError("--prelabel-format needs --prelabels")
    if points and output_format == "table":
        raise HeadtallyError("a table cannot hold --points; use --format jsonl or csv")
    artifacts = ArtifactOptions(heatmaps, density_maps, report, prelabels, blur_heads)
    counter_options = CounterOptions(model, backend, precision, scale, verify)
    options = JobOptions(
        zones=read_zones(zones) if zones else (),
        every=every,
        confidence=report is not None if confidence is None else confidence,
        points=points,
        artifacts=artifacts,
        aspect=None if aspect is None else parse_aspect(aspect),
    )
    paths = find_media_without_copies(inputs)
    first_paths = list(islice(paths, _MAX_PREFETCHED_PATHS))
    if not first_paths:
        raise HeadtallyError(f"no images or videos in {inputs[0]}")
    suffix = output.suffix.lower() if output else ""
    output_format = output_format or _FORMAT_BY_SUFFIX.get(suffix, "jsonl" if points else "table")
    _check_output(output, output_format, [*inputs, *([zones] if zones else [])], resume)
    only_images = len(first_paths) < _MAX_PREFETCHED_PATHS and not any(map(is_video, first_paths))
    columns = build_columns(
        options.zones, not only_images, confidence=options.confidence, points=points
    )
    counter = counter_options.load_counter()
    print_status(describe_counter(counter))
    settings = counter_options.get_settings(counter) | options.get_settings()
    with ExitStack() as stack:
        writer: RowWriter | OutputFile
        if output is None or is_stream(output):
            stream = stack.enter_context(open_for_append(output)) if output else sys.stdout
            writer, state = RowWriter(stream, output_format, columns), ResumeState(output_format)
        else:
            writer = stack.enter_context(
                open_output_file(output, output_format, columns, settings, resume)
            )
            state = writer.state
            if writer.has_unknown_settings:
                verify_by_recounting(state, counter, options)
        all_jobs: Iterable[Job] = artifacts.create_jobs(chain(first_paths, paths), settings)
        if report or prelabels:
            from headtally.batch.artifacts.assembly import assemble_artifacts

            all_jobs = list(all_jobs)
            stack.enter_context(
                assemble_artifacts(all_jobs, options, prelabel_format, counter_options, counter)
            )
        jobs = state.filter_remaining_jobs(all_jobs, artifacts)
        if state.row_count:
            print_status(f"resuming after {state.row_count} rows")
        if ray:
            rows = _count_on_ray(counter_options.resolve(counter), jobs, options, ray_address)
        else:
            rows = count_jobs(counter, jobs, options)
        total = max(0, len(first_paths) - state.row_count) if only_images else None
        has_failures = state.has_failures
        for row in track_progress(rows, total, "counting"):
            writer.write(row)
            has_failures |= row["count"] is None
    raise typer.Exit(int(has_failures))


def describe_counter(counter: Counter) -> str:
    return f"{counter.card.architecture} on {counter.backend.name} in {counter.backend.precision}"


def _check_output(
    output: Path | None, output_format: Format, inputs: list[Path], resume: bool
) -> None:
    if resume and (output is None or output_format == "table" or is_stream(output)):
        raise HeadtallyError("--resume needs --output to be a file of CSV or JSON lines")
    if output is not None and output.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise HeadtallyError(f"{output} would not be a workbook; write a .csv file, and open that")
    if output is not None and (
        output.suffix.lower() in IMAGE_SUFFIXES
        or is_video(output.name)
        or os.path.realpath(output) in map(os.path.realpath, inputs)
    ):
        raise HeadtallyError(
            f"--output would overwrite {output}, an image, video or input; name a file for rows"
        )


def _count_on_ray(
    counter_options: CounterOptions, jobs: Iterable[Job], options: JobOptions, address: str | None
) -> Iterator[Row]:
    from headtally.batch.ray_cluster import count_on_ray

    options = replace(options, base_directory=os.getcwd())
    gpu = is_gpu_backend(counter_options.backend)
    return count_on_ray(counter_options.load_counter, jobs, options, address, gpu)
