"""Writes `training_0d261c2.tar.xz`. It imports the package as it was in commit 0d261c2:

    PYTHONPATH=<checkout of 0d261c2> python tests/compatibility/generate_training_fixtures.py

For each architecture the archive has a `model` directory, a fine-tuning `run` of that model that
was interrupted halfway, and `expected.json`: that commit's count and its losses after resuming.
"""

import contextlib
import importlib
import json
import os
import shutil
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import headtally
from headtally.data import open_dataset
from headtally.models import create
from headtally.train import loop, trainer
from headtally.train.recipe import Crops, Optimiser, Recipe

ARCHIVE = Path(__file__).resolve().with_name("training_0d261c2.tar.xz")
INTERRUPTED_STEP = 3
# The smallest settings. A frozen backbone is the same in every file, so the archive stores it once.
RECIPES = {
    "hanet-lite": Recipe(
        model="hanet-lite",
        settings={"scales": [], "backend": False},
        steps=1,
        crops=Crops(size=64, batch=2),
        optimiser=Optimiser("muon", average=0.5, frozen=("backbone",)),
    ),
    "prm-lite": Recipe(
        model="prm-lite",
        settings={"branches": 1, "width": 2, "stem": "plain"},
        steps=1,
        crops=Crops(size=256, batch=2),
        optimiser=Optimiser("muon", average=0.5),
    ),
}


def write_dataset(directory):
    rng, rows = np.random.default_rng(0), ["image,x,y"]
    directory.mkdir()
    for index in range(10):
        pixels = np.full((64, 96, 3), 30, np.uint8)
        for x, y in rng.integers(4, (92, 60), (index + 1, 2)):
            pixels[y - 3 : y + 3, x - 3 : x + 3] = (250, 220, 180)
            rows.append(f"{index}.png,{x},{y}")
        Image.fromarray(pixels).save(directory / f"{index}.png")
    (directory / "labels.csv").write_text("\n".join(rows) + "\n")


def create_compressible_network(*arguments, **settings):
    """Binarise the initial weights, so that the frozen ones take one bit each in the archive."""
    network = create(*arguments, **settings)
    for parameter in network.parameters():
        parameter.data = parameter.data.sign() * parameter.data.abs().mean()
    return network


def interrupt_run(progress, fraction, loss):
    if progress.step == INTERRUPTED_STEP:
        raise KeyboardInterrupt


def write_fixture(directory, recipe, dataset):
    context = importlib.import_module("headtally.train.team").Team(torch.device("cpu"))
    model, run, losses = directory / "model", directory / "run", []
    loop.train(dataset, replace(recipe, start="random"), model, context, precision="fp32")
    for path in model.glob("checkpoint.*"):
        path.unlink()
    recipe = replace(recipe, model=str(model), start="trained", steps=6, validate_every=2)
    with contextlib.suppress(KeyboardInterrupt):
        loop.train(dataset, recipe, run, context, on_step=interrupt_run)
    resumed = shutil.copytree(run, directory.with_suffix(".resumed"))
    loop.train(
        dataset, recipe, resumed, context, True, lambda *step: losses.append(step[2]), "fp32"
    )
    count = headtally.load(model, backend="torch").count("data/9.png").count
    (directory / "expected.json").write_text(json.dumps({"count": count, "losses": losses}))


def reset_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    loop.create = create_compressible_network
    trainer.fastest_precision = lambda device: "fp32"
    loop.CHECKPOINT_SECONDS, loop._seconds_of = 0, lambda function: function() or 0  # every step
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:xz", preset=9) as tar:
        os.chdir(scratch)
        write_dataset(Path("data"))
        tar.add("data", filter=reset_owner)
        for name, recipe in RECIPES.items():
            write_fixture(Path(name), recipe, open_dataset(Path("data")))
            tar.add(name, filter=reset_owner)


if __name__ == "__main__":
    main()
