"""Detects large objects, such as a forearm, that enter a fixed camera's view during motion."""

from collections.abc import Callable

import cv2
import numpy as np

from perception.geometry import Array

_MIN_DEPTH_STEP = 0.04  # m by which a new surface lies in front of the previous one
_OUT_OF_RANGE_COUNT = 5  # first frames without depth, after which a pixel shows distant space
_MIN_AREA = 0.008  # m² facing the camera; a hand-sized object has more, a 4 cm cube 0.003


class IntrusionDetector:
    """Background subtraction on one camera's subsampled depth."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.background = np.full(shape, np.nan, np.float32)
        self._unmeasured_counts = np.zeros(shape, int)
        self._is_new, self._is_intruder = np.zeros(shape, bool), np.zeros(shape, bool)

    def reset(self) -> None:
        """Accept the present scene as the background."""
        self._is_new[:] = self._is_intruder[:] = False

    def update(
        self,
        depth: Array,
        own_pixels: Array,
        pixel_angle: float,
        is_manipulated: Callable[[Array], bool],
    ) -> Array:
        """Returns the mask of the intruders' pixels.

        Args:
            depth: [H, W] m, with NaN for no measurement.
            own_pixels: Flat indices of the pixels that show the arm or its load.
            pixel_angle: The side of one pixel at a depth of 1 m.
            is_manipulated: Whether the pixels of a mask may have been moved by the gripper.
        """
        self._unmeasured_counts = (self._unmeasured_counts + 1) * np.isnan(depth)
        is_distant = (self._unmeasured_counts == _OUT_OF_RANGE_COUNT) & np.isnan(self.background)
        self.background[is_distant] = np.inf
        depth = depth.copy()
        depth.ravel()[own_pixels] = np.nan
        change = depth - self.background
        self._is_new = (self._is_new | (change < -_MIN_DEPTH_STEP)) & ~(change > _MIN_DEPTH_STEP)
        self._is_intruder &= self._is_new
        np.copyto(self.background, depth, where=np.isfinite(depth))
        if not self._is_new.any():
            return self._is_intruder
        labels = cv2.connectedComponents(self._is_new.view(np.uint8))[1]
        pixel_sizes = self.background[self._is_new] * pixel_angle
        areas = np.bincount(labels[self._is_new], pixel_sizes**2)
        for label in np.flatnonzero(areas > _MIN_AREA / 8):
            mask = labels == label
            if self._is_intruder[mask].any():
                self._is_intruder |= mask
            elif is_manipulated(mask):
                self._is_new &= ~mask
            elif areas[label] > _MIN_AREA:
                self._is_intruder |= mask
        return self._is_intruder
