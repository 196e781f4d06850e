"""Keeps the dense policy from stalling where demonstrations slowed down."""

import numpy as np

from perception.geometry import Array
from perception.policies.dense.hand_trail import METRES_PER_RADIAN
from perception.types import SECOND
from perception.vision.memory_bank import EMPTY_STAMP_NS

_PAUSE_DISTANCE = 0.006  # m of motion in the first half of a chunk
_FINGER_REST_SPEED = 0.01  # m/s
_GRIPPER_LATENCY_NS = SECOND // 2  # from a command until the fingers are measured moving


class PauseSkipper:
    """If a chunk starts with the hand still, the next frame would predict the same chunk, and its
    later steps would never be due. So its last step is advanced: the gripper command first, and
    the motion once the fingers are at rest."""

    def __init__(self) -> None:
        self._was_open: bool | None = None
        self._gripper_active_ns = EMPTY_STAMP_NS

    def advance_chunk(
        self, stamp_ns: int, width_rate: float, motions: Array, width_logits: Array
    ) -> tuple[Array, Array]:
        """`motions` [H, 6] are translations and rotation vectors, and `width_logits` is [H]."""
        first_half = motions[: len(motions) // 2 + 1] * np.repeat([1, METRES_PER_RADIAN], 3)
        weight = np.exp(-np.square(first_half).sum(1).max() / _PAUSE_DISTANCE**2)
        width_logits = width_logits + weight * (width_logits[-1] - width_logits)
        is_open, will_be_open = (width_logits[[0, -1]] > 0).tolist()
        if not self._was_open == is_open == will_be_open or abs(width_rate) > _FINGER_REST_SPEED:
            self._was_open, self._gripper_active_ns = is_open, stamp_ns
        if stamp_ns - self._gripper_active_ns > _GRIPPER_LATENCY_NS:
            motions = motions + weight * (motions[-1] - motions)
        return motions, width_logits
