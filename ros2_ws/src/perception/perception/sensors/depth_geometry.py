"""Depth unprojection, point projection and plane fitting."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from perception.geometry import Array, transform_points
from perception.intrinsics import Intrinsics
from perception.sensors.registration import to_metres
from perception.types import CameraView

_INLIER_DISTANCE = 0.008  # m to each side of a plane
_MIN_INLIER_FRACTION = 0.15  # of all points
_MIN_DEPTH = 0.05  # m; no depth camera measures closer


class Plane(NamedTuple):
    normal: Array  # facing the camera
    points: Array


def subsample_depth(view: CameraView, stride: int) -> Array:
    """Every `stride`-th pixel's depth in metres, or NaN."""
    assert view.depth is not None
    return to_metres(view.depth[::stride, ::stride], view.depth_scale)


def unproject_depth(view: CameraView, stride: int, mask: Array | bool = True) -> Array:
    """[P, 3] in the optical frame."""
    depth = subsample_depth(view, stride)
    is_valid = np.isfinite(depth) & mask
    return np.asarray(get_pixel_rays(view.intrinsics, stride)[is_valid] * depth[is_valid, None])


@lru_cache(maxsize=16)
def get_pixel_rays(intrinsics: Intrinsics, stride: int) -> Array:
    """[H, W, 3] rays of every `stride`-th pixel. Cached, since undistortion is iterative."""
    u, v = np.arange(0, intrinsics.width, stride), np.arange(0, intrinsics.height, stride)
    return intrinsics.compute_rays(u, v[:, None])


def project_points(intrinsics: Intrinsics, points: Array) -> tuple[Array, Array]:
    """[P, 2] pixel coordinates of points in the optical frame, and [P] whether each is in view."""
    slopes = points[:, :2] / np.maximum(points[:, 2:], _MIN_DEPTH)
    pixels = slopes * (intrinsics.fx, intrinsics.fy) + (intrinsics.cx, intrinsics.cy)
    is_in_view = points[:, 2] > _MIN_DEPTH
    if intrinsics.distortion or intrinsics.fisheye:
        # Outside the field of view, a distortion polynomial can map a ray back into the image.
        max_slope = np.linalg.norm(get_pixel_rays(intrinsics, 16)[..., :2], axis=-1).max()
        is_in_view &= np.linalg.norm(slopes, axis=1) < 1.05 * max_slope
        if is_in_view.any():
            project = cv2.fisheye.projectPoints if intrinsics.fisheye else cv2.projectPoints
            coefficients, zero = np.array(intrinsics.distortion or (0.0,) * 4), np.zeros(3)
            visible = points[is_in_view, None].astype(float)
            pixels[is_in_view] = project(visible, zero, zero, intrinsics.matrix, coefficients)[0][
                :, 0
            ]
    is_inside = (pixels > -0.5) & (pixels < (intrinsics.width - 0.5, intrinsics.height - 0.5))
    return pixels, is_in_view & is_inside.all(1)


def measure_depth_residuals(view: CameraView, points: Array) -> Array:
    """[P] measured minus expected depth of points in the base frame. NaN for a point that is out
    of view, or whose pixel has no depth."""
    assert view.depth is not None
    optical = transform_points(np.linalg.inv(view.pose), points)
    pixels, is_in_view = project_points(view.intrinsics, optical)
    u, v = np.rint(pixels[is_in_view]).astype(int).T
    residuals = np.full(len(points), np.nan)
    residuals[is_in_view] = to_metres(view.depth[v, u], view.depth_scale) - optical[is_in_view, 2]
    return residuals


def compute_depth_gaps(frame: CameraView, points: Array) -> Array:
    """The finite `measure_depth_residuals`: positive if the surface is behind the point."""
    residuals = measure_depth_residuals(frame, points)
    return np.asarray(residuals[np.isfinite(residuals)])


def fit_planes(points: Array) -> Iterator[Plane]:
    """RANSAC planes with at least `_MIN_INLIER_FRACTION` of `points`, largest first."""
    rng, min_inlier_count = np.random.default_rng(0), max(_MIN_INLIER_FRACTION * len(points), 50)
    while len(points) >= min_inlier_count:
        a, b, c = points[rng.integers(len(points), size=(3, 300))]
        normals = np.cross(b - a, c - a)
        area = np.linalg.norm(normals, axis=1)
        on_plane = np.abs(points @ normals.T - (a * normals).sum(1)) < _INLIER_DISTANCE * area
        inliers = on_plane[:, on_plane.sum(0).argmax()]
        if inliers.sum() < min_inlier_count:
            return
        centre = points[inliers].mean(0)
        normal = np.linalg.svd(points[inliers] - centre, full_matrices=False)[2][2]
        yield Plane(-np.sign(normal @ centre) * normal, points[inliers])
        points = points[~inliers]
