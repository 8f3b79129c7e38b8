from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count, islice

import numpy as np
import pytest
from PIL import Image

import headtally
from headtally import HeadtallyError, InputError
from headtally.media.synthetic import draw_crowd

SCENES = [draw_crowd(120 + 70 * seed, 300 - 40 * seed, seed) for seed in range(5)]
load = cache(headtally.load)


@pytest.fixture(params=["hanet-lite", "prm-lite"])
def shipped(request):
    return load(request.param)


def test_path_bytes_and_array_give_the_same_count(shipped, tmp_path):
    path = tmp_path / "scène 1.png"
    Image.fromarray(SCENES[2]).save(path)
    flipped_twice = SCENES[2][:, :, ::-1].copy()[:, :, ::-1]
    sources = (path, str(path), path.read_bytes(), SCENES[2], flipped_twice)
    (total,) = {shipped.count(source).count for source in sources}
    assert total > 5


@pytest.mark.parametrize(("width", "height"), [(1, 1), (7, 3), (333, 57), (9, 2300)])
def test_any_size_gives_a_map_that_sums_to_the_count(shipped, width, height):
    result = shipped.count(draw_crowd(width, height))
    assert result.density.shape == (-(-height // 8), -(-width // 8))
    assert result.density.min() >= 0
    assert result.density.sum() == pytest.approx(result.count, rel=1e-4)


def generate_blank_frames(width=1280, height=720):
    grain = np.random.default_rng(0).normal(14, 9, (height, width, 3))
    bars = [(1, 1, 1), (1, 1, 0), (0, 1, 1), (0, 1, 0), (1, 0, 1), (1, 0, 0), (0, 0, 1), (0, 0, 0)]
    frames = {
        "black": 0,
        "grey": 128,
        "white": 255,
        "night": grain.clip(0, 255),
        "colour bars": np.repeat(bars, width // 8, axis=0) * 191,
    }
    return {name: np.full((height, width, 3), v, np.uint8) for name, v in frames.items()}


def test_blank_frames_count_under_one(shipped):
    counts = {name: shipped.count(frame).count for name, frame in generate_blank_frames().items()}
    assert all(0 <= each < 1 for each in counts.values()), counts


def test_concurrent_threads_get_their_own_results(shipped):
    expected = [shipped.count(scene).count for scene in SCENES]
    with ThreadPoolExecutor(8) as pool:
        actual = [result.count for result in pool.map(shipped.count, SCENES * 4)]
    assert actual == expected * 4
    assert len(set(expected)) == len(SCENES)


def test_count_many_keeps_the_order_and_reports_failures(shipped):
    results = list(shipped.count_many([SCENES[0], b"broken", "missing.jpg", SCENES[1]]))
    expected = [pytest.approx(shipped.count(scene).count, rel=1e-3) for scene in SCENES[:2]]
    assert [result.count for result in results] == [expected[0], None, None, expected[1]]
    assert [bool(result.error) for result in results] == [False, True, True, False]
    assert results[2].source == "missing.jpg"


def test_count_many_reads_a_bounded_number_ahead(counter):
    read_count = count()
    endless = (SCENES[0] for _ in read_count)
    assert len(list(islice(counter.count_many(endless), 3))) == 3
    assert next(read_count) <= 4 + 4 * counter.backend.workers


def test_reused_frame_buffer_is_copied_before_it_is_queued(counter):
    frames, buffer = [draw_crowd(128, 128, seed) for seed in range(6)], SCENES[1][:128, :128].copy()

    def generate_frames():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    expected = [result.count for result in counter.count_many(frames)]
    assert [result.count for result in counter.count_many(generate_frames())] == expected


def test_scale_resizes_the_image(counter):
    doubled = SCENES[1].repeat(2, axis=0).repeat(2, axis=1)
    assert headtally.load(scale=0.5).count(doubled).count == counter.count(SCENES[1]).count


def test_count_raises_for_an_unreadable_image(counter):
    with pytest.raises(InputError, match=r"missing\.jpg: No such file"):
        counter.count("missing.jpg")


@pytest.mark.parametrize("shape", [(1, 2_000_000), (2_000_000, 1), (8, 1_000_000)])
def test_extremely_thin_image_is_rejected_without_inference(shipped, monkeypatch, shape):
    monkeypatch.setattr(shipped.estimator, "estimate", None)
    (result,) = shipped.count_many([np.zeros((*shape, 3), np.uint8)])
    assert (result.count, "too thin" in result.error) == (None, True)


@pytest.mark.parametrize("size", [(1, 1), (60_000, 100), (300, 100_000), (16_000, 15_000)])
def test_panoramas_and_large_images_pass_the_size_check(shipped, size):
    assert shipped.check_size(*size) == size


def test_memory_error_in_the_decoder_fails_only_that_image(counter):
    def decode(source):
        return np.empty(1 << 60, np.uint8) if source == "huge" else SCENES[0]

    results = headtally.Counter(counter.card, counter.backend, decoder=decode).count_batch(
        ["huge", "small"]
    )
    assert (results[0].count, "not enough memory" in results[0].error) == (None, True)
    assert results[1].count == pytest.approx(counter.count(SCENES[0]).count, rel=1e-3)


def test_memory_error_in_the_network_fails_only_that_image(counter, monkeypatch):
    expected, estimate = counter.count(SCENES[0]).count, counter.estimator.estimate

    def estimate_small_images(images, single_threaded):
        if any(image is SCENES[1] for image in images):
            raise MemoryError
        return estimate(images, single_threaded)

    monkeypatch.setattr(counter.estimator, "estimate", estimate_small_images)
    results = counter.count_batch([SCENES[1], SCENES[0]])
    assert [result.count for result in results] == [None, pytest.approx(expected, rel=1e-3)]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": "hanet"}, "headtally train"),
        ({"backend": "cuda"}, "choose auto"),
        ({"precision": "fp8"}, "fp32"),
        ({"scale": 0}, "scale"),
        ({"scale": float("nan")}, "scale"),
    ],
)
def test_invalid_option_error_names_the_remedy(options, reason):
    with pytest.raises(HeadtallyError, match=reason):
        headtally.load(**options)


@pytest.mark.parametrize("image_count", [1, 2])
def test_count_many_gives_a_sole_image_every_core(counter, monkeypatch, image_count):
    expected, flags, run = counter.count(SCENES[0]).count, [], counter.backend.run

    def record_flag(graph, inputs, *, single_threaded):
        flags.append(single_threaded)
        return run(graph, inputs, single_threaded=single_threaded)

    monkeypatch.setattr(counter.backend, "run", record_flag)
    counts = [result.count for result in counter.count_many([SCENES[0]] * image_count)]
    assert counts == pytest.approx([expected] * image_count, rel=1e-4)
    assert flags == [image_count > 1] * image_count
