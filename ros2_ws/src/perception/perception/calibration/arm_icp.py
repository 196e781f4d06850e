"""Registers measured points to the arm's surface model by point-to-plane ICP."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from perception.geometry import Array, Pose, make_pose, transform_points
from perception.robots.robot_model import RobotModel

_POINT_TO_POINT_RADIUS = 0.07  # m; larger radii use point-to-point residuals


class ArmScan:
    """Points in the optical frame, and the arm's surface at the time of their measurement."""

    def __init__(
        self, robot: RobotModel, points: Array, joints: Array, simulated: bool, stride: int = 1
    ) -> None:
        self.points = points
        self.surface, self.normals = robot.compute_surface_points(joints, simulated, stride)
        self.tree = KDTree(self.surface, balanced_tree=False, compact_nodes=False)


class IcpResult(NamedTuple):
    pose: Pose
    points: Array  # [P, 3], in the base frame, of the points matched to the arm
    residuals: Array  # [P] m, along the surface's normal


def fit_arm(
    scans: Sequence[ArmScan], pose: Pose, radii: Sequence[float], damping: float = 1e-4
) -> IcpResult:
    """One iteration for each of the `radii`, the maximum correspondence distance in metres.

    Args:
        damping: Levenberg damping relative to the total weight. Directions that the points
            constrain less than this stay nearly unchanged.
    """
    for radius in radii:
        points, normals, residuals = _match_points(scans, pose, radius)
        if len(residuals) < 6:
            break
        centre, weights = points.mean(0), 1 / (1 + (3 * residuals / radius) ** 2)
        J = np.c_[normals, np.cross(points - centre, normals) / 0.2]  # 0.2 m lever arm
        H = J.T @ (J * weights[:, None]) + damping * weights.sum() * np.eye(6)
        step = -np.linalg.solve(H, J.T @ (weights * residuals))
        increment = make_pose(centre + step[:3], Rotation.from_rotvec(step[3:] / 0.2))
        pose = increment @ make_pose(-centre) @ pose
    return IcpResult(pose, points, residuals)


def _match_points(scans: Sequence[ArmScan], pose: Pose, radius: float) -> tuple[Array, ...]:
    matches = []
    for scan in scans:
        points = transform_points(pose, scan.points)
        distances, nearest = scan.tree.query(points, distance_upper_bound=radius)
        points = points[np.isfinite(distances)]
        nearest = nearest[np.isfinite(distances)]
        normals = scan.normals[nearest]
        if radius > _POINT_TO_POINT_RADIUS:  # the nearest point's normal is unreliable here
            offsets = points - scan.surface[nearest]
            matches += [
                (points, np.tile(axis, (len(offsets), 1)), offsets @ axis) for axis in np.eye(3)
            ]
            continue
        residuals = ((points - scan.surface[nearest]) * normals).sum(1)
        is_front_facing = ((pose[:3, 3] - points) * normals).sum(1) > 0
        matches.append(
            (points[is_front_facing], normals[is_front_facing], residuals[is_front_facing])
        )
    return tuple(np.concatenate(column) for column in zip(*matches, strict=True))
