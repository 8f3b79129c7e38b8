import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headtally.geometry.resampling import resample_density
from headtally.geometry.zones import integrate_polygons

EXTENTS = st.tuples(*[st.integers(1, 200).map(lambda pixels: pixels / 8)] * 2)


@given(EXTENTS, EXTENTS)
def test_each_cell_gets_the_integral_over_its_area(extent, target):
    density = np.random.default_rng(0).random([math.ceil(s) for s in extent[::-1]], np.float32)
    resampled = resample_density(density, extent, target)
    assert resampled.shape == (math.ceil(target[1]), math.ceil(target[0]))
    assert resampled.sum() == pytest.approx(density.sum(), rel=1e-4)
    row, column = resampled.shape[0] - 1, resampled.shape[1] // 2
    cell = (np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) + np.array([column, row])) / target * extent
    (expected,) = integrate_polygons(density, extent, [cell])
    assert resampled[row, column] == pytest.approx(expected, abs=1e-3, rel=1e-4)
