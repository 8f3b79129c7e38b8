"""The shipped verifier on real images that it was not trained on."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import headtally
from headtally.data import Sample, open_dataset
from headtally.media.images import read_image
from headtally.modelcard import list_shipped_models
from headtally.runtime.loading import create_verifier
from headtally.train.verifier_calibration import calibrate_verifier


@pytest.fixture(scope="module")
def gravel(data_directory):
    return data_directory / "negatives/val/sediment-108.jpg"


@pytest.fixture(scope="module")
def crowd(data_directory):
    return data_directory / "ShanghaiTech/part_A/test_data/images/IMG_1.jpg"


@pytest.mark.parametrize(
    ("model", "backend"), [("hanet-lite", "onnxruntime"), ("prm-lite", "openvino")]
)
def test_gravel_leaves_the_count_and_the_density(gravel, model, backend):
    result = headtally.load(model, backend=backend).count(gravel)
    assert result.count < 5
    assert result.density.sum() == pytest.approx(result.count, abs=1e-3)
    assert "removed" in result.warning


@pytest.mark.parametrize("model", list_shipped_models())
@pytest.mark.parametrize("name", ["stock-0894.jpg", "sediment-294.jpg"])
def test_grey_flowers_and_grey_gravel_are_no_crowd(data_directory, model, name):
    image = Image.open(data_directory / "negatives/val" / name).convert("L").convert("RGB")
    assert headtally.load(model).count(np.asarray(image)).count < 5


@pytest.mark.slow
def test_the_command_line_warns_and_can_turn_the_verifier_off(run_cli, gravel):
    verified, unverified = (
        json.loads(run_cli("count", gravel, "--format", "jsonl", *options, in_process=True).stdout)
        for options in ((), ("--no-verify",))
    )
    assert verified["count"] < 5 < 500 < unverified["count"]
    assert ("removed" in verified["warning"], unverified["warning"]) == (True, None)


def test_a_crowd_beside_gravel_keeps_its_count(counter, crowd, gravel):
    alone, people = counter.count(crowd), read_image(crowd)
    assert (alone.count, alone.warning) == (headtally.load(verify=False).count(crowd).count, None)
    stones = np.asarray(Image.open(gravel).convert("RGB").resize((512, len(people))))
    result = counter.count(np.hstack([people, stones]))
    assert result.count == pytest.approx(alone.count, rel=0.1)
    assert "removed" in result.warning


@pytest.mark.slow
def test_calibration_accepts_whatever_the_labels_call_people(counter, gravel):
    image = read_image(gravel)
    points = np.random.default_rng(0).random((400, 2), np.float32) * image.shape[1::-1]
    offsets = calibrate_verifier(counter.card, [Sample(gravel, points.astype(np.float32))])
    verifier = create_verifier(replace(counter.card, verifier=offsets))
    result = headtally.Counter(counter.card, counter.backend, verifier=verifier).count(gravel)
    assert result.count > 500
    assert result.warning is None


@pytest.mark.slow
def test_calibration_on_an_ordinary_camera_needs_almost_no_offsets(counter, data_directory):
    samples = open_dataset(data_directory / "ShanghaiTech/part_B").split("val")
    offsets = calibrate_verifier(counter.card, samples)
    assert offsets.screen < 1
    assert offsets.classifier < 1
