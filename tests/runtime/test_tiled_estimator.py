import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headtally import Counter, InputError
from headtally.geometry.tiles import plan_tiles
from headtally.modelcard import ModelCard, Tiling


class RedSumBackend:
    """A network whose density is the red in each cell, so the expected map is known."""

    name, precision, workers = "fake", "fp32", 1

    def __init__(self, batch_pixels=0, factor=1):
        self.batch_pixels, self.factor, self.shapes = batch_pixels, factor, set()

    def run(self, graph, inputs, device_outputs=(), single_threaded=False):
        self.shapes.add(inputs["image"].shape[1:3])
        return {
            "density": np.stack([sum_red_per_cell(image) for image in inputs["image"]])[:, None]
            * self.factor
        }


def sum_red_per_cell(image):
    red = np.pad(image[..., 0], [(0, -side % 8) for side in image.shape[:2]]).astype(np.float32)
    return red.reshape(len(red) // 8, 8, -1, 8).sum(axis=(1, 3))


def build_card(tiling, size=None):
    return ModelCard("fake", {}, 8, tiling, size=size)


@given(
    width=st.integers(1, 700),
    height=st.integers(1, 700),
    margin=st.sampled_from([0, 8, 24]),
    multiple=st.sampled_from([1, 16, 64]),
    size=st.none() | st.tuples(st.integers(30, 300), st.integers(30, 300)),
    batch_pixels=st.sampled_from([0, 100_000]),
)
def test_every_pixel_is_counted_once_in_its_own_cell(
    width, height, margin, multiple, size, batch_pixels
):
    image = np.random.default_rng(width).integers(1, 256, (height, width, 3), np.uint8)
    backend = RedSumBackend(batch_pixels)
    counter = Counter(build_card(Tiling(256, 128, margin, multiple, pads=True), size), backend)
    assert np.array_equal(counter.count(image).density, sum_red_per_cell(image))
    (shape,) = backend.shapes
    assert shape == size[::-1] if size else max(shape) <= 256


@given(width=st.integers(1, 30_000), height=st.integers(1, 30_000))
def test_input_size_never_exceeds_the_tiling_limit(width, height):
    tiling = Tiling(multiple=64, pads=True)
    rows, columns = plan_tiles(build_card(tiling), width, height)
    limit = tiling.whole if max(width, height) <= tiling.whole else tiling.tile
    assert max(span.length for span in rows + columns) <= limit


def test_fixed_size_without_padding_rejects_other_sizes():
    counter = Counter(build_card(Tiling(), (64, 48)), RedSumBackend())
    with pytest.raises(InputError, match="32x32 and this model is fixed to 64x48"):
        counter.count(np.zeros((32, 32, 3), np.uint8))


class ExtraOutputBackend(RedSumBackend):
    """Adds a two-channel map, a one-channel map and one value per image."""

    def run(self, graph, inputs, **options):
        density = super().run(graph, inputs)["density"]
        signed = np.concatenate([density, -density], axis=1)
        seven = np.full((len(density), 1), 7)
        return {"signed": signed, "density": density, "copy": density, "seven": seven}


@given(st.integers(1, 500), st.integers(1, 500), st.sampled_from([0, 1 << 22]))
def test_extra_outputs_are_merged_like_the_density(width, height, batch_pixels):
    image = np.random.default_rng(width).integers(1, 256, (height, width, 3), np.uint8)
    counter = Counter(
        build_card(Tiling(256, 128, 8, 16, pads=True)), ExtraOutputBackend(batch_pixels)
    )
    maps, expected = counter.count(image).maps, sum_red_per_cell(image)
    assert maps.keys() == {"signed", "copy", "seven"}
    assert np.array_equal(maps["signed"], [expected, -expected])
    assert np.array_equal(maps["copy"], expected)
    assert np.array_equal(maps["seven"], np.full(expected.shape, 7))


@given(st.lists(st.tuples(*[st.sampled_from([30, 32, 200])] * 2), max_size=12))
def test_density_does_not_depend_on_the_other_images_of_a_batch(shapes):
    rng = np.random.default_rng(0)
    images = [rng.integers(1, 256, (*shape, 3), np.uint8) for shape in shapes]
    counter = Counter(build_card(Tiling(128, 128, 8, 16, pads=True)), RedSumBackend(1 << 22))
    for result, image in zip(counter.count_many(images), images, strict=True):
        assert np.array_equal(result.density, sum_red_per_cell(image))


def test_frames_before_a_failing_source_are_still_counted():
    def generate_frames():
        yield from [np.ones((8, 8, 3), np.uint8)] * 6
        raise OSError("the camera is gone")

    results = Counter(build_card(Tiling()), RedSumBackend(1 << 22)).count_many(generate_frames())
    assert [next(results).count for _ in range(6)] == [64] * 6
    with pytest.raises(OSError, match="camera"):
        next(results)


def test_large_frames_are_not_read_ahead_in_batches():
    frame, read_count = np.zeros((2160, 3840, 3), np.uint8), itertools.count()
    counter = Counter(build_card(Tiling()), RedSumBackend(1 << 22))
    next(counter.count_many(frame for _ in read_count))
    assert next(read_count) <= 4


def test_an_overflow_is_an_error_and_no_count():
    counter = Counter(build_card(Tiling()), RedSumBackend(factor=np.inf))
    (result,) = counter.count_many([np.ones((8, 8, 3), np.uint8)])
    assert result.count is None
    assert "overflowed" in result.error
