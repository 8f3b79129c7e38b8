"""Listing directories, and finding the images and videos in them."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from headtally.media.images import IMAGE_SUFFIXES

# These formats cannot be decoded. They are listed so that each file gets an error row.
_UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".gif", ".jxl", ".jxr", ".jls", ".wdp", ".exr", ".hdr", ".pfm", ".pam", ".psd", ".tga"),
    *(".pcx", ".qoi", ".dds", ".dpx", ".sgi", ".ras", ".bpg", ".fits", ".raw", ".dng", ".cr2"),
    *(".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf", ".rw2", ".rwl"),
    *(".pef", ".srw", ".x3f", ".3fr", ".iiq", ".erf", ".kdc", ".mrw", ".gpr"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".lrv", ".insv", ".mj2", ".mkv"),
    *(".webm", ".avi", ".divx", ".ts", ".mts", ".m2ts", ".m2t", ".mod", ".tod", ".mpg", ".mpeg"),
    *(".mpe", ".m1v", ".m2v", ".mpv", ".vob", ".flv", ".wmv", ".asf", ".wtv", ".dav", ".h264"),
    *(".264", ".avc", ".h265", ".265", ".hevc", ".h266", ".266", ".vvc", ".mjpeg", ".mjpg"),
    *(".mxf", ".gxf", ".ogv", ".ogm", ".dv", ".rm", ".rmvb", ".nut", ".y4m", ".ivf", ".obu"),
    *(".av1", ".m4s", ".braw", ".r3d"),
)
HEATMAP_SUFFIXES = (".heatmap.jpg", ".heatmap.mp4")
_COMPANION_SUFFIXES = (".classes.jpg", ".segmentation.jpg", ".points.jpg")


def is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def is_heatmap(path: str) -> bool:
    """Whether `path` is named like an output of `--heatmaps` or `--report`."""
    if path.endswith(_COMPANION_SUFFIXES):
        return os.path.exists(path.rsplit(".", 2)[0] + HEATMAP_SUFFIXES[0])
    return path.endswith(HEATMAP_SUFFIXES)


def get_natural_sort_key(name: str) -> tuple[str, str]:
    """Order names without regard to case, and runs of digits by length: `2` before `10`."""
    return re.sub(r"\d+", lambda digits: f"{len(digits[0]):03}{digits[0]}", name.lower()), name


def get_length_sort_key(name: str) -> tuple[int, str]:
    """Order names by length, then by code point. Data set splits depend on this order."""
    return len(name), name


def walk_directory(
    directory: str | Path,
    sort_key: Callable[[str], Any] = get_natural_sort_key,
    *,
    exclude: Callable[[str], bool] = lambda name: False,
    raise_errors: bool = False,
) -> Iterator[str]:
    """Yield the path of every entry below `directory` that is not a directory, depth first.

    That includes FIFOs and broken links. Hidden entries, entries whose name `exclude` accepts and
    links to an ancestor directory are skipped. A directory that cannot be listed is yielded
    itself, or raises its `OSError` if `raise_errors` is set.
    """

    def walk(parent: str, ancestors: frozenset[str]) -> Iterator[str]:
        try:
            names = [name for name in os.listdir(parent) if name[0] != "." and not exclude(name)]
        except OSError:
            if raise_errors:
                raise
            yield parent
            return
        for name in sorted(names, key=sort_key):
            path = name if parent == "." else os.path.join(parent, name)
            if not os.path.isdir(path):
                yield path
            elif (target := os.path.realpath(path)) not in ancestors:
                yield from walk(path, ancestors | {target})

    return walk(str(directory), frozenset({os.path.realpath(directory)}))


def find_images(inputs: Iterable[Path]) -> Iterator[str]:
    """Yield each file of `inputs`, and each directory's images in a supported format."""
    return _find_files(inputs, tuple(IMAGE_SUFFIXES), os.path.isdir)


def find_media(inputs: Iterable[Path]) -> Iterator[str]:
    """Yield each file of `inputs`, and every entry of a directory that needs a row.

    Those are images and videos of any format, and entries that may hide some, such as a directory
    that cannot be listed. Reading such an entry fails with the reason.
    """
    suffixes = (*IMAGE_SUFFIXES, *_UNSUPPORTED_IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
    return _find_files(inputs, suffixes, _may_hide_media)


def _find_files(
    inputs: Iterable[Path], suffixes: tuple[str, ...], include_other: Callable[[str], bool]
) -> Iterator[str]:
    """Search directories at any depth, skipping heat maps."""
    for input_path in inputs:
        if not os.path.isdir(input_path):
            yield str(input_path)
            continue
        for path in walk_directory(input_path):
            if not is_heatmap(path) and (path.lower().endswith(suffixes) or include_other(path)):
                yield path


def _may_hide_media(path: str) -> bool:
    """True for an unlistable directory, a link loop, or a suffixless FIFO or dangling link."""
    has_suffix = bool(os.path.splitext(path)[1])
    try:
        os.stat(path)
    except OSError as error:
        return error.errno == errno.ELOOP or not has_suffix
    return os.path.isdir(path) or not (has_suffix or os.path.isfile(path))
