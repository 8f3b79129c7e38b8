"""Formats scores as a header and rows of strings, for the terminal and the HTML report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple

from headtally.evaluate.classes import ClassScores
from headtally.evaluate.metrics import Scores
from headtally.evaluate.trials import Summary
from headtally.intervals import Interval


def build_score_table(summary: Summary) -> list[list[str]]:
    if len(summary.parts) == 1:
        return build_grouped_table("", {"all": summary.overall})
    rows = (
        build_grouped_table("", summary.parts)
        + build_grouped_table("", {"all": summary.overall})[1:]
    )
    mae, rmse = (f"{value:.2f}" for value in summary.mean_of_parts.values())
    return [*rows, ["mean of parts", "", mae, "", rmse, "", ""]]


def build_grouped_table(heading: str, scores: Mapping[str, Scores]) -> list[list[str]]:
    return [[heading, "images", "MAE", "95% interval", "RMSE", "95% interval", "bias"]] + [
        [
            *(name, str(s.images)),
            *(f"{s.mae:.2f}", _format_interval(s.mae_interval)),
            *(f"{s.rmse:.2f}", _format_interval(s.rmse_interval)),
            f"{s.bias:+.2f}",
        ]
        for name, s in scores.items()
    ]


def build_coverage_table(summary: Summary) -> list[list[str]]:
    parts = list(summary.parts.items()) if len(summary.parts) > 1 else []
    return [["90% intervals", "coverage", "without a warning", "warnings", "median width"]] + [
        [name, *map(_format_percent, astuple(scores.confidence))]
        for name, scores in [*parts, ("all", summary.overall)]
        if scores.confidence
    ]


def build_class_table(classes: Mapping[str, ClassScores]) -> list[list[str]]:
    return [["class", "patches", "precision", "recall"]] + [
        [name, str(s.patches), _format_percent(s.precision), _format_percent(s.recall)]
        for name, s in classes.items()
    ]


def _format_interval(interval: Interval | None) -> str:
    return "{:.1f} to {:.1f}".format(*interval) if interval else "-"


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"
