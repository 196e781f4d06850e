"""Makes a long hold permanent, for any policy or planner.

A person who sees the arm stand still expects it to stay still, and may reach into the scene.
"""

from perception.policies.hold import Hold
from perception.types import SECOND

DONE_TIMEOUT_NS = 2 * SECOND
WAIT_TIMEOUT_NS = 3 * SECOND

_MIN_MOTION_NS = SECOND // 2  # shorter motion, such as one false detection, does not end a wait


class HoldLatch:
    """Latches after `DONE_TIMEOUT_NS` of "done", or `WAIT_TIMEOUT_NS` of holds for any reason.

    Time counts only while `is_enabled`, so the scene can be arranged around a disabled arm.
    Enabling does not release the latch; only `reset` does.
    """

    def __init__(self, release_hint: str = "give another instruction") -> None:
        """`release_hint` tells the operator what, besides /perception/forget, calls `reset`."""
        self.is_enabled = True  # the arm's state
        self._release_hint = release_hint
        self.reset()

    def reset(self) -> None:
        """Call for a new instruction, goal or episode."""
        self.latched_hold: Hold | None = None
        self._previous: tuple[int, Hold | None] | None = None  # the last arguments of `update`
        self._done_ns = self._wait_ns = self._motion_ns = 0

    def update(self, stamp_ns: int, hold: Hold | None) -> Hold | None:
        """Call for every frame, with the policy's decision. Returns None if the arm may move."""
        if not self.latched_hold:
            if not self.is_enabled:
                self.reset()
                return hold
            if self._previous:
                previous_ns, previous_hold = self._previous
                self._add_interval(max(stamp_ns - previous_ns, 0), previous_hold)
            self._previous = stamp_ns, hold
        return self.latched_hold or hold

    def _add_interval(self, duration_ns: int, hold: Hold | None) -> None:
        """A frame's decision lasts until the next frame, however late that arrives."""
        if hold is None:
            self._done_ns, self._motion_ns = 0, self._motion_ns + duration_ns
            if self._motion_ns >= _MIN_MOTION_NS:
                self._wait_ns = 0
            return
        self._motion_ns, self._wait_ns = 0, self._wait_ns + duration_ns
        self._done_ns = self._done_ns + duration_ns if hold.reason.is_final else 0
        if self._done_ns <= DONE_TIMEOUT_NS and self._wait_ns <= WAIT_TIMEOUT_NS:
            return
        message = (
            f"{hold}; latched after {WAIT_TIMEOUT_NS / SECOND:g} s. "
            f"To resume, {self._release_hint} or call /perception/forget"
        )
        self.latched_hold = hold if hold.reason.is_final else Hold(hold.reason, message)
