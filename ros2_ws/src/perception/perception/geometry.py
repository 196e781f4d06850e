"""Rigid transforms as 4×4 matrices. `a_from_b` maps points in frame b to frame a."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

Array: TypeAlias = NDArray[Any]
Pose: TypeAlias = NDArray[np.floating[Any]]
"""[..., 4, 4], in metres."""


def make_pose(translation: ArrayLike, rotation: Rotation | None = None) -> Pose:
    position = np.asarray(translation, dtype=float)
    pose = np.zeros((*position.shape[:-1], 4, 4))
    pose[..., :3, :3] = np.eye(3) if rotation is None else rotation.as_matrix()
    pose[..., :3, 3] = position
    pose[..., 3, 3] = 1
    return pose


def get_rotation(pose: Pose) -> Rotation:
    return Rotation.from_matrix(pose[..., :3, :3], assume_valid=True)


def compute_rotation_vector(start: Pose, end: Pose) -> Array:
    """The rotation vector, in the parent frame, from `start`'s orientation to `end`'s."""
    rotation = end[..., :3, :3] @ np.swapaxes(start[..., :3, :3], -1, -2)
    return np.asarray(get_rotation(rotation).as_rotvec())


def displace_pose(pose: Pose, translation: Array, rotation_vector: Array) -> Pose:
    """Translate a pose and rotate it about its own origin, both along the parent frame's axes."""
    moved = make_pose(pose[..., :3, 3] + translation, Rotation.from_rotvec(rotation_vector))
    moved[..., :3, :3] = moved[..., :3, :3] @ pose[..., :3, :3]
    return moved


def interpolate_pose(start: Pose, end: Pose, fraction: float | Array) -> Pose:
    """Interpolate the position linearly and the orientation by slerp."""
    weight = np.asarray(fraction)[..., None]
    translation = end[..., :3, 3] - start[..., :3, 3]
    return displace_pose(start, weight * translation, weight * compute_rotation_vector(start, end))


def resample_poses(times: Array, poses: Pose, query_times: float | Array) -> Pose:
    """Interpolate `poses` at `query_times`, which are clamped to the range of `times`."""
    index = np.interp(query_times, times, np.arange(len(times)))
    before = np.floor(index).astype(int)
    return interpolate_pose(
        poses[before], poses[np.minimum(before + 1, len(times) - 1)], index - before
    )


def compute_yaws(poses: Pose) -> Array:
    """The rotation about z, relative to a downward hand whose x axis is the base's."""
    return np.asarray(
        np.arctan2(poses[..., 1, 0] + poses[..., 0, 1], poses[..., 0, 0] - poses[..., 1, 1])
    )


def transform_points(pose: Pose, points: Array) -> Array:
    return np.asarray(points @ pose[:3, :3].T + pose[:3, 3])


def make_look_at_pose(camera_position: ArrayLike, target: ArrayLike) -> Pose:
    """An upright optical frame (z forward, y down) at `camera_position`, facing `target`."""
    forward = np.subtract(target, camera_position)
    right = np.cross(forward, (0, 0, 1))
    axes = np.stack([right, np.cross(forward, right), forward], axis=1)
    return make_pose(camera_position, Rotation.from_matrix(axes / np.linalg.norm(axes, axis=0)))
