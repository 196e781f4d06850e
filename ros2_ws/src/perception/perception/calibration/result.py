"""A calibration's result, validated by comparing the fits to two subsets of the samples."""

from typing import NamedTuple

import numpy as np

from perception.errors import PerceptionError
from perception.geometry import Array, Pose, compute_rotation_vector

_MAX_TRANSLATION_DIFFERENCE, _MAX_ROTATION_DIFFERENCE = 0.008, 1.0  # m, degrees


class CalibrationResult(NamedTuple):
    pose: Pose  # of the optical frame, in the base frame or the hand's
    is_on_wrist: bool
    sample_count: int  # joint configurations
    residual: float  # m, root mean square
    translation_difference: float  # m between the fits to the two subsets
    rotation_difference: float  # degrees


def compute_rms(residuals: Array) -> float:
    return float(np.sqrt(np.mean(residuals**2)))


def validate_calibration(
    pose: Pose,
    is_on_wrist: bool,
    sample_count: int,
    residual: float,
    first_pose: Pose,
    second_pose: Pose,
) -> CalibrationResult:
    distance = float(np.linalg.norm((first_pose - second_pose)[:3, 3]))
    degrees = float(np.degrees(np.linalg.norm(compute_rotation_vector(first_pose, second_pose))))
    if distance > _MAX_TRANSLATION_DIFFERENCE or degrees > _MAX_ROTATION_DIFFERENCE:
        raise PerceptionError(
            "the fits to two subsets of the joint configurations disagree by "
            f"{1e3 * distance:.0f} mm and {degrees:.1f}°"
        )
    return CalibrationResult(pose, is_on_wrist, sample_count, residual, distance, degrees)
