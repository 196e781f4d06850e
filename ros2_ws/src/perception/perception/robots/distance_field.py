"""Signed distances from points to the arm's collision hulls, accurate to about 5 mm."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt

from perception.geometry import Array, Pose
from perception.robots.robot_model import RobotModel

_CELL_SIZE = 0.01  # m
_GRID_PADDING = 0.07  # m around each part; a point further away uses the grid's border
_SAMPLE_RADIUS = 0.008  # m of surface that one sample and its normal represent


class Proximity(NamedTuple):
    """P pairs of a point and a part of the arm. Vectors are [3, P], in the part's frame."""

    point_indices: Array
    parts: Array
    points: Array
    distances: Array  # m, negative inside the part
    directions: Array  # unit vectors along which the distance grows


class ArmDistanceField:
    """A voxel grid for each part, holding the index of the nearest surface sample."""

    def __init__(self, robot: RobotModel) -> None:
        samples, parts = robot.get_hull_samples()
        self._samples = np.ascontiguousarray(samples.T, np.float32)
        positions = [samples[parts == part, :3] for part in range(robot.hand_part_index + 1)]
        self._lower = np.array([x.min(0) for x in positions], np.float32)[..., None]
        self._upper = np.array([x.max(0) for x in positions], np.float32)[..., None]
        self._origins = (self._lower[..., 0] - _GRID_PADDING).T
        extents = (self._upper - self._lower)[..., 0] + 2 * _GRID_PADDING
        self._shapes = np.ceil(extents / _CELL_SIZE).astype(int).T
        grids = []
        for part, points in enumerate(positions):
            grid = np.full(self._shapes[:, part], -1, np.int32)
            cells = ((points - self._origins[:, part]) / _CELL_SIZE).astype(int)
            grid[tuple(cells.T)] = np.flatnonzero(parts == part)
            nearest = distance_transform_edt(grid < 0, return_distances=False, return_indices=True)
            grids.append(grid[tuple(nearest)].ravel())
        self._offsets = np.cumsum([0, *map(len, grids)])
        self._nearest_samples = np.concatenate(grids)

    def find_proximity(self, part_poses: Pose, points: Array, max_distance: float) -> Proximity:
        """All pairs within `max_distance`, and some further ones.

        Args:
            part_poses: From `RobotModel.compute_part_poses`.
            points: [N, 3] in the base frame.
        """
        poses = part_poses.astype(np.float32)
        rotations = poses[:, :3, :3].swapaxes(1, 2)
        local = rotations @ points.T.astype(np.float32) - rotations @ poses[:, :3, 3:]
        is_near = (local > self._lower - max_distance) & (local < self._upper + max_distance)
        parts, indices = np.nonzero(is_near[:, 0] & is_near[:, 1] & is_near[:, 2])
        near = local[parts, :, indices].T
        shapes = self._shapes[:, parts]
        x, y, z = ((near - self._origins[:, parts]) / _CELL_SIZE).astype(int).clip(0, shapes - 1)
        cells = self._offsets[parts] + (x * shapes[1] + y) * shapes[2] + z
        samples = self._samples[:, self._nearest_samples[cells]]
        offsets, normals = near - samples[:3], samples[3:]
        heights = (offsets * normals).sum(0)
        tangents = offsets - heights * normals
        lengths = np.sqrt((tangents * tangents).sum(0))
        tangents *= 1 - _SAMPLE_RADIUS / np.maximum(lengths, _SAMPLE_RADIUS)
        is_inside = (heights <= 0) & (lengths < 2 * _SAMPLE_RADIUS - heights)
        offsets = np.where(is_inside, normals, heights * normals + tangents)
        lengths = np.sqrt((offsets * offsets).sum(0))
        return Proximity(
            indices, parts, near, np.where(is_inside, heights, lengths), offsets / lengths
        )


@cache
def get_distance_field(robot: RobotModel) -> ArmDistanceField:
    return ArmDistanceField(robot)
