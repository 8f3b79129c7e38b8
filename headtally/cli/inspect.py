"""`headtally inspect`."""

from __future__ import annotations

import json
from dataclasses import asdict, astuple, fields
from pathlib import Path
from typing import Annotated, Literal

import typer

from headtally.cli.evaluate import print_table
from headtally.cli.terminal import print_status, track_progress
from headtally.concurrency import get_cpu_count, map_ordered
from headtally.errors import require_extra
from headtally.output.rows import escape_control_characters


def inspect(
    data: Annotated[Path, typer.Argument(help="Labelled images.")],
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write annotated images to this directory."),
    ] = None,
    output_format: Annotated[Literal["table", "json"], typer.Option("--format")] = "table",
) -> None:
    """Show a dataset's splits, counts and problems."""
    with require_extra("data"):
        from headtally.data import open_dataset
        from headtally.data.inspection import (
            SplitStatistics,
            build_visualization_paths,
            compute_split_statistics,
            find_duplicates,
            inspect_sample,
        )

    dataset = open_dataset(data, allow_empty=True)
    samples = dataset.samples
    visualization_paths = build_visualization_paths(samples, output) if output else {}
    inspections = map_ordered(
        lambda sample: inspect_sample(sample, visualization_paths.get(sample)),
        samples,
        get_cpu_count(),
    )
    inspected_samples = list(track_progress(inspections, len(samples), "reading"))
    decode_errors = [inspected.error for inspected in inspected_samples if inspected.error]
    problems = [*dataset.problems, *decode_errors, *find_duplicates(inspected_samples)]
    rows = compute_split_statistics(dataset)
    totals = {"images": len(samples), "heads": sum(row.heads for row in rows)}
    if output_format == "json":
        details = {"splits": [asdict(row) for row in rows], "problems": problems}
        print(json.dumps({"layout": dataset.layout} | totals | details))
    else:
        print("{}: {images} images, {heads} heads".format(dataset.layout, **totals))
        table = [
            [f.name for f in fields(SplitStatistics)],
            *([*map(str, astuple(row))] for row in rows),
        ]
        print_table(table if any(r.part for r in rows) else [[r[0], *r[2:]] for r in table])
        if any(row.split == "unused" for row in rows):
            print("unused: known duplicates, wrong labels, or images not listed in any split")
        print(f"problems: {len(problems) or 'none'}")
        for problem in problems:
            print(f"  {escape_control_characters(problem)}")
    if output:
        print_status(f"drew the points into {output}")
    elif any(sample.has_points for sample in samples):
        print_status("to see the points on the images, add --output DIR")
    if decode_errors or dataset.skipped or not totals["heads"]:
        raise typer.Exit(1)
