"""Coloured point clouds in the base frame, with heights above the table that each one measures."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from perception.geometry import Array, transform_points
from perception.types import Frame
from perception.vision.tokens import Tokens

_MAX_COLUMNS = 213  # samples per image row: 5 mm apart at 1 m, for a 55° lens
_TABLE_BAND = 0.02  # m around the nominal table height, in which the plane is fitted
_MIN_TABLE_POINTS = 30
_MIN_NOISE = 0.001  # m


@dataclass(frozen=True)
class PointCloud:
    """The valid points of one camera."""

    points: Array  # [P, 3]
    colors: Array  # [P, 3] RGB in [0, 1]
    camera_position: Array  # [3]

    @classmethod
    def from_frame(cls, frame: Frame) -> Self:
        """Samples about ten times as many points as the frame's tokens have."""
        assert frame.depth is not None
        stride = max(frame.intrinsics.width // _MAX_COLUMNS, 1)
        depth = frame.depth[::stride, ::stride]
        rows, columns = np.nonzero((depth > 0) & (depth < np.iinfo(np.uint16).max))
        ranges = depth[rows, columns, None] * frame.depth_scale
        rows, columns = rows * stride, columns * stride
        optical = (
            frame.intrinsics.compute_rays(columns, rows) * ranges if len(rows) else np.empty((0, 3))
        )
        colors = cv2.blur(frame.color, (stride, stride))[rows, columns] / 255
        return cls(transform_points(frame.pose, optical), colors, frame.pose[:3, 3])

    @classmethod
    def list_from_tokens(cls, tokens: Tokens) -> list[Self]:
        """Returns one cloud for each camera."""
        arrays = (tensor.cpu().numpy() for tensor in (tokens.points, tokens.colors, tokens.valid))
        return [
            cls(points[valid > 0], colors[valid > 0], pose[:3, 3])
            for points, colors, valid, pose in zip(*arrays, tokens.camera_poses, strict=True)
        ]

    def measure_heights(self, table_height: float, is_in_region: Array) -> tuple[Array, Array]:
        """Returns each point's height above the table, and that height's standard deviation.

        The table is a plane fitted to the points for which `is_in_region` is true, which removes
        the offset and tilt of this camera's calibration. Noise grows with the squared range.
        """
        heights = self.points[:, 2] - table_height
        is_table = is_in_region & (np.abs(heights) < _TABLE_BAND)
        if is_table.sum() < _MIN_TABLE_POINTS:
            return heights, np.full(len(heights), _MIN_NOISE)
        design = np.c_[self.points[:, :2], np.ones(len(heights))]
        squared_ranges = np.square(self.points - self.camera_position).sum(1)
        is_inlier = is_table
        for _ in range(3):
            heights = heights - design @ np.linalg.lstsq(design[is_inlier], heights[is_inlier])[0]
            scale = 1.48 * np.median(np.abs(heights[is_table]) / squared_ranges[is_table])
            noise = np.maximum(scale * squared_ranges, _MIN_NOISE)
            is_inlier = is_table & (np.abs(heights) < 2 * noise)
        return heights, noise
