from dataclasses import replace

import numpy as np
import pytest

from headtally import Result
from headtally.geometry.patches import EMPTY, HIGH
from headtally.geometry.zones import Zone
from headtally.output import drawing
from headtally.output.blur import blur_heads
from headtally.output.heatmaps import draw_heatmap, draw_patch_maps, draw_point_map

GREY = np.full((250, 500, 3), 128, np.uint8)


def build_single_head_result(row, column):
    density = np.zeros((32, 63), np.float32)
    density[row, column] = 1
    maps = {"classes": np.array([[EMPTY, HIGH]]), "segmentation": density}
    return Result(
        "a.jpg", 1, None, density, (500, 250), (500 / 8, 250 / 8), maps, original_size=(500, 250)
    )


def test_heatmap_is_aligned_with_the_density_map():
    changed = (draw_heatmap(GREY, build_single_head_result(20, 50)) != GREY).any(axis=2)
    changed[:, :250] = False  # the caption and the legend
    assert np.allclose(np.argwhere(changed).mean(axis=0), (163.5, 403.5), atol=1.5)


def test_classes_and_segmentation_are_aligned_with_the_image():
    maps = draw_patch_maps(GREY, build_single_head_result(20, 50))
    empty, high = maps["classes"][200, 250].astype(int), maps["classes"][200, 260].astype(int)
    assert np.ptp(empty) == 0
    assert high[0] > high[2] + 50
    assert np.allclose(
        np.argwhere(maps["segmentation"][..., 0]).mean(axis=0), (163.5, 403.5), atol=1.5
    )


def test_legend_states_the_people_per_window(monkeypatch):
    legends = []
    monkeypatch.setattr(drawing, "draw_legend", lambda *arguments: legends.append(arguments[1:]))
    result = replace(build_single_head_result(0, 0), original_size=(1000, 500))
    heatmap = draw_heatmap(GREY, replace(result, density=np.full((32, 63), 0.999 / 9, np.float32)))
    ((title, colours, ticks),) = legends
    assert (title, ticks) == ("People per 48 x 48 pixels", ["0", "0.5", "2"])
    colour = colours[0, round(255 * (1 / 2) ** 0.5)]
    assert heatmap[150, 300] == pytest.approx(0.62 * colour + 0.38 * 128, abs=3)


def test_zones_and_the_legend_are_drawn():
    zone = Zone("gate", ((0.5, 0.2), (0.9, 0.2), (0.9, 0.5), (0.5, 0.5)))
    result = build_single_head_result(30, 60)
    plain, zoned = draw_heatmap(GREY, result), draw_heatmap(GREY, result, [zone])
    changed = np.argwhere((plain != zoned).any(axis=2))
    assert [*changed.min(axis=0), *changed.max(axis=0)] == pytest.approx([50, 250, 125, 449], abs=4)
    assert np.ptp(plain[200:, :150], axis=2).max() > 200


@pytest.mark.parametrize("size", [(1, 1), (3, 400), (400, 3), (40, 30)])
def test_any_image_size_can_be_drawn(size):
    image, extent = np.zeros((*size[::-1], 3), np.uint8), np.divide(size, 8)
    density = np.ones(np.ceil(extent[::-1]).astype(int), np.float32)
    points = np.float32([size]) - 0.1
    result = Result(None, 1, None, density, size, extent, points=points, original_size=size)
    zones = [
        Zone("\u5165\u53e3", ((0, 0), (1, 0), (0, 1))),
        Zone("x" * 100, ((1, 1), (1, 0), (0, 1))),
    ]
    for draw in (draw_heatmap, draw_point_map):
        assert draw(blur_heads(image, result), result, zones).shape == image.shape


def test_points_are_drawn_at_their_positions_in_a_downscaled_image():
    points = np.float32([(801, 301)])
    result = replace(build_single_head_result(0, 0), points=points, original_size=(1000, 500))
    changed = (draw_point_map(GREY, result) != GREY).any(axis=2)
    changed[:, :250] = False
    assert np.argwhere(changed).mean(axis=0) == pytest.approx((150, 400), abs=0.6)


@pytest.mark.parametrize("mass", [0.2, 1])
def test_only_the_surroundings_of_a_head_are_blurred(mass):
    noise = np.random.default_rng(0).integers(0, 256, GREY.shape, np.uint8)
    result = build_single_head_result(20, 50)
    points = np.float32([(404, 164)])[: round(mass)]
    blurred = blur_heads(noise, replace(result, density=result.density * mass, points=points))
    assert blurred[140:188, 380:428].std() < 5
    assert np.array_equal(blurred[:, :340], noise[:, :340])
