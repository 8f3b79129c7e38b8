from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headtally.live.alerts.latches import MIN_HOLD_FRACTION, HoldTimer, Latch
from headtally.live.alerts.settings import AlertRule

RULE = AlertRule(above=100, clear_below=80, hold=2)


def list_transitions(counts, rule=RULE, interval=1):
    """Return (row index, state) for each transition. Without a rule, those of the fault alert."""
    latch, state, transitions = Latch(rule, rule.hold if rule else 2), None, []
    for index, count in enumerate(counts):
        row = {"time": index, "source": "a", "count": count, "error": None if count else "dead"}
        row |= {"zones": {"z": count and count / 2}, "density": {"z": count and count / 50}}
        if event := latch.update(row, index * interval, state):
            transitions.append((index, state := event["state"]))
    return transitions


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([], []),
        ([50, 50, 50, 50], [(2, "normal")]),
        ([101, 101, 99, 101, 99, 99], []),
        ([101] * 3 + [90] * 9, [(2, "firing")]),
        ([101] * 3 + [70, 90, 90, 70, 70, 70], [(2, "firing"), (8, "cleared")]),
        ([101] * 3 + [None] * 9, [(2, "firing")]),
        ([101] * 3 + [70, None, None, 70, 70, 70], [(2, "firing"), (8, "cleared")]),
        ([101, None, 101], [(2, "firing")]),
        ([101, None, None, None], []),
        ([101, *[None] * 3600, *[90] * 5, 101], []),
    ],
)
def test_hold_hysteresis_and_null(counts, expected):
    assert list_transitions(counts) == expected


@pytest.mark.parametrize("dip_index", range(1, 10))
@pytest.mark.parametrize("dip_count", [11.9, 0.1])
def test_one_dip_does_not_delay_firing(dip_index, dip_count):
    counts = [dip_count if index == dip_index else 13.5 for index in range(30)]
    assert list_transitions(counts, AlertRule(above=12)) == [(10, "firing")]


def test_one_spike_does_not_delay_clearing():
    counts = [14] * 11 + [5] * 4 + [14] + [5] * 10
    assert list_transitions(counts, AlertRule(above=12)) == [(10, "firing"), (21, "cleared")]


def test_noisy_counts_fire_promptly_and_only_above_the_threshold():
    def list_firing_times(mean):
        runs = np.random.default_rng(0).normal(mean, 2, (200, 120))
        transitions = (list_transitions(run, AlertRule(above=12)) for run in runs)
        return [next((i for i, state in run if state == "firing"), np.inf) for run in transitions]

    median, p95 = np.percentile(list_firing_times(13.5), [50, 95])
    assert (median <= 12, p95 <= 20) == (True, True)
    assert np.isfinite(list_firing_times(9.5)).sum() == 0


def test_burst_shorter_than_hold_does_not_fire():
    assert list_transitions([11] * 5 + [500] * 10 + [11] * 30, AlertRule(above=12)) == []


@pytest.mark.parametrize(("interval", "expected_index"), [(0.1, 100), (2, 5), (60, 1)])
def test_hold_is_in_seconds_of_row_time(interval, expected_index):
    assert list_transitions([13] * 200, AlertRule(above=12), interval) == [
        (expected_index, "firing")
    ]


@given(st.lists(st.booleans(), max_size=60), st.integers(1, 12))
def test_timer_equals_its_definition(observations, hold):
    timer = HoldTimer(hold)
    for end, is_true in enumerate(observations):
        expected = is_true and any(
            observations[start]
            and sum(observations[start:end]) / (end - start) >= MIN_HOLD_FRACTION
            for start in range(end - hold + 1)
        )
        assert timer.update(is_true, end) == expected


@given(st.lists(st.sampled_from([None, 70, 70, 90, 110, 110]), max_size=80))
def test_alerts_alternate_and_clear_only_on_real_counts(counts):
    transitions = list_transitions(counts)
    for (previous_index, previous_state), (index, state) in pairwise(transitions):
        assert previous_state != state
        assert index - previous_index > RULE.hold
    for index, state in transitions:
        assert counts[index] == (110 if state == "firing" else 70)
        assert state == "firing" or None not in counts[index - 2 : index]


def test_below_rule_has_hysteresis_and_ignores_null():
    counts = [20, None, 9, 10.5, None, 12]
    assert list_transitions(counts, AlertRule(below=10, hold=0))[1:] == [
        (2, "firing"),
        (5, "cleared"),
    ]


def test_zone_rule_uses_the_zone_count_or_density():
    counts = [60, 110, 210, 60]
    by_count, by_density = AlertRule(100, "z", hold=0), AlertRule(2, "z", "density", hold=0)
    assert list_transitions(counts, by_count)[1:] == [(2, "firing"), (3, "cleared")]
    assert list_transitions(counts, by_density)[1:] == [(1, "firing"), (3, "cleared")]
    assert list_transitions(counts, AlertRule(1, "absent from the row", hold=0)) == []


def test_null_counts_fire_the_camera_alert():
    counts = [5, None, 5, None, None, None, 5, 5, 5]
    assert list_transitions(counts, rule=None) == [(5, "firing"), (8, "cleared")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exactly one of above and below"),
        ({"above": 5, "below": 2}, "exactly one of above and below"),
        ({"below": 0}, "below must be from"),
        ({"below": 5, "clear_above": 4}, "clear_above must be at least"),
        ({"below": 5, "clear_below": 4}, "clear_below requires above"),
        ({"above": 5, "clear_above": 6}, "clear_above requires below"),
        ({"above": 5, "name": "camera"}, "the fault alert"),
        ({"above": 5, "name": " "}, "one line"),
    ],
)
def test_invalid_rule_is_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        AlertRule(**settings)
