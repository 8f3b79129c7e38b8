"""Store in each model's card its intervals for any scene, from the validation split.

python -m train.pretrain.calibrate_intervals ShanghaiTech hanet-lite prm-lite
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import typer

import headtally
from headtally.data import open_dataset
from headtally.evaluate.calibration import calibrate_general_intervals
from headtally.modelcard import Model, open_model


def calibrate_models(data: Path, models: list[str]) -> None:
    samples = open_dataset(data).split("val")
    for name in models:
        model = open_model(name)
        intervals = calibrate_general_intervals(headtally.load(name), samples)
        Model(model.directory, replace(model.card, intervals=intervals)).write_card()
        print(f"{name}: {intervals}", flush=True)


if __name__ == "__main__":
    typer.run(calibrate_models)
