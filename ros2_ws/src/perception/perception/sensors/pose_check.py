"""Finds gross errors in a camera's pose, from the table, the arm and the other cameras.

One frame without such an error does not confirm a pose; `calibration.monitor` does that.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from perception.geometry import Pose, make_pose, transform_points
from perception.robots.gripper_model import GripperModel
from perception.robots.robot_model import RobotModel
from perception.sensors.depth_geometry import compute_depth_gaps, fit_planes, unproject_depth
from perception.types import Observation
from perception.utils.findings import Finding

_STRIDE = 8  # pixels
_MAX_TABLE_TILT = 3.0  # degrees within which a plane is a table
_MIN_OTHER_SURFACE_TILT = 20.0  # degrees beyond which a plane is not the table
_SURFACE_TOLERANCE = 0.025  # m
_LINK_RADIUS = 0.12  # m; the arm's surface lies no further than this from its axis
_HAND_DEPTHS, _BASE_HEIGHTS = (0.0226, 0.1626), (0.09, 0.3)  # m behind the palm; above the base
_BODY_FROM_OPTICAL = make_pose((0, 0, 0), Rotation.from_quat((-0.5, 0.5, -0.5, 0.5)))
_CALIBRATION_HINT = "Calibrate it again, or correct its `pose` in the rig."


def check_pose(
    name: str, observation: Observation, camera_index: int, robot: RobotModel
) -> Finding:
    """FAIL if the observation contradicts the pose, and otherwise a warning. Never ok."""
    frame = observation.frames[camera_index]
    if frame.depth is None:
        return Finding("warn", f"Camera {name} has no depth, so its pose cannot be checked.")
    evaluator = _PoseEvaluator(robot.gripper, observation, camera_index)
    support, violations = evaluator.evaluate_pose(frame.pose)
    if "the table" not in support:
        for mistake, corrected in _generate_pose_corrections(
            robot, frame.pose, observation.hand.pose
        ):
            corrected_support, corrected_violations = evaluator.evaluate_pose(corrected)
            if not corrected_violations and (
                "the table" in corrected_support or len(corrected_support) > 1
            ):
                evidence = f"Corrected, it agrees with {' and '.join(corrected_support)}."
                return Finding(
                    "FAIL", f"The pose of camera {name} {mistake}. {evidence} {_CALIBRATION_HINT}"
                )
    if violations:
        return Finding(
            "FAIL",
            f"The pose of camera {name} is wrong: {'; '.join(violations)}. {_CALIBRATION_HINT}",
        )
    return Finding("warn", f"The pose of camera {name} has no gross error, but is not confirmed.")


def _generate_pose_corrections(
    robot: RobotModel, pose: Pose, tcp: Pose
) -> Iterator[tuple[str, Pose]]:
    inv = np.linalg.inv
    yield (
        "is that of its body frame (camera_link), not its optical frame",
        pose @ _BODY_FROM_OPTICAL,
    )
    yield "is of the optical frame, but was attached to camera_link", pose @ inv(_BODY_FROM_OPTICAL)
    home = robot.forward_kinematics(robot.home)
    wrist = [
        tcp @ inv(home) @ robot.forward_kinematics(robot.home, link) for link in ("link8", "hand")
    ]
    for parent in (np.eye(4), tcp, *wrist):
        for child in (np.eye(4), _BODY_FROM_OPTICAL):
            yield "is inverted", parent @ inv(inv(parent) @ pose @ inv(child)) @ child


class _PoseEvaluator:
    def __init__(self, gripper: GripperModel, observation: Observation, camera_index: int) -> None:
        self._frame = observation.frames[camera_index]
        self._plane_normals = [
            plane.normal for plane in fit_planes(unproject_depth(self._frame, _STRIDE))
        ]
        others = [f for f in observation.frames if f is not self._frame and f.depth is not None]
        self._other_point_clouds = [
            transform_points(other.pose, unproject_depth(other, _STRIDE)) for other in others
        ]
        # Points inside the arm that are known without its joint angles: the hand and the base.
        hand_axis = np.outer(gripper.finger_length + np.linspace(*_HAND_DEPTHS, 8), (0, 0, -1))
        base_axis = np.outer(np.linspace(*_BASE_HEIGHTS, 8), (0, 0, 1))
        self._arm_points = np.r_[transform_points(observation.hand.pose, hand_axis), base_axis]

    def evaluate_pose(self, pose: Pose) -> tuple[list[str], list[str]]:
        """The evidence that supports `pose`, and the checks that it violates."""
        support, violations = [], []
        tilts = [
            np.degrees(np.arccos(np.clip(pose[2, :3] @ n, -1, 1))) for n in self._plane_normals
        ]
        if min(tilts, default=90) < _MAX_TABLE_TILT:
            support.append("the table")
        elif tilts and tilts[0] < _MIN_OTHER_SURFACE_TILT:
            violations.append(f"the table is tilted by {tilts[0]:.0f}°")

        frame = replace(self._frame, pose=pose)
        depth_gaps = compute_depth_gaps(frame, self._arm_points)
        if len(depth_gaps) >= 4 and (depth_gaps > _SURFACE_TOLERANCE).mean() > 0.5:
            violations.append("it sees empty space where the arm is")
        elif (
            len(depth_gaps) >= 4 and ((depth_gaps < 0) & (depth_gaps > -_LINK_RADIUS)).mean() > 0.7
        ):
            support.append("the arm")

        for points in self._other_point_clouds:
            depth_gaps = compute_depth_gaps(frame, points)
            if len(depth_gaps) > 200 and (depth_gaps > _SURFACE_TOLERANCE).mean() > 0.4:
                violations.append("it sees through surfaces that another camera sees")
            elif len(depth_gaps) > 200 and (np.abs(depth_gaps) < _SURFACE_TOLERANCE).mean() > 0.5:
                support.append("another camera")
        return support, violations
