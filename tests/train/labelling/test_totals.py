"""Training on plain totals."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial import KDTree

from headtally.data import Sample, open_dataset
from headtally.errors import HeadtallyError
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import open_model
from headtally.models.serialization import load_network
from headtally.train import loop
from headtally.train.distributed import DistributedContext
from headtally.train.labelling.totals import estimate_points
from headtally.train.recipe import Crops, Optimiser
from tests.data.files import write_camera_dataset, write_image, write_text
from tests.train.small import CPU, FINE_TUNING

NO_POINTS = np.zeros((0, 2), np.float32)


@pytest.fixture(scope="module")
def totals_dataset(tmp_path_factory):
    directory = write_camera_dataset(tmp_path_factory.mktemp("spots"), 15)
    rows = "".join(f"{index}.png,{index + 1}\n" for index in range(15))
    write_text(directory / "labels.csv", "image,count\n" + rows)
    return open_dataset(directory)


@pytest.mark.parametrize("name", ["hanet-lite", "prm-lite"])
def test_point_count_is_the_total_whatever_the_network_counts(name, tmp_path, totals_dataset):
    model, totals = open_model(name), [0, 1, 12.4, 700]
    images = [write_image(tmp_path / "crowd.png", (200, 136)), totals_dataset.samples[0].image]
    samples = [Sample(image, NO_POINTS, total=total) for image in images for total in totals]
    estimated = estimate_points(load_network(model), model.card, samples)
    assert [len(sample.points) for sample in estimated] == [0, 1, 12, 700] * 2


def test_estimated_points_are_on_real_heads(data_directory):
    model = open_model("hanet-lite")
    sample = open_dataset(data_directory / "ShanghaiTech/part_B").split("val")[0]
    total = replace(sample, points=NO_POINTS, total=sample.count)
    (estimated,) = estimate_points(load_network(model), model.card, [total])
    assert np.median(KDTree(sample.points).query(estimated.points)[0]) < 8


@pytest.mark.slow
def test_training_fits_totals_and_estimates_points_at_each_validation(
    counter, tmp_path, monkeypatch
):
    rows = ["image,count"]
    for seed in range(15):  # the model sees these crowds, but half of their totals
        Image.fromarray(image := draw_crowd(192, 128, seed)).save(tmp_path / f"{seed}.png")
        rows.append(f"{seed}.png,{round(2 * counter.count(image).count)}")
    write_text(tmp_path / "labels.csv", "\n".join(rows) + "\n")
    dataset, networks = open_dataset(tmp_path), []

    def record_estimate(network, *arguments):
        networks.append(network)
        return estimate_points(network, *arguments)

    monkeypatch.setattr(loop, "estimate_points", record_estimate)
    monkeypatch.setattr(loop, "write_model", lambda *_: None)
    recipe = replace(
        FINE_TUNING,
        steps=60,
        validate_every=20,
        crops=Crops(size=96, batch=4),
        optimiser=Optimiser("muon", rate=5e-4, decay=0.7, freeze_norms=1),
    )
    result = loop.train_model(dataset, recipe, tmp_path / "model", DistributedContext(CPU))
    assert result.after.error < 0.5 * result.before.error
    assert "block error" not in str(result.after)
    assert len(networks) == 3


def test_totals_cannot_train_a_new_network(totals_dataset, tmp_path):
    recipe = replace(FINE_TUNING, start="random")
    with pytest.raises(HeadtallyError, match="plain totals can only fine-tune"):
        loop.train_model(totals_dataset, recipe, tmp_path, DistributedContext(CPU))
