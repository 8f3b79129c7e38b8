"""Turn the weights of a finished run into a model directory.

python -m train.pretrain.publish runs/pretrain hanet-large ShanghaiTech hanet-large
"""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import safetensors.torch
import typer

from headtally.data import open_dataset
from headtally.export.model_directory import (
    CALIBRATION_IMAGE_COUNT,
    ExportImages,
    write_model,
)
from headtally.files import write_file
from headtally.media.sampling import sample_evenly
from headtally.modelcard import (
    WEIGHTS_FILENAME,
    Accuracy,
    Model,
    Training,
    VerifierOffsets,
    compute_sha256,
)
from headtally.models import create
from headtally.models.serialization import build_model_card
from headtally.train.validation import validate_network

from .graphs import DEVICE


def publish_model(
    run_directory: Path,
    name: str,
    data: Path,
    output_directory: Path,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Write 16-bit weights and no graphs.")
    ] = False,
) -> None:
    record = json.loads((run_directory / f"{name}.json").read_text())
    state = safetensors.torch.load_file(run_directory / f"{name}.safetensors")
    if weights_only:  # vectors are small, and a batch norm's variance can leave FP16's range
        state = {key: value.half() if value.ndim > 1 else value for key, value in state.items()}
    network, dataset = create(name).eval(), open_dataset(data)
    network.load_state_dict(state)
    hours = round(record["seconds"] / 3600, 3)
    card = replace(
        build_model_card(name, network),
        cc_max=record["cc_max"] if name.startswith("prm") else None,
        verifier=VerifierOffsets(),  # it was trained on the same images
        training=Training(dataset.name, dataset.licence, record["steps"], hours, record["recipe"]),
    )
    validation = validate_network(network.to(DEVICE), card, dataset.split("val"))
    accuracy = tuple(
        Accuracy(part, "val", scores.images, round(scores.mae, 2), round(scores.rmse, 2))
        for part, scores in validation.parts.items()
    )
    card = replace(card, accuracy=accuracy)
    if weights_only:
        weights = safetensors.torch.save(state)
        write_file(output_directory / WEIGHTS_FILENAME, weights)
        Model(output_directory, replace(card, weights=compute_sha256(weights))).write_card()
        return
    images = ExportImages(
        sample_evenly([sample.image for sample in dataset.split("train")], CALIBRATION_IMAGE_COUNT),
        [sample.image for sample in dataset.split("val")],
        f"{dataset.name} val",
    )
    write_model(network, card, output_directory, "auto", images)


if __name__ == "__main__":
    typer.run(publish_model)
