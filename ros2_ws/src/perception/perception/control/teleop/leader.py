"""Following a leader arm with the Franka's joints, such as GELLO."""

import math
from typing import Any

import numpy as np

from perception.errors import InputError
from perception.geometry import Array
from perception.robots.robot_model import RobotModel
from perception.ros_io.messages import format_names
from perception.sensors.joints import find_layout, read_angles, read_width
from perception.types import SECOND

FLOAT32 = "std_msgs/msg/Float32"

_TIMEOUT_NS = 120 * SECOND // 1000  # GELLO publishes at 25 Hz or more
_GRIPPER_TIMEOUT_NS = SECOND // 2
_MAX_DISTANCE = 0.8  # rad in any joint, from which the leader is refused
_APPROACH_SPEED = 0.15  # rad/s
_MAX_JUMP = 0.3  # rad between two messages; a larger change is approached slowly
_MAX_STEP = 0.1  # seconds of the approach that pass at once
_GRIPPER_TOLERANCE = 0.25  # of `max_width`, within which the leader's gripper takes over


class LeaderFollower:
    """The target is the leader's position plus an offset. The offset starts as the distance to the
    arm, so that nothing jumps, and shrinks at `_APPROACH_SPEED`."""

    def __init__(self, robot: RobotModel) -> None:
        self._joint_count, self._max_width = robot.joint_count, robot.gripper.max_width
        self._leader_q: Array | None = None
        self._leader_width: float | None = None
        self._offset: Array | None = None
        self._received_ns = self._width_received_ns = self._stamp_ns = 0
        self._is_gripper_following = False

    def add_joint_state(self, state: Any, now_ns: int) -> None:
        """Raises InputError, and stops following, unless `state` has one arm's positions."""
        previous, self._leader_q = self._leader_q, None
        layout = find_layout(tuple(state.name))
        if len(layout.arms) != 1:
            raise InputError(
                f"it must name the joints of one arm, such as fr3_joint1 to "
                f"fr3_joint{self._joint_count}, but has {format_names(state.name)}"
            )
        if (q := read_angles(state, *layout.arms.values())) is None:
            raise InputError("its positions are missing or NaN")
        if (width := read_width(state, next(iter(layout.grippers.values()), None))) is not None:
            self._leader_width = min(max(width, 0.0), self._max_width)
            self._width_received_ns = now_ns
        if previous is None or np.abs(q - previous).max() > _MAX_JUMP:
            self._offset = None
        self._leader_q, self._received_ns = q, now_ns

    def add_gripper_fraction(self, fraction: float, now_ns: int) -> None:
        """0 is closed and 1 is open. Raises InputError for any other value."""
        if not (math.isfinite(fraction) and 0 <= fraction <= 1):
            raise InputError(f"its value is {fraction:g}, and must be from 0 (closed) to 1 (open)")
        self._leader_width, self._width_received_ns = fraction * self._max_width, now_ns

    def reset(self) -> None:
        """The next motion starts from the arm's measured state."""
        self._offset, self._is_gripper_following = None, False

    def is_connected(self, now_ns: int) -> bool:
        return self._leader_q is not None and 0 <= now_ns - self._received_ns <= _TIMEOUT_NS

    def find_refusal(self, q: Array, now_ns: int) -> str | None:
        """Why an arm at `q` cannot follow."""
        if self._leader_q is None or not self.is_connected(now_ns):
            return "no joint states arrive from the leader"
        errors = q - self._leader_q
        if abs(errors[index := int(np.abs(errors).argmax())]) > _MAX_DISTANCE:
            return (
                f"the leader's joint {index + 1} is over {_MAX_DISTANCE} rad from the arm's; "
                f"turn it to about {q[index]:.1f} rad"
            )
        return None

    def compute_joint_target(self, q: Array, now_ns: int) -> Array:
        """Requires that `find_refusal` gives None."""
        assert self._leader_q is not None
        if self._offset is None:
            self._offset = q - self._leader_q
        elif distance := float(np.abs(self._offset).max()):
            step = _APPROACH_SPEED * min(max((now_ns - self._stamp_ns) / SECOND, 0), _MAX_STEP)
            self._offset = self._offset * max(0.0, 1 - step / distance)
        self._stamp_ns = now_ns
        return np.asarray(self._leader_q + self._offset)

    def compute_width_target(self, measured_width: float, now_ns: int) -> float | None:
        """None until the leader's gripper matches the arm's, so that no object is dropped."""
        if self._leader_width is None or now_ns - self._width_received_ns > _GRIPPER_TIMEOUT_NS:
            self._is_gripper_following = False
            return None
        tolerance, width = _GRIPPER_TOLERANCE * self._max_width, self._leader_width
        if measured_width > self._max_width - tolerance / 4:
            self._is_gripper_following |= width > self._max_width - tolerance
        else:  # the fingers may hold an object, so only a narrower command is safe
            self._is_gripper_following |= width < max(measured_width - tolerance, tolerance / 2)
        return width if self._is_gripper_following else None
