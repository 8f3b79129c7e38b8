import numpy as np
import pytest
import torch
from PIL import Image

from headtally.data import Sample
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import open_model
from headtally.models import create
from headtally.models.backend import TorchBackend
from headtally.models.serialization import build_model_card, load_network
from headtally.runtime.counter import Counter
from headtally.train.selection.bias_calibration import calibrate_output_bias
from tests.train.small import flatten_weights


@pytest.fixture
def scene(tmp_path):
    Image.fromarray(draw_crowd(256, 256)).save(tmp_path / "scene.png")
    return tmp_path / "scene.png"


def create_samples(scene, head_count):
    return [Sample(scene, np.zeros((round(head_count), 2), np.float32))] * 2


@pytest.mark.parametrize("name", ["hanet-lite", "prm-lite"])
@pytest.mark.parametrize(
    ("label_factor", "expected_factor"), [(1.15, 1.15), (0.88, 0.88), (4, 1.25)]
)
def test_calibration_moves_count_towards_labels_within_limit(
    scene, name, label_factor, expected_factor
):
    model = open_model(name)
    network, card = load_network(model), model.card
    initial_weights, before = (
        flatten_weights(network),
        Counter(card, TorchBackend(network)).count(scene).count,
    )
    calibrated = calibrate_output_bias(network, card, create_samples(scene, before * label_factor))
    after = Counter(card, TorchBackend(calibrated)).count(scene).count
    # The softplus is less than exponential in a dense crowd, so the count moves slightly less.
    assert 0.7 < np.log(after / before) / np.log(expected_factor) < 1.02
    assert torch.equal(flatten_weights(network), initial_weights)


def test_calibration_needs_labelled_people_and_an_output_bias(scene):
    model, prm = open_model("hanet-lite"), create("prm")
    assert calibrate_output_bias(load_network(model), model.card, create_samples(scene, 0)) is None
    assert (
        calibrate_output_bias(prm, build_model_card("prm", prm), create_samples(scene, 50)) is None
    )
