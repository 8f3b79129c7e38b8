"""The stages that write heat maps and density maps, and blur heads."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import simplejpeg

from headtally.batch.artifacts.tagged_directory import DENSITY_SUFFIXES, TaggedDirectory
from headtally.batch.items import CountedItem
from headtally.concurrency import get_cpu_count, map_ordered
from headtally.geometry.zones import Zone
from headtally.media.discovery import HEATMAP_SUFFIXES
from headtally.media.images import Pixels
from headtally.output.blur import blur_heads
from headtally.output.heatmaps import draw_heatmap, draw_patch_maps


def blur_images(items: Iterable[CountedItem]) -> Iterator[CountedItem]:
    """Replace each item's image, so that no later stage has the unblurred one."""

    def blur_image(item: CountedItem) -> CountedItem:
        result = item.result
        if result.image is None:
            return item
        return replace(item, result=replace(result, image=blur_heads(result.image, result)))

    return map_ordered(blur_image, items, get_cpu_count())


def write_heatmaps(
    items: Iterable[CountedItem], output_directory: Path, zones: Sequence[Zone]
) -> Iterator[CountedItem]:
    output_directory.mkdir(parents=True, exist_ok=True)
    directory = TaggedDirectory(output_directory, HEATMAP_SUFFIXES)

    def draw_maps(item: CountedItem) -> tuple[CountedItem, Pixels | None]:
        """Write an image's maps, or return a frame's heat map."""
        result = item.result
        if result.image is None:
            return item, None
        heatmap = draw_heatmap(result.image, result, zones)
        if "frame" in item.row:
            return item, heatmap
        images = {"heatmap": heatmap} | draw_patch_maps(result.image, result)
        contents = {
            f".{kind}.jpg": simplejpeg.encode_jpeg(pixels, colorsubsampling="420")
            for kind, pixels in images.items()
        }
        directory.write_files(item.job.heatmap_name, item.path, contents)
        return item, None

    drawn = map_ordered(draw_maps, items, get_cpu_count())
    for job, frames in groupby(drawn, lambda pair: pair[0].job):
        with ExitStack() as stack:
            video = None
            for item, heatmap in frames:
                if heatmap is not None:
                    video = video or stack.enter_context(
                        directory.open_video(job.heatmap_name, item.path)
                    )
                    video.write(heatmap, item.row["time"])
                yield item


def write_density_maps(
    items: Iterable[CountedItem], output_directory: Path
) -> Iterator[CountedItem]:
    """Write an image's map as `.npy`, and a video's as `.npz` with frame indices as keys."""
    output_directory.mkdir(parents=True, exist_ok=True)
    directory = TaggedDirectory(output_directory, DENSITY_SUFFIXES)
    for job, job_items in groupby(items, lambda item: item.job):
        with ExitStack() as stack:
            archive = None
            for item in job_items:
                if item.result.density is not None:
                    if "frame" in item.row:
                        archive = archive or stack.enter_context(
                            directory.open_archive(job.density_name, item.path)
                        )
                        with archive.open(f"{item.row['frame']}.npy", "w") as member:
                            np.save(member, item.result.density)
                    else:
                        np.save(buffer := io.BytesIO(), item.result.density)
                        contents = {".density.npy": buffer.getvalue()}
                        directory.write_files(job.density_name, item.path, contents)
                yield item
