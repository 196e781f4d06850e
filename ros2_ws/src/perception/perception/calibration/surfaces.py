"""The surfaces that a camera's depth is aligned with: the arm, the table and measured objects."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from perception.geometry import Array, Pose, transform_points
from perception.robots.gripper_model import GripperModel
from perception.robots.robot_model import RobotModel
from perception.robots.shapes import sample_box_faces
from perception.sensors.depth_geometry import (
    fit_planes,
    get_pixel_rays,
    measure_depth_residuals,
    project_points,
    subsample_depth,
    unproject_depth,
)
from perception.types import Frame

_DEPTH_WIDTH = 210  # pixels, to which depth is subsampled
_PLANE_WIDTH = 40  # pixels, to which depth is subsampled for RANSAC
_MAX_TABLE_TILT = np.radians(12)  # a steeper plane is not the table
TABLE_CLEARANCE = 0.008  # m above the table at which a point belongs to an object
_MAX_DEPTH_STEP = 0.015  # m between frames or adjacent pixels of one surface


class Surface(NamedTuple):
    """In the base frame."""

    points: Array  # [P, 3]
    normals: Array  # [P, 3], outward


class TablePlane(NamedTuple):
    """In the optical frame of a camera at `camera_pose`."""

    normal: Array
    centroid: Array
    camera_pose: Pose


def concatenate_surfaces(surfaces: Sequence[Surface]) -> Surface:
    return Surface(*map(np.concatenate, zip(*surfaces, strict=True)))


def compute_voxel_keys(points: Array, size: float) -> Array:
    """[P] integers, equal for the points of one voxel."""
    return np.asarray(np.floor(points / size).astype(np.int64) @ (2**36, 2**18, 1))


def average_depth(frames: Sequence[Frame]) -> Frame:
    """The last frame, with the subsampled mean depth of `frames` in metres. A pixel whose depth
    varies between the frames has none."""
    intrinsics = frames[-1].intrinsics
    stride = max(intrinsics.width // _DEPTH_WIDTH, 1)
    depths = np.array([subsample_depth(frame, stride) for frame in frames])
    with np.errstate(invalid="ignore"):
        mean = np.nansum(depths, axis=0) / np.isfinite(depths).sum(0, dtype=np.float32)
        spread = np.fmax.reduce(depths) - np.fmin.reduce(depths)
        mean[spread > 2 * _MAX_DEPTH_STEP * np.maximum(mean, 1) ** 2] = np.nan
    scaled = {key: getattr(intrinsics, key) / stride for key in ("fx", "fy", "cx", "cy")}
    intrinsics = replace(intrinsics, width=mean.shape[1], height=mean.shape[0], **scaled)
    color = frames[-1].color[::stride, ::stride]
    return replace(frames[-1], depth=mean, depth_scale=1.0, intrinsics=intrinsics, color=color)


def find_table_plane(frame: Frame) -> TablePlane | None:
    """The largest plane that is roughly level according to `frame.pose`."""
    for plane in fit_planes(unproject_depth(frame, max(frame.intrinsics.width // _PLANE_WIDTH, 1))):
        if frame.pose[2, :3] @ plane.normal > np.cos(_MAX_TABLE_TILT):
            return TablePlane(plane.normal, plane.points.mean(0), frame.pose)
    return None


def mask_off_table(points: Array, table: TablePlane | None) -> Array:
    """[...] whether each of `points`, in the optical frame, is not on the table's plane."""
    if table is None:
        return np.ones(points.shape[:-1], bool)
    return np.asarray(np.abs((points - table.centroid) @ table.normal) > TABLE_CLEARANCE)


def mask_near_arm(robot: RobotModel, points: Array, joints: Array, margin: float) -> Array:
    """[P] whether each point in the base frame is within `margin` of the arm or its fingers."""
    centres = np.r_[
        robot.compute_sphere_centres(joints), robot.forward_kinematics(joints)[None, :3, 3]
    ]
    radii = np.r_[robot.get_collision_spheres()[0][:, 3], robot.gripper.grasp_radius] + margin
    squared_distances = (points**2).sum(1)[:, None] + (centres**2).sum(1) - 2 * points @ centres.T
    return np.asarray((squared_distances < radii**2).any(1))


def compute_arm_surface(
    robot: RobotModel, frame: Frame, uses_hulls: bool, finger_width: float | None
) -> Surface:
    """The arm, and its fingertips unless `finger_width` is None."""
    assert frame.joints is not None
    parts = [Surface(*robot.compute_surface_points(frame.joints, uses_hulls))]
    if finger_width is not None:
        hand = robot.forward_kinematics(frame.joints, "hand")
        points, normals = _sample_fingertip(robot.gripper)
        for mirror in ((1, 1, 1), (1, -1, 1)):
            opened = (points + (0, finger_width / 2, 0)) * mirror
            parts.append(Surface(transform_points(hand, opened), normals * mirror @ hand[:3, :3].T))
    return concatenate_surfaces(parts)


def select_visible(surface: Surface, frame: Frame, min_cosine: float, margin: float) -> Surface:
    """The points that are in view, or within about `margin` metres of it, and whose normal has at
    least `min_cosine` with the direction to the camera. Occlusion is ignored."""
    offsets = frame.pose[:3, 3] - surface.points
    distances = np.sqrt(np.einsum("pi,pi->p", offsets, offsets))
    indices = np.flatnonzero(
        np.einsum("pi,pi->p", offsets, surface.normals) > min_cosine * distances
    )
    optical = -offsets[indices] @ frame.pose[:3, :3]
    optical[:, :2] -= optical[:, :2].clip(-margin, margin)
    indices = indices[project_points(frame.intrinsics, optical)[1]]
    return Surface(surface.points[indices], surface.normals[indices])


def measure_neighbourhood_residuals(frame: Frame, points: Array, radius: float) -> Array:
    """[5, P] `measure_depth_residuals` of `points`, and of points `radius` metres to each side."""
    axes = frame.pose[:3, :2].T
    offsets = radius * np.r_[np.zeros((1, 3)), axes, -axes]
    return measure_depth_residuals(frame, (points + offsets[:, None]).reshape(-1, 3)).reshape(5, -1)


def measure_object_surface(robot: RobotModel, frame: Frame, table: TablePlane | None) -> Surface:
    """The surface that `frame` measures within the arm's reach, without the table and the arm."""
    assert frame.joints is not None
    grid = get_pixel_rays(frame.intrinsics, 1) * subsample_depth(frame, 1)[..., None]
    across, down = grid[1:-1, 2:] - grid[1:-1, :-2], grid[2:, 1:-1] - grid[:-2, 1:-1]
    is_smooth = np.maximum(np.abs(across[..., 2]), np.abs(down[..., 2])) < 2 * _MAX_DEPTH_STEP
    grid = grid[1:-1, 1:-1]
    is_object = is_smooth & np.isfinite(grid[..., 2]) & mask_off_table(grid, table)
    points = transform_points(frame.pose, grid[is_object])
    normals = np.cross(down[is_object], across[is_object]) @ frame.pose[:3, :3].T
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    indices = np.flatnonzero(np.linalg.norm(points, axis=1) < 1)
    indices = indices[~mask_near_arm(robot, points[indices], frame.joints, 0.01)]
    return Surface(points[indices], normals[indices])


@cache
def _sample_fingertip(gripper: GripperModel) -> Surface:
    samples = sample_box_faces(np.array(gripper.fingertip_box), (5, 5, 5))
    return Surface(samples[:, :3], samples[:, 3:])
