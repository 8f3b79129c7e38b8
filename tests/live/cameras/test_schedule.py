from types import SimpleNamespace

import pytest

from headtally.live.cameras.schedule import Schedule
from headtally.live.config import Camera


def simulate_rows(camera, duration, outage=(0, 0), count_seconds=0.0):
    """Return each row's time and whether it is dead, and the number of missed rows."""
    now, rows, missed_count = 0.0, [], 0
    feed = SimpleNamespace()
    feed.has_update = lambda _: not outage[0] <= now < outage[1] or now > feed.deadline
    schedule = Schedule(feed, 0)
    while now < duration:
        feed.deadline = (outage[0] if outage[0] <= now < outage[1] else now) + camera.timeout
        if delay := schedule.get_delay(now):
            now += delay
            continue
        rows.append((now, now > feed.deadline))
        now += count_seconds
        missed_count += schedule.record_row(camera, now, rows[-1][1])
    return rows, missed_count


def test_death_and_recovery_are_reported_whatever_every_is():
    camera = Camera("a", "rtsp://localhost", every=600, timeout=5, fault_hold=10)
    rows, missed_count = simulate_rows(camera, 1201, outage=(100, 200))
    times, is_dead = zip(*rows, strict=True)
    assert times == pytest.approx((0, 105, 115.25, 200.1, 210.4, 600, 1200), abs=0.2)
    assert is_dead == (False, True, True, False, False, False, False)
    assert missed_count == 0


def test_a_slow_machine_skips_rows_and_does_not_fall_behind():
    rows, missed_count = simulate_rows(Camera("a", "rtsp://localhost"), 30, count_seconds=3)
    assert [time for time, _ in rows] == pytest.approx(range(0, 30, 3))
    assert missed_count == 18
