"""Turns the widths of action chunks into infrequent gripper commands."""

import math

# All are fractions of `max_width`.
_CLOSE_BELOW, _OPEN_ABOVE = 0.375, 0.625  # for binary widths; in between, nothing is commanded
_END_MARGIN = 0.05  # a continuous width this near to an end of the stroke commands that end
_DEADBAND, _REVERSAL_DEADBAND = 0.025, 0.05  # a smaller change is not commanded
_MIN_TRAVEL = 0.01  # fingers that move less than this in `_REST_TIME` are at rest

_REST_TIME = 0.15  # seconds
_START_TIME = 0.8  # seconds that the fingers may take to react to a command


class GripperCommandFilter:
    """A command is a width in metres. 0 closes the gripper with its grasp force."""

    def __init__(self, max_width: float) -> None:
        self._max_width = max_width
        self._command: float | None = None
        self._target = math.nan  # the requested width that caused `_command`
        self._direction = 0.0  # the last change of `_target`
        self._width = self._rest_width = math.nan  # measured: the latest, and at `_motion_time`
        self._motion_time = self._command_time = -math.inf

    def add_measurement(self, width: float, time: float) -> None:
        self._width = width
        if not abs(width - self._rest_width) < _MIN_TRAVEL * self._max_width:
            self._rest_width, self._motion_time = width, time

    def reset(self) -> None:
        """Forget the last command, which another program may have replaced."""
        self._command, self._target, self._direction = None, self._width, 0.0

    def update(self, width: float, is_continuous: bool, time: float) -> float | None:
        """Returns the command for a requested `width`, or None to leave the gripper as it is."""
        fraction = width / self._max_width
        low, high = (_END_MARGIN, 1 - _END_MARGIN) if is_continuous else (_CLOSE_BELOW, _OPEN_ABOVE)
        command = 0.0 if fraction < low else self._max_width if fraction > high else width
        if is_continuous:
            width = min(max(width, 0.0), self._max_width)
            if self._is_in_deadband(width) or (
                low <= fraction <= high and self._is_grasping(width, time)
            ):
                return None
        elif low <= fraction <= high:
            return None
        else:
            width = command
        if width != self._target:
            self._target, self._direction = width, width - self._target
        if command == self._command:
            return None
        self._command, self._command_time = command, time
        return command

    def _is_in_deadband(self, width: float) -> bool:
        change = width - self._target
        deadband = _REVERSAL_DEADBAND if change * self._direction < 0 else _DEADBAND
        return abs(change) < deadband * self._max_width

    def _is_grasping(self, width: float, time: float) -> bool:
        """Whether an object blocks the fingers, and `width` does not release it."""
        tolerance = _DEADBAND * self._max_width
        return (
            self._command is not None
            and time - self._motion_time > _REST_TIME
            and (self._motion_time > self._command_time or time - self._command_time > _START_TIME)
            and self._command + tolerance / 2 < self._width
            and width < self._width + tolerance
        )
