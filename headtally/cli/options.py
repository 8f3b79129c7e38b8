"""Options that several commands share."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from headtally.backends.registry import BACKENDS
from headtally.errors import HeadtallyError
from headtally.media.discovery import find_images

ModelOption = Annotated[
    str, typer.Option(metavar="NAME|DIR", help="A shipped model's name, or a model directory.")
]
BackendOption = Annotated[str, typer.Option(metavar="NAME", help=f"auto, {', '.join(BACKENDS)}.")]
PrecisionOption = Annotated[
    Literal["auto", "fp32", "fp16", "bf16", "int8"],
    typer.Option(help="auto selects the fastest that changes counts by at most 1%."),
]
ScaleOption = Annotated[float, typer.Option(help="Resize each image by this factor first.")]
VerifyOption = Annotated[
    bool, typer.Option(help="Remove counts from regions that clearly show no people.")
]
SizeOption = Annotated[
    str | None, typer.Option(metavar="WxH", help="Build for images of exactly this size.")
]


def list_images(directory: Path) -> list[Path]:
    """List the images of an `--images` directory, which must contain at least one."""
    if not directory.exists() or not (paths := [Path(path) for path in find_images([directory])]):
        raise HeadtallyError(f"--images takes a directory of images, and {directory} has none")
    return paths


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d+)\s*[xX\u00d7]\s*(\d+)\s*", text)
    if not match or not all(32 <= int(side) <= 8192 for side in match.groups()):
        raise HeadtallyError(f"--size takes sides from 32 to 8192, such as 1920x1080, not {text!r}")
    return int(match[1]), int(match[2])
