"""How a camera's pixels map to rays."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from perception.geometry import Array

# OpenCV's default of five iterations leaves pixels of error in the corners of a wide lens.
_UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-6)


@dataclass(frozen=True)
class Intrinsics:
    """The camera model of an image as received. Pixel centres are at integer coordinates."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    fisheye: bool = False

    @property
    def matrix(self) -> Array:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1.0]])

    def crop_to_roi(self, left: int, top: int, width: int, height: int) -> Self:
        return replace(self, width=width, height=height, cx=self.cx - left, cy=self.cy - top)

    def compute_rays(self, u: Array, v: Array) -> Array:
        """The point at a depth of 1 behind each pixel, [..., 3], in the optical frame."""
        rays = np.ones((*np.broadcast_shapes(u.shape, v.shape), 3))
        if self.distortion or self.fisheye:
            undistort = cv2.fisheye.undistortPoints if self.fisheye else cv2.undistortPoints
            coefficients = np.array(self.distortion or (0.0,) * 4)
            pixels = np.stack(np.broadcast_arrays(u, v), axis=-1, dtype=float).reshape(-1, 1, 2)
            rays.reshape(-1, 1, 3)[..., :2] = undistort(
                pixels, self.matrix, coefficients, criteria=_UNDISTORT_CRITERIA
            )
        else:
            rays[..., 0], rays[..., 1] = (u - self.cx) / self.fx, (v - self.cy) / self.fy
        return rays

    def compute_all_rays(self) -> Array:
        """[H, W, 3]"""
        return self.compute_rays(np.arange(self.width), np.arange(self.height)[:, None])
