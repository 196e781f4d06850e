"""Depth registration: reprojecting another sensor's depth into the colour camera."""

import numpy as np

from perception.geometry import Array, Pose
from perception.intrinsics import Intrinsics

_MAX_SLOPE = 3.0  # rays further than 72° from the axis get no depth


def to_metres(depth: Array, scale: float) -> Array:
    """float32 metres, with NaN for each invalid-depth value."""
    max_value = 65535 if depth.dtype == np.uint16 else np.inf
    return np.where((depth > 0) & (depth < max_value), depth * np.float32(scale), np.float32("nan"))


class DepthRegistration:
    """Projects points into an undistorted z-buffer, which each colour pixel samples by its ray.

    The z-buffer is no finer than the depth image, so a higher colour resolution causes no holes.
    """

    def __init__(self, depth: Intrinsics, color: Intrinsics) -> None:
        self._rays = depth.compute_all_rays().reshape(-1, 3).T.astype(np.float32)
        self._focal_length = min(depth.fx, color.fx)
        slopes = color.compute_all_rays()[..., :2].clip(-_MAX_SLOPE, _MAX_SLOPE)
        self._min_slopes = slopes.min(axis=(0, 1)).astype(np.float32)
        cells = np.rint((slopes - self._min_slopes) * self._focal_length).astype(np.intp)
        self._size = cells.max(axis=(0, 1)) + 1
        self._lookup = cells[..., 1] * self._size[0] + cells[..., 0]

    def __call__(self, metres: Array, color_from_depth: Pose) -> Array:
        """[H, W] float32 metres at the colour image's size; infinite where no point projects."""
        valid_indices = np.flatnonzero(np.isfinite(metres))
        pose = color_from_depth.astype(np.float32)
        x, y, z = (
            pose[:3, :3] @ (self._rays.take(valid_indices, axis=1) * metres.take(valid_indices))
            + pose[:3, 3:]
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            u = np.rint((x / z - self._min_slopes[0]) * self._focal_length)
            v = np.rint((y / z - self._min_slopes[1]) * self._focal_length)
        width, height = self._size
        inside = (z > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height)
        z_buffer = np.full(width * height, np.inf, np.float32)
        cells = v[inside].astype(np.intp) * width + u[inside].astype(np.intp)
        np.minimum.at(z_buffer, cells, z[inside])  # the nearest surface occludes the rest
        return np.asarray(z_buffer.take(self._lookup))
