import numpy as np
import pytest

from headtally import CountOptions
from headtally.errors import HeadtallyError
from headtally.geometry.zones import Zone, compute_zone_counts, compute_zone_intervals
from headtally.intervals import IntervalCalibration
from headtally.media.images import read_image, resize_image
from headtally.results import Result
from headtally.runtime.confidence import add_confidence, list_other_sizes
from tests.runtime.scaled_counter import IMAGE, create_counter

CONFIDENCE = CountOptions(confidence=True)
LEFT = ((0, 0), (0.5, 0), (0.5, 1), (0, 1))
WHOLE = ((0, 0), (1, 0), (1, 1), (0, 1))
CAMERA = IntervalCalibration(0.9, 1.1, 1.0, max_count=500)


def test_options_apply_to_each_image_and_a_plain_count_runs_the_network_once():
    counter = create_counter(400)
    options = [CountOptions(), None, CountOptions(points=True)]
    plain, default, located = counter.count_batch([IMAGE] * 3, options=options)
    assert sorted(counter.backend.widths) == [32, 45, 64, 64, 64, 90, 128]
    assert (plain.low, plain.high, plain.points, plain.uncertainty) == (None,) * 4
    assert compute_zone_intervals([Zone("left", LEFT)], plain) is None
    assert (default.count, default.warning, default.points) == (plain.count, None, None)
    assert (default.low, default.high) == pytest.approx((248, 600))
    assert (located.low, located.points.shape) == (None, (400, 2))


def test_points_are_in_pixels_of_the_original_image():
    counter = create_counter(400)
    points = counter.with_scale(2).count(IMAGE, CountOptions(points=True)).points
    assert 56 < points.max() <= 64
    assert counter.scale == 1
    with pytest.raises(HeadtallyError, match="scale must be above 0"):
        counter.with_scale(0)


@pytest.mark.parametrize(
    ("exponent", "scale", "problem", "advice"),
    [
        (1, 1, "too small (counts at other scales: 200 to 800)", "--scale 2"),
        (1, 2, "too small (counts at other scales: 400 to 1600)", "--scale 4"),
        (-1, 1, "too large or blurred", "--scale 0.5"),
    ],
)
def test_disagreement_warns_and_overrides_a_tight_calibration(exponent, scale, problem, advice):
    result = create_counter(400, exponent, scale, intervals=CAMERA).count(IMAGE)
    assert problem in result.warning
    assert f"try {advice}" in result.warning
    assert result.low < 0.62 * result.count
    assert result.high >= 2 * result.count


def test_disagreement_is_found_where_totals_agree_and_widens_its_zone():
    density = np.zeros((8, 8), np.float32)
    density[:, 4:] = 10
    result = Result(None, 320, density=density, extent=(8, 8), warning="earlier")
    result = add_confidence(result, {2: density[:, ::-1]}, IntervalCalibration(), 1, False)
    assert result.warning.startswith("earlier; the scales disagree")
    left, whole = compute_zone_intervals([Zone("left", LEFT), Zone("whole", WHOLE)], result)
    assert left == pytest.approx((0, 480))
    assert whole == pytest.approx((result.low, result.high))


@pytest.mark.parametrize(
    ("count", "scale", "expected"),
    [(400, 1, (360, 440)), (1000, 1, (620, 1500)), (400, 2, (248, 600))],
)
def test_camera_calibration_applies_up_to_its_max_count_at_scale_one(count, scale, expected):
    result = create_counter(count, scale=scale, intervals=CAMERA).count(IMAGE)
    assert (result.low, result.high) == pytest.approx(expected)


def test_model_of_fixed_size_gets_the_default_interval():
    counter = create_counter(400, size=(64, 64))
    result = counter.count(IMAGE)
    assert (result.low, result.high, counter.backend.widths) == (248, 600, [64])


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((1280, 720), [0.5, 0.71, 1.41, 2]),
        ((1920, 1080), [0.5, 0.71, 1.41]),
        ((4000, 3000), [0.5, 0.71]),
    ],
)
def test_large_images_are_not_enlarged(size, expected):
    assert [scale for scale, _ in list_other_sizes(*size)] == expected


@pytest.mark.parametrize(("error", "message"), [(MemoryError, "memory"), (None, "overflowed")])
def test_failure_at_another_scale_fails_only_that_image(error, message):
    counter = create_counter(400)
    run = counter.backend.run

    def run_or_fail(graph, inputs, single_threaded):
        outputs = run(graph, inputs, single_threaded)
        if inputs["image"].shape[2] < 128:
            return outputs
        if error:
            raise error
        return {"density": outputs["density"] * np.inf}

    counter.backend.run = run_or_fail
    failed, counted = counter.count_batch([IMAGE, IMAGE[:32, :32]])
    assert message in failed.error
    assert counted.high == pytest.approx(600)


@pytest.mark.parametrize("size", [(64, 64), (61, 35)])
def test_count_interval_zones_and_points_follow_overlapping_masks(size):
    masks = (LEFT, ((0.25, 0), (0.75, 0), (0.75, 1), (0.25, 1)))
    options = CountOptions(confidence=True, points=True, masks=masks)
    result = create_counter(400).count(IMAGE[: size[1], : size[0]], options)
    assert result.count == pytest.approx(100, abs=7)  # an edge is placed to within a pixel
    assert (result.high, result.warning) == (pytest.approx(1.5 * result.count), None)
    assert compute_zone_counts([Zone("left", LEFT)], result) == [0]
    assert result.points[:, 0].min() > 0.6 * size[0]


@pytest.fixture(scope="module")
def crowd(data_directory):
    image = read_image(data_directory / "ShanghaiTech/part_A/train_data/images/IMG_1.jpg")
    return resize_image(image, 128, 96)


def test_real_crowd_with_tiny_heads_gets_advice(counter, crowd):
    result = counter.count(crowd, CONFIDENCE)
    assert "heads may be too small" in result.warning
    assert result.count == counter.count(crowd).count


def test_real_gravel_is_no_crowd_at_any_scale(counter, data_directory):
    path = min((data_directory / "negatives/val").glob("sediment-*.jpg"))
    result = counter.count(resize_image(read_image(path), 320, 240), CONFIDENCE)
    assert result.high < 10
    assert "try --scale" not in (result.warning or "")


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([[(0, 0), (512, 0), (512, 768)]], "fractions from 0 to 1"),
        (LEFT, "a sequence of polygons"),
        ([[(0, 0), (1, float("nan")), (1, 1)]], "a sequence of polygons"),
        ([[(0, 0), (1, 1)]], "3 to 200 corners"),
    ],
)
def test_an_invalid_mask_is_rejected(masks, message):
    with pytest.raises(HeadtallyError, match=message):
        CountOptions(masks=masks)


@pytest.mark.parametrize("masks", [np.array([LEFT]), [[*map(list, LEFT)]]])
def test_masks_may_be_lists_or_arrays(masks):
    assert CountOptions(masks=masks).masks == (LEFT,)
