import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from headtally.errors import InputError
from headtally.geometry.points import locate_points
from headtally.results import Result


def create_result(density, scale=1.0, padding=0):
    density = np.asarray(density, np.float32)
    height, width = (side * 8 - padding for side in density.shape)
    return Result(
        None,
        float(density.sum(dtype=np.float64)),
        density=density,
        size=(width, height),
        extent=(width / 8, height / 8),
        original_size=(round(width / scale), round(height / scale)),
    )


def render_heads(heads, sigmas, shape=(60, 80)):
    y, x = np.indices(shape) * 8 + 4
    blobs = [
        np.exp(-((x - head_x) ** 2 + (y - head_y) ** 2) / (2 * sigma**2))
        for (head_x, head_y), sigma in zip(heads, sigmas, strict=True)
    ]
    return sum(blob / blob.sum() for blob in blobs)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=2, max_side=23),
        elements=st.floats(-1, 4, width=32),
    ),
    st.sampled_from([0.003, 0.05, 1]),
    st.integers(0, 7),
)
def test_there_is_one_point_inside_the_image_for_each_person(density, gain, padding):
    result = create_result(density * gain, padding=padding)
    points = locate_points(result)
    assert points.shape == (max(0, round(result.count)), 2)
    assert ((points >= 0) & (points < result.original_size)).all()


@pytest.mark.parametrize("scale", [0.5, 1, 2])
def test_points_are_at_the_heads_in_original_pixels(scale):
    heads = np.array([(101, 42), (122, 47), (500, 203), (37, 410)])
    points = locate_points(create_result(render_heads(heads, [4] * 4), scale))
    assert points * scale == pytest.approx(heads, abs=1.5)


def test_a_large_head_gets_one_point_next_to_small_heads():
    heads = np.array([(100, 40), (400, 200), (100, 400)])
    points = locate_points(create_result(render_heads(heads, [3, 24, 12])))
    assert points == pytest.approx(heads, abs=8)


def test_a_uniform_density_gives_distinct_and_evenly_distributed_points():
    points = locate_points(create_result(np.full((96, 128), 20_000 / (96 * 128))))
    histogram, *_ = np.histogram2d(*points.T, bins=4, range=[(0, 1024), (0, 768)])
    assert histogram == pytest.approx(np.full((4, 4), 1250), rel=0.1)
    assert len(np.unique(points, axis=0)) == 20_000


def test_people_in_one_cell_get_distinct_points():
    points = locate_points(create_result(np.pad([[4.0]], 2)))
    assert len(np.unique(points.round(1), axis=0)) == 4
    assert ((points >= 16) & (points < 24)).all()


def test_an_implausible_count_is_rejected():
    with pytest.raises(InputError, match="limit of 1000000 points"):
        locate_points(create_result([[1e9]]))
