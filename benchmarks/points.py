"""Measure how well points match labelled heads, and the time that they add to a count.

python benchmarks/points.py accuracy ShanghaiTech --split test
python benchmarks/points.py speed ShanghaiTech
"""

from __future__ import annotations

import json
import statistics
import time
from pathlib import Path

import numpy as np
import simplejpeg
import typer
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial.distance import cdist

import headtally
from headtally.data import Points, open_dataset
from headtally.geometry.points import locate_points
from headtally.media.images import read_image
from headtally.modelcard import DEFAULT_MODEL
from headtally.output.rows import build_row

MATCH_DISTANCE = 8  # pixels

_HEAD_COUNT = 2000
_MOSAICS = ((1, 1), (2, 2), (5, 2))  # rows and columns of copies of one image

app = typer.Typer(add_completion=False)


def count_matches(points: Points, labels: Points) -> int:
    """Return the size of the largest one-to-one matching within `MATCH_DISTANCE`."""
    is_near = csr_matrix(cdist(points, labels) <= MATCH_DISTANCE)
    return int((maximum_bipartite_matching(is_near) >= 0).sum())


@app.command("accuracy")
def measure_accuracy(root: Path, split: str = "val", model: str = DEFAULT_MODEL) -> None:
    """Print precision, recall and F1 over all heads of each part, and the mean F1 per image."""
    counter = headtally.load(model, points=True)
    for part in ("part_A", "part_B"):
        samples, totals = open_dataset(root / part).split(split), []
        for sample, result in zip(
            samples, counter.count_many(s.image for s in samples), strict=True
        ):
            assert result.points is not None, result.error
            match_count = count_matches(result.points, sample.points)
            totals.append((match_count, len(result.points), len(sample.points)))
        matches, predicted, labelled = np.array(totals).T
        print(
            f"{model}, {part} {split}, {len(samples)} images: "
            f"precision {matches.sum() / predicted.sum():.3f}, "
            f"recall {matches.sum() / labelled.sum():.3f}, "
            f"F1 {2 * matches.sum() / (predicted + labelled).sum():.3f}, "
            f"mean F1 per image {np.mean(2 * matches / (predicted + labelled)):.3f}",
            flush=True,
        )


@app.command("speed")
def measure_speed(root: Path, model: str = DEFAULT_MODEL, repeats: int = 15) -> None:
    """Print median times from a JPEG's bytes to its JSON row, without points and with them."""
    counter = headtally.load(model)
    samples = open_dataset(root / "part_A").split("train")
    image = read_image(min(samples, key=lambda s: abs(len(s.points) - _HEAD_COUNT)).image)
    for rows, columns in _MOSAICS:
        jpeg = simplejpeg.encode_jpeg(np.tile(image, (rows, columns, 1)), 95)
        result = counter.count(jpeg)  # also compiles the kernels for this size
        durations = []
        for _ in range(repeats):
            times = [time.perf_counter()]
            for has_points in (False, True):
                json.dumps(
                    build_row(counter.count(jpeg, headtally.CountOptions(points=has_points)))
                )
                times.append(time.perf_counter())
            locate_points(result)
            durations.append(1000 * np.diff([*times, time.perf_counter()]))
        plain, with_points, locating = map(statistics.median, zip(*durations, strict=True))
        print(
            f"{result.count:,.0f} heads in {result.size[0]}x{result.size[1]}: {plain:.1f} ms, "
            f"{with_points:.1f} ms with points ({with_points / plain - 1:+.0%}); "
            f"locating them takes {locating:.1f} ms",
            flush=True,
        )


if __name__ == "__main__":
    app()
