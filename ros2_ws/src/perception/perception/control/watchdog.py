"""Timeouts and stamp checks for the supervisor's inputs."""

import math
from collections import deque
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from perception.types import SECOND

MAX_AGE = 0.5  # seconds from an input's stamp to its use
MAX_ACTION_AGE = 1.0  # the same for a policy's chunk, whose stamp precedes the inference
_MAX_FUTURE_OFFSET = 0.05  # seconds by which a stamp may lie in the future
_MAX_TICK, _MAX_PAUSE = 0.1, 8.0  # seconds: a simulated clock's longest step and longest pause
_HISTORY_LENGTH, _MIN_HISTORY_LENGTH = 12, 4  # messages from which an input's timing is measured


class ClockReading(NamedTuple):
    ros_ns: int
    monotonic: float  # seconds; the watchdog's clock, which never jumps


class InputTiming(NamedTuple):
    """Medians over an input's latest messages, in seconds."""

    period: float
    latency: float  # from the stamp to the arrival


class SimulatedClock:
    """A monotonic clock for a simulation that may be slow. It ignores jumps, and resumes after
    a pause of `_MAX_PAUSE`. Both therefore appear as a step between the two clocks."""

    def __init__(self) -> None:
        self._last, self._seconds = ClockReading(0, 0.0), 0.0

    def __call__(self, real: ClockReading) -> ClockReading:
        if real.ros_ns != self._last.ros_ns:
            step = (real.ros_ns - self._last.ros_ns) / SECOND
            self._seconds += step if 0 < step < 5 * _MAX_TICK else _MAX_TICK
            self._last = real
        paused = real.monotonic - self._last.monotonic
        return ClockReading(real.ros_ns, self._seconds + max(0.0, paused - _MAX_PAUSE))


class Watchdog:
    def __init__(self, timeouts: dict[str, float]) -> None:
        self._timeouts = timeouts  # seconds, by the input's name
        self._heartbeat_times: dict[str, float | None] = dict.fromkeys(timeouts)  # monotonic
        self._stamps_ns: dict[str, int] = {}
        self._errors: dict[str, str] = {}
        # The arrival time and age of each message with a new stamp, accepted or not.
        self._arrivals = {x: deque[tuple[float, float]](maxlen=_HISTORY_LENGTH) for x in timeouts}

    def record_heartbeat(
        self, source: str, stamp_ns: int, now: ClockReading, max_age: float = MAX_AGE
    ) -> bool:
        """Accepts only a new, recent stamp, so a frozen source times out."""
        if source not in self._timeouts:
            return False
        age = (now.ros_ns - stamp_ns) / SECOND
        step = stamp_ns - self._stamps_ns.get(source, 0)
        if step:
            self._arrivals[source].append((now.monotonic, age))
        if not -_MAX_FUTURE_OFFSET <= age <= max_age:
            offset = f"{age:.2f} s old" if age > 0 else f"{-age:.2f} s in the future"
            self._errors[source] = f"the stamps are {offset}; are the clocks synchronised?"
            return False
        if -SECOND < step <= 0:
            self._errors[source] = "the stamps do not advance"
            return False
        self._heartbeat_times[source], self._stamps_ns[source] = now.monotonic, stamp_ns
        self._errors.pop(source, None)
        return True

    def restart_timeout(self, source: str, now: ClockReading) -> None:
        self._heartbeat_times[source] = now.monotonic

    def invalidate(self, source: str, error: str) -> None:
        """`source` counts as timed out until its next heartbeat."""
        if source in self._timeouts:
            self._heartbeat_times[source], self._errors[source] = None, error

    def record_rejection(self, source: str, error: str) -> None:
        """Record why a message was rejected. The timeout still runs from the last heartbeat."""
        self._errors[source] = error

    def has_timed_out(self, source: str, now: ClockReading, fraction: float = 1) -> bool:
        last_time = self._heartbeat_times.get(source)
        return last_time is None or now.monotonic - last_time > fraction * self._timeouts[source]

    def get_timing(self, source: str) -> InputTiming | None:
        """None until enough messages have arrived."""
        if len(arrivals := self._arrivals[source]) < _MIN_HISTORY_LENGTH:
            return None
        times, ages = zip(*arrivals, strict=True)
        return InputTiming(median(b - a for a, b in pairwise(times)), median(ages))

    def find_next_expiry(
        self, now: ClockReading, ignored: tuple[str, ...], fraction: float
    ) -> tuple[float, str]:
        """The seconds until a live input has had no message for `fraction` of its timeout, and that
        input's name. They are negative if it already has."""
        expiries = [
            (last_time + fraction * self._timeouts[source] - now.monotonic, source)
            for source, last_time in self._heartbeat_times.items()
            if last_time is not None
            and now.monotonic - last_time <= self._timeouts[source]
            and not source.startswith(ignored)
        ]
        return min(expiries, default=(math.inf, ""))

    def find_timeout(
        self, now: ClockReading, ignored: tuple[str, ...] = (), fraction: float = 1
    ) -> str | None:
        """The first input that has had no message for `fraction` of its timeout, and why."""
        for source, last_time in self._heartbeat_times.items():
            if self.has_timed_out(source, now, fraction) and not source.startswith(ignored):
                duration = "yet" if last_time is None else f"for {now.monotonic - last_time:.2f} s"
                return f"{source}: {self._errors.get(source, f'no message {duration}')}"
        return None
