import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headtally.errors import HeadtallyError
from headtally.intervals import IntervalCalibration
from headtally.modelcard import open_model

COUNTS = st.floats(0, 1e5)
TIGHT = IntervalCalibration(0.9, 1.1, 1.0)


@pytest.mark.parametrize(
    ("count", "expected"), [(1000, (620, 1500)), (3, (0.6, 5.4)), (0, (0, 1.2)), (-2, (0, 1.2))]
)
def test_default_interval(count, expected):
    assert IntervalCalibration().compute_interval(count) == pytest.approx(expected)


@given(COUNTS, COUNTS)
def test_zone_interval_holds_its_count_and_lies_between_relative_and_absolute_margins(count, rest):
    low, high = TIGHT.compute_interval(count, count + rest)
    assert 0 <= low <= count < high
    assert high >= TIGHT.compute_interval(count)[1] - 1e-6
    assert high - count <= TIGHT.compute_interval(count + rest)[1] - count - rest + 1e-6


@given(COUNTS, st.floats(1, 5))
def test_widened_interval_contains_the_default(count, factor):
    low, high = TIGHT.widen(factor).compute_interval(count)
    default_low, default_high = IntervalCalibration().compute_interval(count)
    assert low <= default_low
    assert high >= default_high


def test_card_without_intervals_opens_and_invalid_ones_are_refused(tmp_path):
    values = json.loads((open_model("hanet-lite").directory / "model.json").read_text())
    values.pop("intervals", None)
    (tmp_path / "model.json").write_text(json.dumps(values))
    assert open_model(tmp_path).card.intervals is None
    (tmp_path / "model.json").write_text(json.dumps(values | {"intervals": {"low_ratio": 1.2}}))
    with pytest.raises(HeadtallyError, match="intervals: low_ratio must be from 0 to 1"):
        open_model(tmp_path)
