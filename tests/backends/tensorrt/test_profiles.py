import dataclasses
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headtally.backends.cuda.limits import GPU_BATCH_PIXELS, MIN_IMAGE_SIDE
from headtally.backends.tensorrt.profiles import build_profile
from headtally.backends.tensorrt.versions import Version
from headtally.errors import HeadtallyError
from headtally.geometry.tiles import plan_tiles
from headtally.modelcard import Tiling

SIDES = st.integers(MIN_IMAGE_SIDE, 8192)
TILINGS = [Tiling(margin=96), Tiling(multiple=64, pads=True), Tiling(500, 500, 20, 48)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(SIDES, SIDES, st.sampled_from(TILINGS))
def test_profile_covers_every_input_shape_of_the_runtime(density_model, width, height, tiling):
    card, graph = (
        dataclasses.replace(density_model.card, tiling=tiling),
        density_model.read_graph("density", "fp32"),
    )
    dynamic, fixed = (
        build_profile(graph, card, size).shapes["image"] for size in (None, (width, height))
    )
    rows, columns = plan_tiles(card, width, height)
    input_shapes = {(1, row.length, column.length, 3) for row in rows for column in columns}
    assert input_shapes == {fixed.min, (1, *fixed.max[1:])}
    assert fixed.max[0] == 1 or math.prod(fixed.max[:3]) <= GPU_BATCH_PIXELS
    assert dynamic.covers(fixed.min)
    assert dynamic.covers(dynamic.opt)


@pytest.mark.parametrize(
    ("size", "batch_size"), [((1280, 720), 8), ((1920, 1080), 4), ((2048, 2048), 2)]
)
def test_profile_of_a_camera_size_has_its_batch_size(density_model, size, batch_size):
    card = dataclasses.replace(density_model.card, tiling=Tiling(multiple=64, pads=True))
    profile = build_profile(density_model.read_graph("density", "fp32"), card, size)
    assert profile.format_shapes("max").startswith(f"image:{batch_size}x")


@pytest.mark.parametrize(
    ("text", "version"), [("8.5", (8, 5)), ("10.16.1.11", (10, 16)), ("11", (11, 0))]
)
def test_version_strings_are_parsed(text, version):
    assert Version.parse(text) == Version(*version)


@pytest.mark.parametrize("text", ["8.4", "6.2", "", "latest", "10,3", "100300"])
def test_invalid_and_unsupported_versions_are_rejected(text):
    with pytest.raises(HeadtallyError, match=r"from 8\.5 on"):
        Version.parse(text)
