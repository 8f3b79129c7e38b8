import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headtally import Counter
from headtally.geometry.patches import (
    BATCH_SIZES,
    EMPTY,
    HIGH,
    LOW,
    MEDIUM,
    PATCH_SIZE,
    VIEWS,
    classify_patch,
)
from headtally.modelcard import ModelCard, Tiling

CC_MAX = 40
HEAD = 64
CARD = ModelCard("fake", {"align": True}, 8, Tiling(), "patches", CC_MAX)


class OracleBackend:
    """Knows the true points: a head is one red pixel. It counts each view in two ways."""

    name, precision, workers = "fake", "fp32", 2

    def __init__(self, batch):
        self.batch_pixels, self.batches = batch * PATCH_SIZE**2, set()

    def run(self, graph, inputs, device_outputs=(), single_threaded=False):
        red = inputs["image"][..., 0]
        self.batches.add(len(red))
        if graph == "classify":
            classes = [classify_patch(np.count_nonzero(patch), CC_MAX) for patch in red]
            segmentation = red.reshape(-1, 1, 32, 8, 32, 8).any(axis=(3, 5)).astype(np.float32)
            return {"classes": np.eye(4)[classes], "segmentation": segmentation, "features_0": red}
        counts = np.zeros((len(red), 1, 1, 1), np.float32)
        for slot, (index, view) in enumerate(zip(inputs["index"], inputs["view"], strict=True)):
            if red[slot].any():  # batch padding is black
                points = np.argwhere(inputs["features_0"][index])[:, ::-1].astype(np.float32)
                counts[slot] = len(VIEWS[view].transform_points(points))
            assert red[slot].sum() / HEAD / VIEWS[view].zoom ** 2 == counts[slot].item()
        return {"counts": counts}


def coordinates(length):
    edges = [at for line in range(0, length + 1, 128) for at in (line - 1, line)] + [length - 1]
    return st.integers(0, length - 1) | st.sampled_from([at for at in edges if 0 <= at < length])


@st.composite
def images(draw):
    sides = st.integers(1, 700) | st.sampled_from([128, 129, 255, 256, 257, 385])
    width, height = draw(sides), draw(sides)
    image = np.zeros((height, width, 3), np.uint8)
    heads = st.tuples(coordinates(width), coordinates(height))
    for x, y in draw(st.lists(heads, min_size=draw(st.sampled_from([0, 30])), max_size=80)):
        image[y, x, 0] = HEAD
    return image


@given(st.lists(images(), min_size=1, max_size=4), st.sampled_from([1, 2, 4, 16, 64]))
def test_no_head_is_lost_or_counted_twice(scenes, batch):
    backend = OracleBackend(batch)
    for scene, result in zip(scenes, Counter(CARD, backend).count_many(scenes), strict=True):
        assert result.count == pytest.approx(np.count_nonzero(scene), abs=1e-3)
        rows, columns = np.nonzero(scene[..., 0])
        with_heads = list({*zip(rows // 8, columns // 8, strict=True)})
        assert sum(result.density[cell] for cell in with_heads) >= 0.99 * result.count
    assert backend.batches <= {size for size in BATCH_SIZES if size <= batch}


def test_each_class_is_routed_and_reported():
    image = np.zeros((256, 1024, 3), np.uint8)
    for patch, heads in enumerate([0, 2, 8, 9]):
        image[120 : 120 + heads, 256 * patch + 128, 0] = HEAD
    result = Counter(CARD, OracleBackend(16)).count(image)
    assert result.maps["classes"].tolist() == [[EMPTY, LOW, MEDIUM, HIGH]]
    assert result.count == pytest.approx(19)


def test_a_classifier_that_overflows_gives_no_count():
    class OverflowingBackend(OracleBackend):
        def run(self, graph, inputs, **options):
            return super().run(graph, inputs) | {"classes": np.full((1, 4), np.nan)}

    (result,) = Counter(CARD, OverflowingBackend(1)).count_many([np.zeros((9, 9, 3), np.uint8)])
    assert result.count is None
