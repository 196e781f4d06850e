"""Geometry on one camera's subsampled depth image, for the obstacle map."""

from functools import lru_cache

import cv2
import numpy as np

from perception.geometry import Array, transform_points
from perception.intrinsics import Intrinsics
from perception.sensors.registration import to_metres
from perception.types import Frame

_MAX_EDGE_STEP = 0.02  # m for each metre of range, to a neighbouring pixel
_MAX_RAY_SLOPE = 2.0  # 63° from the axis; further out a distortion model may fold back
_MAX_RADIUS = 0.045  # m; an object is taken to be as deep as it is wide, up to twice this


@lru_cache(maxsize=3)
def get_rays(intrinsics: Intrinsics, stride: int) -> Array:
    """[H·W, 3] for the pixels that `sample_depth` reads."""
    u, v = (np.arange(1, size - 1, stride) for size in (intrinsics.width, intrinsics.height))
    return intrinsics.compute_rays(u, v[:, None]).reshape(-1, 3)


def sample_depth(frame: Frame, stride: int) -> Array:
    """Every `stride`-th pixel in metres. Flying pixels, which lie between a foreground and its
    background and so on no surface, are NaN."""
    assert frame.depth is not None
    height, width = frame.depth.shape
    windows = [
        frame.depth[row : height - 2 + row : stride, column : width - 2 + column : stride]
        for row, column in ((1, 1), (1, 0), (1, 2), (0, 1), (2, 1))
    ]
    depth, left, right, above, below = to_metres(np.stack(windows), frame.depth_scale)
    limit = _MAX_EDGE_STEP * depth
    for before, after in ((left, right), (above, below)):
        depth[np.minimum(np.abs(before - depth), np.abs(after - depth)) > limit] = np.nan
    return np.asarray(depth)


def estimate_thickness(shape: tuple[int, ...], pixels: Array, pixel_sizes: Array) -> Array:
    """[N] m along each pixel's ray through its object, whose cross-section is taken to be round.

    Args:
        pixels: [N] flat indices of all the objects' pixels.
        pixel_sizes: [N] m that each covers on its surface.
    """
    mask = np.zeros(shape, np.uint8)
    mask.ravel()[pixels] = 1
    filled = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))  # depth holes
    to_edge = cv2.distanceTransform(filled, cv2.DIST_L2, 3)
    to_centre = cv2.dilate(to_edge, np.ones((9, 9), np.uint8))
    radii = np.minimum(to_centre.ravel()[pixels] * pixel_sizes, _MAX_RADIUS)
    insets = np.minimum((to_edge.ravel()[pixels] - 0.5) * pixel_sizes, radii)
    return np.asarray(2 * np.sqrt(insets * (2 * radii - insets)))


def compute_depth_gaps(frame: Frame, points: Array) -> Array:
    """[N] m by which the measured surface lies behind each point: -inf outside the image, and NaN
    where the image has no depth."""
    assert frame.depth is not None
    optical = transform_points(np.linalg.inv(frame.pose), points)
    u, v = _project_points(frame.intrinsics, optical)
    is_inside = (u >= 0) & (u < frame.intrinsics.width) & (v >= 0) & (v < frame.intrinsics.height)
    gaps = np.full(len(points), -np.inf)
    measured = to_metres(frame.depth[v[is_inside], u[is_inside]], frame.depth_scale)
    gaps[is_inside] = measured - optical[is_inside, 2]
    return gaps


def _project_points(intrinsics: Intrinsics, optical: Array) -> Array:
    """[2, N] pixel columns and rows; -1 for a point that is not in front of the camera."""
    pixels = np.full((len(optical), 2), -1.0)
    is_ahead = np.hypot(optical[:, 0], optical[:, 1]) < _MAX_RAY_SLOPE * optical[:, 2]
    ahead, matrix = optical[is_ahead], intrinsics.matrix
    if len(ahead) and (intrinsics.distortion or intrinsics.fisheye):
        project = cv2.fisheye.projectPoints if intrinsics.fisheye else cv2.projectPoints
        terms, zero = np.array(intrinsics.distortion or (0.0,) * 4), np.zeros(3)
        pixels[is_ahead] = project(ahead[:, None], zero, zero, matrix, terms)[0][:, 0]
    else:
        pixels[is_ahead] = ahead @ matrix[:2].T / ahead[:, 2:]
    return np.asarray(np.rint(pixels.T).astype(int))
