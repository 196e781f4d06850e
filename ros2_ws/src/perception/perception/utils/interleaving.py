"""Detecting a signal that two publishers send with different values."""

from collections import deque
from collections.abc import Sequence
from math import dist

from perception.types import SECOND

_WINDOW_NS = SECOND


class InterleavingDetector:
    """Two sources show as samples that jump to another value and back, repeatedly.

    A single discontinuity, such as a simulator's reset, or one outlier does not count.
    """

    def __init__(self, max_speed: float) -> None:
        self._max_speed = max_speed  # units a second
        self._previous: tuple[int, Sequence[float]] | None = None
        self._before_jump: Sequence[float] | None = None
        self._return_stamps: deque[int] = deque(maxlen=3)

    def add_sample(self, stamp_ns: int, value: Sequence[float], tolerance: float) -> bool:
        """Returns whether two sources have been interleaved within the last second."""
        previous_ns, previous = self._previous or (stamp_ns, value)
        self._previous = stamp_ns, value
        step = dist(value, previous)
        if step > tolerance + self._max_speed * abs(stamp_ns - previous_ns) / SECOND:
            if self._before_jump and dist(value, self._before_jump) < step / 2:
                self._return_stamps.append(stamp_ns)
            self._before_jump = previous
        stamps = self._return_stamps
        return len(stamps) == stamps.maxlen and abs(stamp_ns - stamps[0]) < _WINDOW_NS
