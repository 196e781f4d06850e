"""Detects an arm that does not follow its command."""

import numpy as np

from perception.config.rig import Rig
from perception.geometry import Array

_HAND_ERROR_PER_RADIAN = 0.3  # m of hand tracking error allowed per rad of `max_lag`
_START_LAG_FRACTION, _MIN_MOTION = 0.25, 0.002  # of `max_lag`, until a joint moves this many rad


class TrackingMonitor:
    def __init__(self, rig: Rig) -> None:
        self._rig, self._robot, self._tool = rig, rig.robot_model, rig.tool.pose
        self._start_q: Array | None = None  # until the arm has moved

    def reset(self, q: Array) -> None:
        """The arm starts from rest at `q`."""
        self._start_q = q

    def find_fault(self, commanded_q: Array, q: Array, age: float) -> str | None:
        """`q` was measured `age` seconds ago."""
        rig, errors = self._rig, np.abs(commanded_q - q)
        if errors.max() > rig.max_lag:
            return f"joint {errors.argmax() + 1} is {errors.max():.2f} rad from its command"
        if self._start_q is not None and np.abs(q - self._start_q).max() > _MIN_MOTION:
            self._start_q = None
        if self._start_q is not None and errors.max() > _START_LAG_FRACTION * rig.max_lag + age:
            return f"the arm does not move, {errors.max():.2f} rad from its command"
        hands = (self._robot.forward_kinematics(np.stack([commanded_q, q])) @ self._tool)[:, :3, 3]
        hand_error = np.linalg.norm(hands[0] - hands[1])
        if hand_error > _HAND_ERROR_PER_RADIAN * rig.max_lag + age * rig.speed:
            return f"the hand is {100 * hand_error:.0f} cm from its command"
        return None
