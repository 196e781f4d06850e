"""Plausibility checks of a camera's geometry, for live topics and bags."""

from collections.abc import Iterator

import numpy as np

from perception.errors import InputError
from perception.geometry import Pose, transform_points
from perception.robots.robot_model import RobotModel
from perception.sensors.depth_geometry import unproject_depth
from perception.sensors.registration import to_metres
from perception.types import Frame
from perception.utils.findings import Finding

_STRIDE = 7  # pixels
_DEPTH_RANGE = (0.03, 30.0)  # m; a median in the wrong unit is far outside it
_USUAL_DEPTH_RANGE = (0.1, 2.5)  # m
# Of the points. With too large a unit, clutter close to the camera can still land within reach.
_MIN_REACHABLE, _MIN_REACHABLE_IF_UNIT_ASSUMED = 0.005, 0.12
_SCALE_HINT = "set the camera's `depth_scale` (metres per unit) in the rig"


def validate_depth(robot: RobotModel, frame: Frame, has_pose: bool, is_unit_assumed: bool) -> bool:
    """Raises InputError for wrong units. Returns False if the frame has no depth to decide by."""
    points = unproject_depth(frame, _STRIDE)
    if not len(points):
        return False
    median = np.median(points[:, 2])
    if not _DEPTH_RANGE[0] <= median <= _DEPTH_RANGE[1]:
        raise InputError(f"a median depth of {median:.4g} m is implausible; {_SCALE_HINT}")
    distances = np.linalg.norm(
        transform_points(frame.pose, points) - robot.shoulder_position, axis=1
    )
    reachable_fraction = (distances < robot.max_reach).mean()
    minimum = _MIN_REACHABLE_IF_UNIT_ASSUMED if is_unit_assumed else _MIN_REACHABLE
    if has_pose and reachable_fraction < minimum:
        raise InputError(
            f"{'almost no' if reachable_fraction else 'no'} point is within the arm's reach "
            f"({reachable_fraction:.0%} within {robot.max_reach} m). "
            f"The median depth is {median:.3g} m, and the "
            f"camera is {np.linalg.norm(frame.pose[:3, 3]):.3g} m from the base. Check its `pose` "
            f"or TF, and {_SCALE_HINT}"
        )
    return True


def validate_optical_frame(frame_id: str, pose: Pose, optical_child: str | None) -> None:
    """Raises InputError if an image's frame is a body frame (x forward, z up; REP 103).

    Args:
        pose: Of `frame_id` in the base frame, from TF.
        optical_child: A frame that TF attaches to it by the rotation from body to optical axes.
    """
    x_up, y_up, z_up = pose[2, :3]
    # As an optical frame, this would be a camera that is rolled by 90° and faces upwards.
    is_upright_body = z_up > 0.2 and x_up < 0.2 and abs(y_up) < 0.3
    if "optical" in frame_id.lower() or not (optical_child or is_upright_body):
        return
    raise InputError(
        f"its frame_id {frame_id} is a body frame (x forward), not an optical frame (z forward). "
        f"Make the driver use {optical_child or 'an optical frame'}, or give the camera "
        f"`pose: {{parent: {frame_id}, translation: [0, 0, 0], "
        "rotation_xyzw: [-0.5, 0.5, -0.5, 0.5]}` in the rig"
    )


def check_frame(name: str, frame: Frame) -> Iterator[Finding]:
    """Check a camera's intrinsics and depth for plausibility, from one frame."""
    yield from _check_intrinsics(name, frame)
    if frame.depth is not None:
        yield _check_depth(name, frame)


def _check_intrinsics(name: str, frame: Frame) -> Iterator[Finding]:
    intrinsics = frame.intrinsics
    offset = max(
        abs(intrinsics.cx / intrinsics.width - 0.5), abs(intrinsics.cy / intrinsics.height - 0.5)
    )
    if (
        offset > 0.2
        or not 0.8 < intrinsics.fx / intrinsics.fy < 1.25
        or intrinsics.fx < 0.1 * intrinsics.width
    ):
        yield Finding(
            "warn",
            f"Camera {name}: fx={intrinsics.fx:.4g}, fy={intrinsics.fy:.4g}, "
            f"cx={intrinsics.cx:.4g} and cy={intrinsics.cy:.4g} are implausible for "
            f"{intrinsics.width}×{intrinsics.height} pixels, unless the "
            "image is cropped. Use `intrinsics` that were calibrated at this resolution.",
        )


def _check_depth(name: str, frame: Frame) -> Finding:
    assert frame.depth is not None
    metres = to_metres(frame.depth, frame.depth_scale)
    valid_fraction = np.isfinite(metres).mean()
    median = np.nanmedian(metres) if valid_fraction else np.nan
    summary = f"Camera {name}: {valid_fraction:.0%} of its depth is valid; median {median:.2f} m."
    if valid_fraction < 0.1:
        return Finding("FAIL", f"{summary} Move it to within its working range.")
    if not _USUAL_DEPTH_RANGE[0] < median < _USUAL_DEPTH_RANGE[1]:
        return Finding("warn", f"{summary} If that is wrong, set its `depth_scale`.")
    return Finding("ok", summary)
