import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from headtally.data import open_dataset
from headtally.data.targets import build_density_target
from headtally.errors import HeadtallyError
from headtally.train import crops
from headtally.train.crops import Crop, CropSampler, cut_random_crop, mirror_crop
from headtally.train.recipe import Crops, Mix
from tests.data.files import write_image, write_text


@given(st.integers(0, 1000), st.floats(0.4, 3))
def test_target_sums_to_head_count_at_any_scale(seed, scale):
    corners = np.array([[0, 0], [39.99, 29.99], [20, 10], [20, 10]], np.float32)
    original = Crop(np.zeros((30, 40, 3), np.uint8), corners)
    crop = mirror_crop(cut_random_crop(original, np.random.default_rng(seed), scale, 128, 128))
    assert build_density_target(crop.points, 128, 128, 8, 3.0).sum() == pytest.approx(4, abs=1e-5)


@pytest.mark.parametrize(("mosaic", "stretch"), [(0, 1), (1, 1), (0, 1.5)])
def test_points_stay_on_heads(spot_dataset, mosaic, stretch):
    mix = Mix(scale=(0.7, 2), stretch=stretch)
    settings = Crops(size=64, batch=40, mosaic=mosaic, sharp=0.5, mix=(mix,))
    batch = CropSampler(spot_dataset.samples, settings, 0).sample_batch(0)
    pixel_values = [crop.pixels[y, x, 0] for crop in batch for x, y in crop.points.astype(int)]
    assert len(pixel_values) > 40
    assert min(pixel_values) > 150


@given(st.integers(0, 1000), st.floats(0.8, 3), st.floats(0.8, 3), st.floats(-180, 180))
def test_rotated_head_is_centred_on_its_point(seed, scale_x, scale_y, tilt):
    head = np.array([[20.3, 18.6]], np.float32)
    rows, columns = np.mgrid[:40, :40] + 0.5
    blob = 250 * np.exp(-((columns - head[0, 0]) ** 2 + (rows - head[0, 1]) ** 2) / 12)
    original = Crop(np.dstack([blob.round().astype(np.uint8)] * 3), head)
    crop = cut_random_crop(
        original, np.random.default_rng(seed), (scale_x, scale_y), 128, 128, True, tilt
    )
    mass = crop.pixels[..., 0]
    rows, columns = np.indices(mass.shape) + 0.5
    centre = [np.average(each, weights=mass) for each in (columns, rows)]
    assert crop.points[0] == pytest.approx(centre, abs=0.15)


def test_rotation_is_bounded_by_tilt(spot_dataset):
    row = replace(spot_dataset.samples[0], points=np.array([[25, 30], [35, 30]], np.float32))
    settings = Crops(size=128, batch=50, flip=0, sharp=1, mix=(Mix(tilt=10),))
    gaps = [
        crop.points[1] - crop.points[0] for crop in CropSampler([row], settings, 0).sample_batch(0)
    ]
    angles = [np.degrees(np.arctan2(y, x)) for x, y in gaps]
    assert -10 <= min(angles) < -7
    assert 7 < max(angles) <= 10


def test_process_shards_form_the_batch(spot_dataset):
    settings = Crops(size=64, batch=4, per_image=2, mosaic=0.5, empty=0.3, colour=1, camera=0.5)
    original = CropSampler(spot_dataset.samples, settings, 1).sample_batch(7)
    shards = [
        CropSampler(spot_dataset.samples, settings, 1).sample_batch(7, rank, 2) for rank in range(2)
    ]
    for expected, actual in zip(original, shards[0] + shards[1], strict=True):
        assert np.array_equal(expected.pixels, actual.pixels)
        assert np.array_equal(expected.points, actual.points)


@pytest.mark.parametrize("kind", ["empty", "blank"])
def test_generated_scenes_have_no_points(spot_dataset, kind):
    batch = CropSampler(
        spot_dataset.samples, Crops(size=64, batch=60, **{kind: 1}), 0
    ).sample_batch(0)
    assert {(c.pixels.shape, c.pixels.dtype.name, len(c.points)) for c in batch} == {
        ((64, 64, 3), "uint8", 0)
    }
    assert len({crop.pixels.tobytes() for crop in batch}) > 20


def test_half_of_empty_crops_come_from_backgrounds(spot_dataset, tmp_path):
    Image.new("RGB", (300, 300), (1, 2, 3)).save(tmp_path / "wall.png")
    settings = Crops(size=64, batch=100, empty=1, backgrounds=str(tmp_path))
    batch = CropSampler(spot_dataset.samples, settings, 0).sample_batch(0)
    assert not any(len(crop.points) for crop in batch)
    assert 35 < sum((crop.pixels == (1, 2, 3)).all() for crop in batch) < 65
    with pytest.raises(HeadtallyError, match="is not a directory with images"):
        CropSampler(spot_dataset.samples, replace(settings, backgrounds=str(tmp_path / "none")), 0)


def test_pixels_outside_region_are_masked(spot_dataset):
    left = np.array([[0, 0], [30, 0], [30, 64], [0, 64]], np.float32)
    sampler = CropSampler(
        [replace(spot_dataset.samples[0], region=left)], Crops(size=96, flip=0), 0
    )
    pixels = sampler.sample_batch(0)[0].pixels
    assert pixels[:64, :30].all()
    assert not pixels[:, 31:].any()


def test_cache_size_is_bounded(tmp_path, monkeypatch):
    encoded, image_bytes = write_image(tmp_path / "0.jpg", (400, 300)).read_bytes(), 400 * 300 * 3
    for index in range(60):
        write_text(tmp_path / f"{index}.jpg", encoded)
    write_text(
        tmp_path / "labels.csv", "image,x,y\n" + "".join(f"{n}.jpg,5,5\n" for n in range(60))
    )
    monkeypatch.setattr(crops, "CACHE_BYTES", 3 * image_bytes)
    tracemalloc.start()
    try:
        sampler = CropSampler(open_dataset(tmp_path).samples, Crops(size=32), 0)
        for step in range(15):
            sampler.sample_batch(step)
        assert 3 * image_bytes < tracemalloc.get_traced_memory()[1] < 12 * image_bytes
    finally:
        tracemalloc.stop()


def test_unknown_part_is_named_in_error(spot_dataset):
    with pytest.raises(HeadtallyError, match="the part 'part_A'"):
        CropSampler(spot_dataset.samples, Crops(mix=(Mix("part_A"),)), 0)
