"""Types shared by the camera motion checks: a frame with its timing error, and a comparison."""

from typing import NamedTuple

import numpy as np

from perception.geometry import Array, compute_rotation_vector
from perception.types import SECOND, Frame

MOVED_FRACTION = 0.7  # of the compared points; an object that moves covers less of the image
MAX_RANGE = 2.0  # m
_STAMP_ERROR = 0.02  # seconds between an image's exposure and its stamp
_CALIBRATION_ERROR = 0.025  # of the camera's motion, as an error of the predicted scene motion
_MIN_CALIBRATION_LEVER = 0.4  # m; a rotation also exposes the error of a wrist camera's position


class CameraMotion(NamedTuple):
    translation: float  # m
    rotation: float  # rad

    def compute_displacement(self, distances: Array) -> Array:
        """An upper bound for points at `distances` from the camera."""
        return self.translation + self.rotation * distances


class MotionSample(NamedTuple):
    frame: Frame
    stamp_error: CameraMotion  # the camera's motion in `_STAMP_ERROR`


class Comparison(NamedTuple):
    has_moved: bool | None = None  # None if too little is visible
    shift: float = 0.0  # m; 0 if it cannot be measured
    is_unshifted: bool = False  # well within the limit


def create_sample(frame: Frame, previous: Frame) -> MotionSample:
    """`previous` is the camera's preceding frame, which gives its speed."""
    seconds = max(abs(frame.stamp_ns - previous.stamp_ns) / SECOND, _STAMP_ERROR)
    return MotionSample(frame, _measure_motion(previous, frame, _STAMP_ERROR / seconds))


def compute_uncertainty(
    earlier: MotionSample, later: MotionSample, distances: Array
) -> tuple[Array, float]:
    """Metres by which static points at `distances` may seem to move, and radians by which they may
    seem to rotate, through errors of timing and calibration."""
    calibration = _measure_motion(earlier.frame, later.frame, _CALIBRATION_ERROR)
    timing = (earlier.stamp_error, later.stamp_error)
    displacements = (
        sum(error.compute_displacement(distances) for error in timing),
        calibration.compute_displacement(np.maximum(distances, _MIN_CALIBRATION_LEVER)),
    )
    rotation = sum(error.rotation for error in (calibration, *timing))
    return np.asarray(np.hypot(*displacements)), rotation


def _measure_motion(start: Frame, end: Frame, scale: float) -> CameraMotion:
    translation = np.linalg.norm((end.pose - start.pose)[:3, 3])
    rotation = np.linalg.norm(compute_rotation_vector(start.pose, end.pose))
    return CameraMotion(scale * float(translation), scale * float(rotation))
