import dataclasses

import pytest
import torch
from PIL import Image

from headtally.errors import HeadtallyError
from headtally.export.model_directory import ExportImages, write_model
from headtally.media.synthetic import draw_crowd
from headtally.models.serialization import build_model_card
from tests.engines.networks import create_tiny_network


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for seed in range(4):
        Image.fromarray(draw_crowd(96, 64, seed)).save(directory / f"{seed}.png")
    return ExportImages.from_paths(sorted(directory.iterdir()), "synthetic")


@pytest.fixture(scope="module")
def measured(tmp_path_factory, images):
    network, directory = create_tiny_network("density"), tmp_path_factory.mktemp("measured")
    return write_model(network, build_model_card("tiny", network), directory, "auto", images)


def test_auto_adds_each_precision_with_its_drift_on_held_out_images(measured, images):
    assert set(images.calibration).isdisjoint(images.held_out)
    assert list(measured.card.variants) == ["fp32", "fp16", "int8"]
    drift = measured.card.drift["fp16"]
    assert (0 < drift.mean < 0.01, drift.images, drift.data) == (True, 2, "synthetic")
    assert "rounded to FP16" in drift.backend


@pytest.mark.parametrize("change", ["nothing", "weights", "size"])
def test_previous_graphs_and_drift_are_kept_only_for_the_same_network(measured, tmp_path, change):
    network, card = create_tiny_network("density"), measured.card
    if change == "weights":
        with torch.no_grad():
            network.last.bias += 1
    card = dataclasses.replace(card, size=(96, 64) if change == "size" else None)
    exported = write_model(network, card, tmp_path, "fp16", previous=measured)
    kept = change == "nothing"
    assert ("int8" in exported.card.variants, exported.card.is_drift_acceptable("fp16")) == (
        kept,
        kept,
    )
    assert exported.read_graph("density", "fp16")


def test_int8_without_images_is_rejected_and_nothing_is_written(tmp_path):
    network = create_tiny_network("density")
    with pytest.raises(HeadtallyError, match="--images"):
        write_model(network, build_model_card("tiny", network), tmp_path / "model", "int8")
    assert not (tmp_path / "model").exists()
