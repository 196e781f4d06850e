"""Detects motion that a list of waypoints would lose."""

from itertools import pairwise

import numpy as np

from perception.geometry import Array, Pose, compute_rotation_vector
from perception.policies.waypoint.training.demonstration import Demonstration

_MAX_ROTATION = np.radians(35)
_MAX_PLANAR_HEIGHT_RANGE, _MAX_CHORD_DEVIATION = 0.02, 0.015  # m


def describe_unrepresentable_motion(demonstration: Demonstration) -> str | None:
    motion = demonstration.motion
    for start, end in pairwise(demonstration.events):
        poses = motion.interpolate_pose(np.linspace(start.waypoint_time, end.waypoint_time, 100))
        from_start, from_end = (_compute_angles(poses[index], poses) for index in (0, -1))
        if (from_start + from_end - from_start[-1]).max() > 2 * _MAX_ROTATION:
            return "the hand rotates and returns between two waypoints"
        path = poses[:, :3, 3] - poses[0, :3, 3]
        deviations = np.linalg.norm(np.cross(path, path[-1]), axis=1)
        is_curved = deviations.max() > _MAX_CHORD_DEVIATION * np.linalg.norm(path[-1])
        is_planar = np.ptp(path[:, 2]) < _MAX_PLANAR_HEIGHT_RANGE
        if start.kind == "close" and is_planar and is_curved and from_start[-1] > _MAX_ROTATION:
            return "the closed hand follows an arc"
    return None


def _compute_angles(reference: Pose, poses: Pose) -> Array:
    return np.asarray(np.linalg.norm(compute_rotation_vector(reference, poses), axis=1))
