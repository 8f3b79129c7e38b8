"""Fetch the images without people that the shipped recipes use. NOTICE credits them.

    python train/backgrounds.py runs/backgrounds
    python train/backgrounds.py runs/textured --textures
    python train/backgrounds.py runs/scenery --textures --scenery

They come from Debian 12's packages, so it needs `apt-get` and `dpkg`. Nothing is installed.
"""

from __future__ import annotations

import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer
from PIL import Image

from headtally.media.images import Pixels, read_image, shrink_image

_MAX_SIDE = 1600  # pixels: about the size of the images that hold crowds
_PHOTOGRAPHS = {
    ("lomiri-wallpapers-16.04", "backgrounds/{}_by_*.jpg"): (
        "aitzgorri analogpattern Dragonfly friends life Picture_0B Picture_1A seeding sunset Wine"
    ),
    ("mate-backgrounds", "backgrounds/mate/nature/{}.jpg"): (
        "Dune Garden GreenMeadow RainDrops Storm"
    ),
    ("plasma-workspace-wallpapers", "wallpapers/{}/contents/images/2560x1600.jpg"): (
        "BytheWater ColdRipple ColorfulCups EveningGlow FallenLeaf Grey OneStandsOut Path"
    ),
    ("palapeli-data", "palapeli/collection/{}.jpg"): (
        "castle-maintenon cincinnati-bridge citrus-fruits panther-chameleon-female"
    ),
}
_SCENERY = {
    ("tuxpaint-data", "tuxpaint/templates/{}.jpg"): (
        "burnt_bark cliff corn_maze jellyfish mossy_bark mossy_log mudstone ocean_splash "
        "ocean_waves redwoods_above rocks sheep spiders_web sun_behind_clouds sun_behind_leaves "
        "trees_above trees_at_dusk wool_mill_machine"
    ),
    ("extremetuxracer-data", "games/etr/terrains/{}.png"): "pebbles04",
}
# Colour maps of surfaces; the suffixes left out are maps of normals, glow and gloss.
_TEXTURE = re.compile(r"textures/tex_(buildings|material|nature|streets)/.+(?<!_[gns]m)\.(jpg|png)")
_TEXTURE_COUNT = 80


def fetch_backgrounds(
    output: Path,
    textures: Annotated[bool, typer.Option("--textures", help="Add rough surfaces.")] = False,
    scenery: Annotated[bool, typer.Option("--scenery", help="Add stones, spray, bark.")] = False,
) -> None:
    output.mkdir(parents=True, exist_ok=True)
    photographs = _read_photographs(_PHOTOGRAPHS | (_SCENERY if scenery else {}))
    for name, pixels in [*photographs, *(_read_textures() if textures else ())]:
        Image.fromarray(pixels).save(output / f"{name}.jpg", quality=90)


def _read_photographs(packages: dict[tuple[str, str], str]) -> Iterator[tuple[str, Pixels]]:
    for (package, pattern), names in packages.items():
        with _unpack_package(package) as share:
            for name in names.split():
                (source,) = share.glob(pattern.format(name))
                yield name, shrink_image(read_image(source), _MAX_SIDE, lanczos=True)


def _read_textures() -> Iterator[tuple[str, Pixels]]:
    """Yield the grainiest textures, such as gravel, which a network mistakes for a far crowd."""
    with (
        _unpack_package("ufoai-textures") as share,
        zipfile.ZipFile(share / "games/ufoai/base/0textures.pk3") as archive,
    ):
        names = filter(_TEXTURE.fullmatch, archive.namelist())
        textures = {
            name: shrink_image(read_image(archive.read(name)), 512, lanczos=True) for name in names
        }
    large = [name for name, pixels in textures.items() if min(pixels.shape[:2]) >= 128]
    for name in sorted(large, key=lambda name: _measure_graininess(textures[name]))[
        -_TEXTURE_COUNT:
    ]:
        repeated = np.tile(textures[name], (8, 8, 1))[:768, :768]
        yield f"{Path(name).parent.name}-{Path(name).stem}", repeated


def _measure_graininess(pixels: Pixels) -> float:
    """Return the median contrast of spots a few pixels wide. Stripes and edges score 0."""
    log_luma = np.log(pixels.mean(axis=2) + 20)
    return float(np.median(np.abs(cv2.Sobel(log_luma, cv2.CV_64F, 1, 1, ksize=5))))


@contextmanager
def _unpack_package(package: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "download", package], cwd=scratch, check=True)
        subprocess.run(["dpkg", "-x", *Path(scratch).glob("*.deb"), scratch], check=True)
        yield Path(scratch, "usr/share")


if __name__ == "__main__":
    typer.run(fetch_backgrounds)
