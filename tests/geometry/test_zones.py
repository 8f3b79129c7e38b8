import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headtally import HeadtallyError, Result
from headtally.geometry.zones import Zone, compute_zone_counts, integrate_polygons, parse_zones
from headtally.output.rows import build_row

SQUARE = [[0, 0], [1, 0], [1, 1], [0, 1]]
fractions = st.floats(0.01, 0.99)
sides = st.integers(1, 300)


def build_result(density, width, height):
    return Result("a", float(density.sum()), density=density, extent=(width / 8, height / 8))


@given(sides, sides, fractions, fractions, fractions, fractions)
def test_zones_that_partition_an_image_sum_to_its_count(width, height, top, bottom, x, y):
    shape = (math.ceil(height / 8), math.ceil(width / 8))
    result = build_result(np.random.default_rng(0).random(shape, np.float32), width, height)
    divider = ((top, 0), (x, y), (bottom, 1))  # bent, so that one of the two is concave
    left, right = (
        Zone("left", (*divider, (0, 1), (0, 0))),
        Zone("right", (*divider, (1, 1), (1, 0))),
    )
    assert sum(compute_zone_counts([left, right], result)) == pytest.approx(result.count, rel=1e-5)


@given(sides, sides, fractions, fractions)
def test_uniform_density_is_shared_by_area(width, height, x, y):
    pixels = np.zeros((math.ceil(height / 8) * 8, math.ceil(width / 8) * 8), np.float32)
    pixels[:height, :width] = 1
    density = pixels.reshape(len(pixels) // 8, 8, -1, 8).sum((1, 3))
    triangle = Zone("corner", ((1, 1), (1 - x, 1), (1, 1 - y)))
    (count,) = compute_zone_counts([triangle], build_result(density, width, height))
    assert count == pytest.approx(width * height * x * y / 2, rel=1e-5)


def test_row_has_the_count_and_density_of_each_zone():
    density = np.zeros((4, 8), np.float32)
    density[0, 7] = 6
    corner = Zone("top right", ((0.5, 0), (1, 0), (1, 0.5), (0.5, 0.5)), area_m2=4)
    opposite = Zone("bottom left", ((0, 0.5), (0.5, 0.5), (0.5, 1), (0, 1)))
    row = build_row(build_result(density, 64, 32), [corner, opposite])
    assert (row["zones"], row["density"]) == (
        {"top right": 6, "bottom left": 0},
        {"top right": 1.5},
    )
    row = build_row(Result("a", error="gone"), [corner])
    assert row["zones"] == row["density"] == {"top right": None}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_closed_ring_is_parsed_in_windows_encodings(encoding):
    zones = {"zones": [{"name": "Süd", "polygon": [*SQUARE, SQUARE[0]]}]}
    text = json.dumps(zones, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (zone,) = parse_zones(text.encode(encoding), "z.json")
    assert zone.name == "Süd"
    assert compute_zone_counts([zone], build_result(np.ones((2, 2), np.float32), 16, 16)) == [4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"polygon": [[0, 0], [640, 0], [640, 480]]}, "divide pixels"),
        ({"polygon": [[0, 0], [1, 1], [1, 0], [0, 0.5]]}, "crosses itself"),
        ({"polygon": [[0, 0], [0.5, 0.5], [1, 1]]}, "no area"),
        ({"polygon": SQUARE[:2]}, "3 to 200 corners"),
        ({"polygon": [[0, math.nan], *SQUARE[1:]]}, "must be a number"),
        ({"polygon": [[0, 0], [0.5, 0.5], [1, 1], [1, 0], [0.5, 0.5], [0, 0.8]]}, "'b'.*crosses"),
        ({"polygon": [[0, 0], [1, 1], [1, 0], [0.5, 0.5], [0, 0.8]]}, "'b'.*crosses"),
        ({"polygon": SQUARE * 2}, "'b'.*twice"),
        ({"polygon": [*SQUARE, [0, 0], [0.5, 0.2], [0.2, 0.5]]}, "'b'.*twice"),
        ({"area_m2": 10**400}, "'b': area_m2 must be"),
        ({"polygon": [[0, 10**400], *SQUARE[1:]]}, "'b': polygon"),
        ({"area_m2": 0}, "at least 0.01"),
        ({"area": 3}, "try area_m2"),
        ({"name": "a\nb"}, "one line"),
        ({"name": "first"}, "two zones are called 'first'"),
    ],
)
def test_invalid_zone_is_rejected_with_its_cause(change, message):
    zones = [{"name": "first", "polygon": SQUARE}, {"name": "b", "polygon": SQUARE} | change]
    with pytest.raises(HeadtallyError, match=message):
        parse_zones(json.dumps({"zones": zones}), "z.json")


@pytest.mark.parametrize("text", ["", "[]", '{"zones": []}', "[" * 100_000], ids=len)
def test_invalid_zones_file_is_rejected(text):
    with pytest.raises(HeadtallyError, match=r"z\.json"):
        parse_zones(text, "z.json")


def test_zone_with_a_hole_is_accepted():
    hole = [[0.25, 0.25], [0.25, 0.75], [0.75, 0.75], [0.75, 0.25], [0.25, 0.25]]
    zone = Zone("ring", (*SQUARE, SQUARE[0], *hole))
    result = build_result(np.ones((4, 4), np.float32), 32, 32)
    assert compute_zone_counts([zone], result) == pytest.approx([12])


def test_polygon_is_clipped_to_the_image():
    density = np.array([[1, 1, 0.5], [1, 1, 0.5]], np.float32)
    larger, half = np.array([[-9, -9], [40, -9], [-9, 40]]), np.array([[-5, -4], [5, 4], [-5, 4]])
    assert integrate_polygons(density, (2.5, 2), [larger, half]) == pytest.approx([5, 2.5])
