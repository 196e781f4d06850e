"""Buffers joint states, and computes joint angles and the end-effector state at a stamp."""

import numpy as np

from perception.geometry import Array, Pose
from perception.robots.names import get_name_prefix
from perception.robots.robot_model import RobotModel
from perception.sensors.joints import find_layout, select_prefixes
from perception.types import SECOND, EndEffectorState
from perception.utils.time_buffer import TimeBuffer

WIDTH_RATE_WINDOW = 0.1  # seconds over which the gripper's width is differentiated


def find_arm_joint_names(names: list[str], base_frame: str | None = None) -> list[str]:
    """The joints of the only arm among `names`, or of the arm with that base."""
    arms = find_layout(tuple(names)).arms
    prefixes = select_prefixes(arms, get_name_prefix(base_frame)) if base_frame else [*arms]
    return [names[index] for index in arms[prefixes[0]]] if len(prefixes) == 1 else []


class ArmStateBuffer:
    def __init__(self, tool: Pose, robot: RobotModel) -> None:
        self._robot, self._tool = robot, tool
        name = f"joint state with the {robot.joint_count} joints of one arm"
        self._angles: TimeBuffer[Array] = TimeBuffer(name, max_gap_ns=SECOND // 2)
        self._widths: TimeBuffer[float] = TimeBuffer("finger state", max_gap_ns=SECOND)

    def add_sample(self, stamp_ns: int, q: Array | None, width: float | None) -> None:
        if q is not None:
            self._angles.add_sample(stamp_ns, q)
        if width is not None:
            self._widths.add_sample(stamp_ns, width)

    def clear(self) -> None:
        self._angles.clear()
        self._widths.clear()

    def interpolate_angles(self, stamp_ns: int, is_final: bool = False) -> Array:
        before, after, fraction = self._angles.find_neighbors(stamp_ns, is_final)
        return np.asarray(before + fraction * (after - before))

    def compute_end_effector_state(self, stamp_ns: int, q: Array) -> EndEffectorState:
        """Uses the latest gripper width without waiting, since grippers publish at a low rate."""
        pose = self._robot.forward_kinematics(q) @ self._tool
        if not self._widths:
            return EndEffectorState(pose, self._robot.gripper.max_width, 0.0)
        latest_ns, width = self._widths.get_latest(stamp_ns)
        earlier_ns, earlier_width = self._widths.get_latest(
            latest_ns - round(WIDTH_RATE_WINDOW * SECOND)
        )
        rate = (
            (width - earlier_width) * SECOND / (latest_ns - earlier_ns)
            if latest_ns > earlier_ns
            else 0.0
        )
        return EndEffectorState(pose, width, rate)
