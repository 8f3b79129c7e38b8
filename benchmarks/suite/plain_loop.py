"""The loop that a user would write: decode each file with OpenCV, then call the network."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import cv2
import numpy as np

from headtally.concurrency import map_ordered
from headtally.geometry.patches import (
    MEDIUM,
    PATCH_SIZE,
    VIEWS,
    copy_patch,
    get_view_indices,
    list_patch_origins,
)
from headtally.media.images import Pixels
from headtally.methods import DENSITY

from .timing import CountFunction

Runner: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]
"""One graph, from named inputs to named outputs. It ignores inputs that it does not take."""


def build_plain_loop(
    runners: Mapping[str, Runner], batched: bool = True, threads: int = 1
) -> CountFunction:
    """Build the loop. With `batched`, a patch network gets all patches of an image at once."""

    def count_image(image: Pixels) -> float:
        if tuple(runners) == DENSITY.graphs:
            (run_graph,) = runners.values()
            return float(run_graph({"image": image[None]})[DENSITY.count_output].sum())
        origins = list_patch_origins(image)
        groups = [origins] if batched else [[origin] for origin in origins]
        return sum(_count_patches(runners, image, group, batched) for group in groups)

    return build_file_counter(count_image, threads)


def build_file_counter(count_image: Callable[[Pixels], float], threads: int = 1) -> CountFunction:
    def count(path: Path) -> float:
        return count_image(np.asarray(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), np.uint8))

    return lambda paths: map(count, paths) if threads == 1 else map_ordered(count, paths, threads)


def _count_patches(
    runners: Mapping[str, Runner], image: Pixels, origins: list[tuple[int, int]], batched: bool
) -> float:
    patches = np.zeros((len(origins), PATCH_SIZE, PATCH_SIZE, 3), np.uint8)
    valid_sizes = [
        copy_patch(image, *origin, out) for origin, out in zip(origins, patches, strict=True)
    ]
    classifier_outputs = runners["classify"]({"image": patches})
    classes = (
        classifier_outputs["classes"].argmax(1).tolist()
        if "classes" in classifier_outputs
        else [MEDIUM] * len(origins)
    )
    views = [
        (i, view)
        for i, each in enumerate(classes)
        for view in get_view_indices(each, *valid_sizes[i])
    ]
    total = 0.0
    for group in filter(None, [views] if batched else [[view] for view in views]):
        images = np.zeros((len(group), PATCH_SIZE, PATCH_SIZE, 3), np.uint8)
        for (index, view), out in zip(group, images, strict=True):
            VIEWS[view].render_pixels(patches[index], out)
        indices, view_indices = np.array(group, np.int32).T.copy()
        inputs = classifier_outputs | {"image": images, "index": indices, "view": view_indices}
        total += float(runners["count"](inputs)["counts"].sum())
    return total
