"""Schedules the Franka Hand's goals, which cannot be preempted.

`grasp` ignores its width, closes until contact, and fails if the Hand already grasps. `move` stops
at its width, applies no holding force, and does not return while an object blocks it.
"""

import math
from dataclasses import dataclass

GOAL_TIMEOUT = 5.0  # seconds; a full stroke takes about one

_SETTLE_TIME = 0.25  # seconds for which a closing move's width must stay the same
_STALL_TIME = 0.6  # seconds without motion, after which a closing move is blocked
_TOLERANCE = 0.001  # m


@dataclass
class _ActiveGoal:
    width: float
    start_time: float
    is_closing_move: bool
    may_grasp: bool = True  # if the move is blocked
    is_cancelled: bool = False


class HandGoalScheduler:
    """One goal is in flight at a time, and only the latest request waits. A width of 0 is a grasp.

    A closing move is delayed, so that a ramp down to 0 becomes one grasp. If it is blocked, it is
    cancelled and replaced by a grasp.
    """

    def __init__(self, max_width: float) -> None:
        self._max_width = max_width
        self._pending: tuple[float, float] | None = None  # a width, and when it was requested
        self._goal: _ActiveGoal | None = None
        self._width = self._rest_width = math.nan  # measured: the latest, and at `_motion_time`
        self._motion_time = -math.inf
        self._grasp_width = -math.inf  # measured when the last goal ended, if that was a grasp
        self._has_failed = False

    def add_measurement(self, width: float, time: float) -> None:
        self._width = width
        if not abs(width - self._rest_width) < _TOLERANCE:
            self._rest_width, self._motion_time = width, time

    def request_width(self, width: float, time: float) -> None:
        self._pending = width, time

    def cancel_request(self) -> bool:
        """Returns whether the last request may now go unfulfilled."""
        had_request, self._pending = self._pending is not None, None
        if self._goal:
            self._goal.may_grasp = False
        return had_request or bool(self._goal and self._goal.is_closing_move)

    def poll_goal(self, time: float) -> float | None:
        """The width of a goal to send now."""
        if self._goal or self._pending is None:
            return None
        width, request_time = self._pending
        is_grasping = self._width < self._grasp_width + _TOLERANCE
        if is_grasping and width < min(self._width + _TOLERANCE, self._max_width):
            # The grasp already holds an object this wide. A move waits, in case the object slips.
            self._pending = self._pending if width else None
            return None
        is_closing_move = 0 < width < self._width - _TOLERANCE
        if is_closing_move and time - request_time < _SETTLE_TIME:
            return None
        self._pending, self._goal = None, _ActiveGoal(width, time, is_closing_move)
        self._grasp_width = -math.inf
        return width

    def poll_cancellation(self, time: float) -> bool:
        """Whether to cancel the goal in flight now."""
        goal = self._goal
        if goal is None or goal.is_cancelled or not goal.is_closing_move:
            return False
        is_at_rest = time - max(goal.start_time, self._motion_time) > _STALL_TIME
        goal.is_cancelled = is_at_rest and self._width > goal.width + _TOLERANCE
        return goal.is_cancelled

    def on_result(self, is_success: bool, time: float) -> None:
        goal, self._goal = self._goal, None
        if goal is None:
            return
        if goal.is_closing_move and (goal.is_cancelled or not is_success):
            is_released = self._pending and self._pending[0] > self._width + _TOLERANCE
            if goal.may_grasp and not is_released:
                self.request_width(0.0, time)
        elif not is_success:
            self.on_rejection()
        elif goal.width == 0:
            self._grasp_width = self._width

    def on_rejection(self) -> None:
        self._goal, self._pending, self._has_failed = None, None, True

    def poll_failure(self, time: float) -> bool:
        """Reports each failed or timed-out goal once."""
        if self._goal and time - self._goal.start_time > GOAL_TIMEOUT:
            self.on_rejection()
        has_failed, self._has_failed = self._has_failed, False
        return has_failed
