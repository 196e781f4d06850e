"""Data types that the pipeline's stages exchange.

Stamps are nanoseconds on the ROS clock, lengths are metres, and poses are in the arm's base frame.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import numpy as np

from perception.geometry import Array, Pose
from perception.intrinsics import Intrinsics

SECOND = 1_000_000_000
DEFAULT_STEP_SECONDS = 0.1  # seconds between the steps of a new model


@dataclass(frozen=True)
class CameraView:
    """The depth, intrinsics and pose that unproject a camera's pixels."""

    depth: Array | None  # [H, W] uint16 or float32, along the optical axis
    depth_scale: float  # metres per depth unit
    intrinsics: Intrinsics
    pose: Pose  # the optical frame


@dataclass(frozen=True)
class Frame(CameraView):
    """One camera's colour image and the depth registered to it."""

    color: Array  # [H, W, 3] uint8, RGB
    stamp_ns: int
    joints: Array | None = None  # the arm's joint angles at `stamp_ns`


@dataclass(frozen=True)
class EndEffectorState:
    pose: Pose  # the point between the fingertips, or the rig's tool
    width: float
    width_rate: float  # m/s, positive while opening


@dataclass(frozen=True)
class Observation:
    """One frame per camera, in the rig's order, and the end effector at the newest stamp."""

    stamp_ns: int
    frames: tuple[Frame, ...]
    hand: EndEffectorState


@dataclass(frozen=True)
class ActionChunk:
    """Targets for the arm and the gripper. An empty chunk means hold position.

    `control.conversions.make_joint_chunk` builds one in joint space.
    """

    stamp_ns: int  # of the observation from which it was predicted
    times: Array  # [H] seconds after the stamp
    poses: Pose  # [H, 4, 4] of the end effector
    widths: Array  # [H]
    joints: Array | None = None  # [H, J] rad; if given, the arm follows these, which give `poses`
    # If True, the fingers go to each width. If False, a width under 3/8 of the gripper's maximum
    # closes it, one over 5/8 opens it, and one in between leaves it as it is.
    is_width_continuous: bool = False

    @classmethod
    def make_hold(cls, stamp_ns: int) -> Self:
        return cls(stamp_ns, np.empty(0), np.empty((0, 4, 4)), np.empty(0))


class ControlSource(StrEnum):
    """Whose action chunks the safety supervisor follows."""

    NONE = "none"
    POLICY = "policy"
    OPERATOR = "operator"
