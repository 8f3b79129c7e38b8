import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headtally.data.samples import clip_points
from headtally.data.targets import build_density_target, compute_adaptive_sigmas

SIDES = st.integers(1, 300)
FRACTIONS = st.one_of(st.sampled_from([0, 1, -0.01, 1.01]), st.floats(0, 1))


@given(
    SIDES,
    SIDES,
    st.sampled_from([1, 4, 8, 16, 256]),
    st.one_of(st.none(), st.floats(0.5, 50)),
    st.lists(st.tuples(FRACTIONS, FRACTIONS), max_size=8),
)
def test_each_head_adds_one_including_border_and_coincident_heads(
    width, height, stride, sigma, positions
):
    heads = np.array(positions * 2, np.float32).reshape(-1, 2) * np.float32((width, height))
    points = clip_points(heads, width, height)[0]
    target = build_density_target(
        points, width, height, stride, sigma or compute_adaptive_sigmas(points, 4)
    )
    assert target.shape == (-(-height // stride), -(-width // stride))
    assert target.min() >= 0
    assert target.sum(dtype=np.float64) == pytest.approx(2 * len(positions), abs=1e-4)


def test_head_mass_is_in_its_own_cell():
    target = build_density_target(np.array([[44, 12]], np.float32), 64, 32, 8, 2.0)
    assert target[1, 5] == pytest.approx(1)


def test_adaptive_sigma_is_smaller_in_denser_crowd():
    square = np.array([[0, 0], [0, 10], [10, 0], [10, 10]], np.float32)
    sigmas = compute_adaptive_sigmas(np.concatenate([square, 500 + 3 * square]), 4)
    assert sigmas == pytest.approx([2 + 2**0.5] * 4 + [3 * (2 + 2**0.5)] * 4)
