"""CRISP's Cartesian controller takes a stream of targets, and no trajectories."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perception.geometry import Array
from perception.robots.robot_model import RobotModel
from perception.ros_io.messages import JOINT_STATE, build_message, make_header
from perception.ros_io.transforms import make_pose_message
from perception.types import SECOND

MAX_GAP_NS = SECOND // 10  # between two targets


def get_joint_topic(pose_topic: str) -> str:
    return "".join([*pose_topic.rpartition("/")[:2], "target_joint"])


def build_target_messages(
    robot: RobotModel, q: Array, now_ns: int, base_frame: str, names: Sequence[str]
) -> list[Any]:
    """The pose of `hand_tcp`, and the checked joint configuration as the null-space target."""
    stamp, empty = make_header(now_ns, base_frame), np.empty(0)
    joint_state = build_message(JOINT_STATE, stamp, list(names), q, empty, empty)
    return [make_pose_message(stamp, robot.forward_kinematics(q)), joint_state]
