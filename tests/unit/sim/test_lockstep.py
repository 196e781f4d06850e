"""The simulator's clock, against a model of the pipeline with a given latency."""

import pytest

from perception.sim.lockstep import LockstepClock
from perception.types import SECOND
from support.sensor_data import MS, T0


def simulate_pipeline(clock: LockstepClock, start_ms, duration_ms, latency_ms):
    """Return the longest simulated time from a frame to its action."""
    frame_ns, due_ms, longest_ns = None, 0, 0
    for ms in range(start_ms, start_ms + duration_ms, 11):
        if frame_ns and ms >= due_ms:
            clock.add_action(frame_ns)
            frame_ns, longest_ns = None, max(longest_ns, clock.now_ns - frame_ns)
        clock.set_supervisor_limit(clock.now_ns, clock.now_ns + 140 * MS)
        if clock.advance_time(T0 + ms * MS) and not frame_ns:
            frame_ns, due_ms = clock.now_ns, ms + latency_ms
            clock.add_frame(frame_ns)
    return longest_ns


def test_clock_equals_system_clock_at_low_latency():
    clock = LockstepClock(T0)
    simulate_pipeline(clock, 0, 3301, 30)
    assert (clock.now_ns, clock.real_time_factor) == (T0 + 3300 * MS, 1)


def test_clock_waits_at_high_latency_and_bounds_catch_up():
    clock = LockstepClock(T0)
    assert simulate_pipeline(clock, 0, 11_000, 400) <= 50 * MS
    assert clock.real_time_factor == pytest.approx(0.2, abs=0.05)
    clock.add_action(clock.now_ns)
    before_ns = clock.now_ns
    simulate_pipeline(clock, 11_000, 5000, 20)
    assert 5 * SECOND < clock.now_ns - before_ns < 5.6 * SECOND


def test_clock_stops_at_supervisor_limit_until_timeout():
    clock = LockstepClock(T0)
    for ms in range(0, 4000, 10):
        clock.set_supervisor_limit(clock.now_ns, T0 + 140 * MS)
        clock.advance_time(T0 + ms * MS)
    assert clock.now_ns == T0 + 140 * MS
    for ms in range(4000, 4500, 10):
        clock.set_supervisor_limit(clock.now_ns, T0 + 140 * MS)
        clock.advance_time(T0 + ms * MS)
    assert clock.now_ns > T0 + 400 * MS


def test_clock_bounds_lead_over_stalled_supervisor():
    clock = LockstepClock(T0)
    clock.set_supervisor_limit(T0, T0 + 140 * MS)
    for ms in range(0, 1000, 10):
        clock.advance_time(T0 + ms * MS)
    assert clock.now_ns <= T0 + 45 * MS
