"""Writes an evaluation as one HTML page, with embedded images and no scripts."""

from __future__ import annotations

import base64
import heapq
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from html import escape
from itertools import pairwise
from pathlib import Path

import numpy as np
import simplejpeg
from matplotlib.figure import Figure

from headtally.data.visualization import draw_annotations
from headtally.evaluate.metrics import Prediction, Scores, score_predictions
from headtally.evaluate.tables import (
    build_class_table,
    build_coverage_table,
    build_grouped_table,
    build_score_table,
)
from headtally.evaluate.trials import Summary, Trial
from headtally.files import write_file
from headtally.media.images import Pixels, read_image, shrink_image
from headtally.output.heatmaps import draw_heatmap
from headtally.output.rows import escape_control_characters
from headtally.runtime.counter import CountOptions

REPORT_FILENAME = "index.html"
WORST_IMAGE_COUNT = 8

_BIN_LOWER_BOUNDS = (0, 1, 10, 30, 100, 300, 1000, 3000)  # head counts
_MAX_IMAGE_SIDE = 900
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 70rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2.5rem }
.scrolls { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .25rem .8rem; border-bottom: 1px solid #d8dde4; text-align: right }
tr > :first-child { text-align: left; padding-left: 0 }
figure { margin: 0 0 1.5rem }
.pair { display: grid; gap: .5rem; grid-template-columns: repeat(auto-fit, minmax(18rem, 1fr)) }
img { width: 100% }
"""


def write_report(
    directory: Path, title: str, trials: Sequence[Trial], summary: Summary, problems: Sequence[str]
) -> Path:
    predictions = [prediction for trial in trials for prediction in trial.predictions]
    bins = score_by_crowd_size(predictions)
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<link rel="icon" href="data:,"><title>{_escape_text(title)}</title>',
        f"<style>{_STYLE}</style>",
        f"<h1>{_escape_text(title)}</h1>",
        _render_table(build_score_table(summary)),
        "<p>Errors are in people per image. A bias below zero means that people are missed. "
        "Intervals come from resampling these images, and do not apply to other scenes.</p>",
        f'<div class="pair">{_render_scatter_plot(predictions)}{_render_bar_chart(bins)}</div>',
        "<h2>Error by crowd size</h2>",
        _render_table(build_grouped_table("people", bins)),
    ]
    if summary.overall.confidence:
        page += ["<h2>Intervals of the counts</h2>", _render_table(build_coverage_table(summary))]
    if summary.classes:
        page += ["<h2>Patch classes</h2>", _render_table(build_class_table(summary.classes))]
    page += [
        "<h2>The worst images</h2><p>The labels first, then the heat map.</p>",
        *_render_worst_images(trials),
    ]
    if problems:
        items = "".join(f"<li>{_escape_text(problem)}</li>" for problem in problems)
        page.append(f"<h2>Problems in the data</h2><ul>{items}</ul>")
    write_file(directory / REPORT_FILENAME, "\n".join([*page, "</html>\n"]))
    return directory / REPORT_FILENAME


def score_by_crowd_size(predictions: Sequence[Prediction]) -> dict[str, Scores]:
    bins = defaultdict(list)
    for prediction in predictions:
        bins[
            max(
                lower_bound
                for lower_bound in _BIN_LOWER_BOUNDS
                if lower_bound <= prediction.sample.count
            )
        ].append(prediction)
    next_bounds = dict(pairwise(_BIN_LOWER_BOUNDS))
    names = {
        lower_bound: f"{lower_bound} to {next_bounds[lower_bound] - 1}"
        if lower_bound in next_bounds
        else f"{lower_bound} up"
        for lower_bound in bins
    }
    return {
        names[lower_bound] if lower_bound else "0": score_predictions(bins[lower_bound])
        for lower_bound in sorted(bins)
    }


def _render_worst_images(trials: Sequence[Trial]) -> Iterator[str]:
    candidates = (
        (prediction, trial.counter) for trial in trials for prediction in trial.predictions
    )
    for prediction, counter in heapq.nlargest(
        WORST_IMAGE_COUNT, candidates, key=lambda pair: abs(pair[0].error)
    ):
        sample, pixels = prediction.sample, read_image(prediction.sample.image)
        result = replace(counter.count(pixels, CountOptions()), count=prediction.count)
        yield (
            f"<figure><figcaption><b>{_escape_text('/'.join(sample.image.parts[-4:]))}</b>: "
            f"{sample.count:g} labelled, {prediction.count:.1f} counted "
            f"({prediction.error:+.1f})"
            '</figcaption><div class="pair">'
            + _render_photograph(
                draw_annotations(pixels, sample, _MAX_IMAGE_SIDE), "The labelled image"
            )
            + _render_photograph(
                draw_heatmap(shrink_image(pixels, _MAX_IMAGE_SIDE), result), "The heat map"
            )
            + "</div></figure>"
        )


def _render_scatter_plot(predictions: Sequence[Prediction]) -> str:
    labelled_counts, predicted_counts = (
        [p.sample.count for p in predictions],
        [p.count for p in predictions],
    )
    figure = Figure((5.4, 4.4), layout="constrained")
    limits = (0, 1.05 * max(*labelled_counts, *predicted_counts, 1))
    axes = figure.add_subplot(xlabel="labelled", ylabel="counted", xlim=limits, ylim=limits)
    axes.plot(limits, limits, color="0.6", linewidth=1)
    axes.scatter(labelled_counts, predicted_counts, 14, alpha=0.6, linewidths=0, clip_on=False)
    return _render_chart(figure, "Predicted against true")


def _render_bar_chart(bins: Mapping[str, Scores]) -> str:
    figure = Figure((5.4, 4.4), layout="constrained")
    axes = figure.add_subplot(xlabel="people labelled", ylabel="MAE, with its 95% interval")
    axes.bar(list(bins), [s.mae for s in bins.values()], 0.6, alpha=0.7)
    for index, scores in enumerate(bins.values()):
        if scores.mae_interval:
            axes.vlines(index, *scores.mae_interval, color="0.1")
    axes.tick_params("x", labelrotation=30)
    return _render_chart(figure, "Error by crowd size")


def _render_chart(figure: Figure, title: str) -> str:
    figure.suptitle(title)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=160, metadata={"Software": None})
    return _render_image_tag("png", buffer.getvalue(), title)


def _render_photograph(pixels: Pixels, description: str) -> str:
    return _render_image_tag(
        "jpeg", simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 80), description
    )


def _render_image_tag(image_format: str, content: bytes, description: str) -> str:
    encoded = base64.b64encode(content).decode()
    return f'<img alt="{description}" src="data:image/{image_format};base64,{encoded}">'


def _render_table(rows: Sequence[Sequence[str]]) -> str:
    def render_row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_escape_text(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = [render_row("th", rows[0]), *(render_row("td", row) for row in rows[1:])]
    return f'<div class="scrolls"><table>{"".join(lines)}</table></div>'


def _escape_text(text: str) -> str:
    return escape(escape_control_characters(text))
