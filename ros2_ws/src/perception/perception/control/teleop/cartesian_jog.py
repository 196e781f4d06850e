"""Velocity control of the hand, from a device's deflection."""

import numpy as np

from perception.config.rig import Rig
from perception.control.motion_planner import ANGULAR_SPEED_RATIO, clip_norm
from perception.geometry import Array, Pose, compute_rotation_vector, displace_pose
from perception.types import SECOND

CHUNK_TIMES = np.array([0, 0.2, 0.4])  # seconds

_MAX_ANGULAR_SPEED = 1.5  # rad/s
_MAX_LEAD_DISTANCE, _MAX_LEAD_ANGLE = 0.015, 0.08  # m and rad from the hand to the set point
_MAX_STEP = 0.1  # seconds that are integrated at once


def get_max_speeds(rig: Rig) -> tuple[float, float]:
    """In m/s and rad/s, at full deflection."""
    return rig.speed, min(rig.speed * ANGULAR_SPEED_RATIO, _MAX_ANGULAR_SPEED)


class CartesianJog:
    """Integrates the velocity into a set point that stays near the measured pose.

    A target relative to the measured pose alone would drift, on an arm with a tracking error.
    """

    def __init__(self, rig: Rig) -> None:
        self._max_speeds = get_max_speeds(rig)
        self._set_point: Pose | None = None
        self._twist, self._stamp_ns = np.zeros((2, 3)), 0

    def reset(self) -> None:
        """The next motion starts from the measured pose."""
        self._set_point = None

    def compute_poses(self, deflection: Array, hand: Pose, now_ns: int) -> Pose:
        """[3, 4, 4]: the targets at `CHUNK_TIMES`."""
        if self._set_point is None:
            self._set_point = hand
        else:
            step = np.clip((now_ns - self._stamp_ns) / SECOND, 0, _MAX_STEP)
            moved = displace_pose(self._set_point, *(step * self._twist))
            self._set_point = displace_pose(
                hand,
                clip_norm((moved - hand)[:3, 3], _MAX_LEAD_DISTANCE),
                clip_norm(compute_rotation_vector(hand, moved), _MAX_LEAD_ANGLE),
            )
        parts = zip(deflection.reshape(2, 3), self._max_speeds, strict=True)
        self._twist = np.array([speed * clip_norm(part, 1) for part, speed in parts])
        self._stamp_ns = now_ns
        return displace_pose(self._set_point, *(CHUNK_TIMES[:, None] * x for x in self._twist))
