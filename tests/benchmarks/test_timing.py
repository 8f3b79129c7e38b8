import math
import time

import pytest

from benchmarks.suite.results import Spread, Timing, check_target
from benchmarks.suite.timing import BenchmarkCase, compute_speedup, find_fastest, time_interleaved


def create_timing(passes, pixels=100, error=None):
    return Timing("case", "default", 1, pixels, passes=passes, error=error)


def test_cases_are_interleaved_after_warm_up(context):
    images, calls = context.sample_images("all"), []

    def create_case(name):
        def count(paths):
            calls.append((name, paths == images))
            return [1.0] * len(paths)

        return BenchmarkCase(name, "default", lambda: (count, "fp32"), images)

    timings = time_interleaved([create_case("a"), create_case("b")], context.warm_up, 2)
    assert calls == [("a", False), ("b", False)] + [("a", True), ("b", True)] * 3
    assert [len(each.passes) for each in timings] == [3, 3]


def test_only_short_passes_get_extra_rounds(context, monkeypatch):
    monkeypatch.setattr("benchmarks.suite.timing.SHORT_PASS_SECONDS", 0.05)

    def create_case(seconds):
        def count(paths):
            time.sleep(seconds)
            return [1.0] * len(paths)

        return BenchmarkCase(
            "case", "default", lambda: (count, "fp32"), context.sample_images("all")
        )

    short, long = time_interleaved([create_case(0), create_case(0.06)], context.warm_up, 1, extra=2)
    assert (len(short.passes), len(long.passes)) == (4, 2)
    assert compute_speedup(short, long).median > 1


@pytest.mark.parametrize(
    ("count", "reason"),
    [
        (lambda paths: [1.0], "a finite count for each image"),
        (lambda paths: [math.nan] * len(paths), "a finite count for each image"),
        (lambda paths: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_case_with_invalid_counts_is_excluded(context, count, reason):
    images = context.sample_images("all")
    bad = BenchmarkCase("bad", "default", lambda: (count, "fp32"), images)
    failed, ours = time_interleaved(
        [bad, context.create_library_case("hanet-lite", "ours", images)], context.warm_up, 1
    )
    assert reason in failed.error
    assert find_fastest([failed, ours]) is ours
    assert compute_speedup(ours, failed) is None


def test_speedup_pairs_rounds_and_separates_first_pass():
    ours, baseline = create_timing([4, 1, 2, 1]), create_timing([4, 3, 4, 5])
    assert compute_speedup(ours, baseline) == Spread(3, 2, 5)
    assert compute_speedup(ours, baseline, first=True) == Spread(1, 1, 1)


def test_sampled_baseline_is_scaled_by_pixels():
    assert (
        compute_speedup(create_timing([1, 1], pixels=1000), create_timing([2, 2], pixels=10)).median
        == 200
    )


def test_fastest_case_may_differ_between_first_and_warm_pass():
    compiles, steady = create_timing([9, 1]), create_timing([2, 2])
    assert find_fastest([compiles, steady]) is compiles
    assert find_fastest([compiles, steady], first=True) is steady


@pytest.mark.parametrize(
    ("figure", "relation", "met"),
    [
        (2, "at least", True),
        (Spread(1.9, 1, 3), "at least", False),
        (2.1, "at most", False),
        (math.nan, "at most", False),
        (None, "at least", None),
    ],
)
def test_target_is_checked_against_median(figure, relation, met):
    assert check_target("what", figure, relation, 2).met is met
