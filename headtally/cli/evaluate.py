"""`headtally evaluate`."""

from __future__ import annotations

import json
import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from headtally.cli.options import (
    BackendOption,
    ModelOption,
    PrecisionOption,
    ScaleOption,
    VerifyOption,
)
from headtally.cli.terminal import print_status, track_progress
from headtally.errors import require_extra
from headtally.modelcard import DEFAULT_MODEL
from headtally.output.rows import escape_control_characters
from headtally.runtime.loading import load

if TYPE_CHECKING:
    from headtally.data import Dataset
    from headtally.evaluate.trials import Summary

FoldsOption = Annotated[
    int | None, typer.Option(help="Cross-validate with this many folds, one model per fold.")
]

_MAX_LOGGED_PROBLEMS = 10

log = logging.getLogger(__name__)


def evaluate(
    data: Annotated[Path, typer.Argument(help="Images with labelled heads or plain totals.")],
    model: ModelOption = DEFAULT_MODEL,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "auto",
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        typer.Option(help="Default: test, if the dataset has one."),
    ] = None,
    output_format: Annotated[Literal["table", "json"], typer.Option("--format")] = "table",
    report: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write an HTML page into this directory.")
    ] = None,
    scale: ScaleOption = 1.0,
    verify: VerifyOption = True,
    folds: FoldsOption = None,
    confidence: Annotated[
        bool, typer.Option("--confidence", help="Also score the counts' intervals and warnings.")
    ] = False,
) -> None:
    """Score a model on labelled images."""
    with require_extra("data"):
        from headtally.evaluate.trials import run_trials, summarise_trials

        if report:
            from headtally.evaluate.report import write_report

            report.mkdir(parents=True, exist_ok=True)

    dataset = read_dataset(data)
    split_name = split or ("test" if folds else _select_default_split(dataset))
    open_counter = partial(
        load,
        backend=backend,
        precision=precision,
        scale=scale,
        verify=verify,
        confidence=confidence,
    )
    track = partial(track_progress, description="counting")
    trials = run_trials(dataset, model, split_name, folds, open_counter, track)
    summary, loaded_backend = summarise_trials(trials), trials[0].counter.backend
    skipped_count = sum(bool(folds) or split_name in ("all", name) for name in dataset.skipped)
    runtime = f"{loaded_backend.name} in {loaded_backend.precision}"
    title = f"{model} on {dataset.name}, {split_name} split, by {runtime}"
    if output_format == "json":
        fields = asdict(summary)
        run_details = {
            "backend": loaded_backend.name,
            "precision": loaded_backend.precision,
            "model": model,
            "split": split_name,
        }
        extra_fields = {"mean_of_parts": summary.mean_of_parts, "left_out": skipped_count}
        print(json.dumps(fields.pop("overall") | run_details | fields | extra_fields))
    else:
        print_status(title)
        print_scores(summary)
    if report:
        print_status(f"wrote {write_report(report, title, trials, summary, dataset.problems)}")
    if skipped_count:
        print_status(
            f"warning: the scores exclude {skipped_count} labelled images that could not be used"
        )
        raise typer.Exit(1)


def read_dataset(data: Path) -> Dataset:
    from headtally.data import open_dataset

    dataset = open_dataset(data)
    for problem in dataset.problems[:_MAX_LOGGED_PROBLEMS]:
        log.warning("%s", problem)
    if (omitted_count := len(dataset.problems) - _MAX_LOGGED_PROBLEMS) > 0:
        log.warning("and %d more; `headtally inspect` lists them", omitted_count)
    return dataset


def print_scores(summary: Summary) -> None:
    from headtally.evaluate.tables import build_class_table, build_coverage_table, build_score_table

    print_table(build_score_table(summary))
    if summary.overall.confidence:
        print()
        print_table(build_coverage_table(summary))
    if summary.classes:
        print()
        print_table(build_class_table(summary.classes))


def print_table(rows: list[list[str]]) -> None:
    """Print `rows` with the first column left-aligned and the others right-aligned."""
    rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print("  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]).rstrip())


def _select_default_split(dataset: Dataset) -> str:
    if "test" in dataset.splits:
        return "test"
    if dataset.has_own_validation:
        print_status("the data has no test split, so its validation split is scored")
        return "val"
    print_status(
        "the data has no test split, so every image is scored; for a model that was trained "
        "on them, use --split val"
    )
    return "all"
