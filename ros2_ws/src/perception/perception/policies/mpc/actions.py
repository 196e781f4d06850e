"""The planner's action space: straight-line moves to a position, a yaw and a gripper state."""

import numpy as np

from perception.geometry import Array, compute_yaws
from perception.robots.franka import FRANKA_HAND
from perception.types import EndEffectorState

# m from the fingertip midpoint to a grasped object's top face
GRASPED_OBJECT_OFFSET = np.array([0, 0, 0.02])
FINGER_REST_SPEED = 0.02  # m/s

_OPEN_WIDTH = FRANKA_HAND.max_width - 0.008  # m


def hand_to_action(hand: EndEffectorState) -> Array:
    """[5]: the hand's current state, as an action."""
    is_closed = hand.width_rate < -FINGER_REST_SPEED or (
        hand.width < _OPEN_WIDTH and hand.width_rate < FINGER_REST_SPEED
    )
    return np.array([*hand.pose[:3, 3], compute_yaws(hand.pose), is_closed], dtype=np.float32)


def is_gripper_holding(width: Array | float, width_rate: Array | float) -> Array:
    return np.asarray(
        (width > FRANKA_HAND.min_grasp_width)
        & (width < _OPEN_WIDTH)
        & (np.abs(width_rate) < FINGER_REST_SPEED)
    )
