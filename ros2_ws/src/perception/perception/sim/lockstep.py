"""Simulated time: the system clock's while the stack keeps up, and in lockstep with it if not."""

import math
from collections import deque

from perception.types import SECOND

_MIN_STEP_NS, _MAX_STEP_NS = SECOND // 200, SECOND // 30
_MAX_FREE_STEP_NS = SECOND // 3  # while no supervisor is running
_MAX_SUPERVISOR_LAG_NS = 45 * SECOND // 1000  # by which the supervisor's clock may lag this one
_MAX_ACTION_LATENCY_NS = SECOND // 20  # from a frame to its action
_MAX_BACKLOG_NS = SECOND // 2  # of delay that is recovered by running faster than real time
_WAIT_TIMEOUT_NS = 4 * SECOND  # after which a process is considered dead, and time advances again
_RATE_WINDOW_NS = 2 * SECOND


class LockstepClock:
    """All stamps are nanoseconds. `system_ns` is the system clock's."""

    def __init__(self, system_ns: int) -> None:
        self.now_ns, self._offset_ns = system_ns, 0
        self._supervisor_limit_ns: float = math.inf
        self._pending_frames: deque[int] = deque()
        self._waiting_since_ns: int | None = None  # on the system clock
        self._history = deque([(system_ns, system_ns)])

    @property
    def real_time_factor(self) -> float:
        (system_start, start), (system_end, end) = self._history[0], self._history[-1]
        return (end - start) / (system_end - system_start) if system_end > system_start else 1.0

    def set_supervisor_limit(self, supervisor_ns: int, limit_ns: int) -> None:
        """The supervisor's clock is at `supervisor_ns`, and an input times out at `limit_ns`."""
        has_timed_out = (
            self._supervisor_limit_ns == math.inf and limit_ns < self.now_ns + _MIN_STEP_NS
        )
        if not has_timed_out:
            self._supervisor_limit_ns = min(limit_ns, supervisor_ns + _MAX_SUPERVISOR_LAG_NS)

    def add_frame(self, stamp_ns: int) -> None:
        """Wait for this frame's action."""
        self._pending_frames.append(stamp_ns)

    def add_action(self, stamp_ns: int) -> None:
        while self._pending_frames and self._pending_frames[0] <= stamp_ns:
            self._pending_frames.popleft()

    def advance_time(self, system_ns: int) -> bool:
        """Returns whether `now_ns` has advanced."""
        if system_ns - (self._waiting_since_ns or system_ns) > _WAIT_TIMEOUT_NS:
            self._supervisor_limit_ns = math.inf
            self._pending_frames.clear()
        limit_ns = self._supervisor_limit_ns
        if self._pending_frames:
            limit_ns = min(limit_ns, self._pending_frames[0] + _MAX_ACTION_LATENCY_NS)
        lag_ns, max_step_ns = system_ns - self.now_ns, _MAX_FREE_STEP_NS
        if limit_ns < math.inf or self._offset_ns:
            self._offset_ns = max(self._offset_ns, lag_ns - _MAX_BACKLOG_NS)
            max_step_ns = _MAX_STEP_NS
        self._offset_ns = min(self._offset_ns, lag_ns)  # the system clock may be set back
        step_ns = int(min(lag_ns - self._offset_ns, max_step_ns, limit_ns - self.now_ns))
        if has_advanced := step_ns >= _MIN_STEP_NS:
            self.now_ns += step_ns
        self._waiting_since_ns = None if has_advanced else self._waiting_since_ns or system_ns
        self._history.append((system_ns, self.now_ns))
        while self._history[1][0] < system_ns - _RATE_WINDOW_NS:
            self._history.popleft()
        return has_advanced
