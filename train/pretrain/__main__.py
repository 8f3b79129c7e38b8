"""python -m train.pretrain RECIPE ShanghaiTech negatives/train OUTPUT_DIRECTORY"""

from __future__ import annotations

import logging
from pathlib import Path

import typer

from headtally.data import open_dataset
from headtally.settings import build_settings, read_toml

from .recipe import PretrainingRecipe
from .run import PretrainingRun


def train_networks(recipe: Path, data: Path, negatives: Path, output_directory: Path) -> None:
    """Train the networks of `recipe` on the labelled `data` and the JPEG files in `negatives`."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    settings = build_settings(PretrainingRecipe, read_toml(recipe), str(recipe))
    PretrainingRun(
        settings, open_dataset(data), sorted(negatives.glob("*.jpg")), output_directory
    ).train()


if __name__ == "__main__":
    typer.run(train_networks)
