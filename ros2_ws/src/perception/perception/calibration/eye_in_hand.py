"""Eye-in-hand calibration: the camera pose that keeps the table's plane fixed as the hand moves."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from perception.calibration.result import CalibrationResult, compute_rms, validate_calibration
from perception.errors import PerceptionError
from perception.geometry import Array, Pose, displace_pose, make_pose
from perception.robots.robot_model import RobotModel
from perception.sensors.depth_geometry import Plane, fit_planes, unproject_depth
from perception.types import Frame

_MIN_TILT_STD = 0.06  # rad, standard deviation of the hand's tilt about its less excited axis
_MAX_HAND_DISTANCE, _MAX_RMS_RESIDUAL = 0.4, 0.004  # m


def calibrate_eye_in_hand(robot: RobotModel, frames: Sequence[Frame]) -> CalibrationResult:
    """The pose in the frame `hand`. Raises PerceptionError if the estimate is unreliable."""
    detections = [(f.joints, next(fit_planes(unproject_depth(f, 8)), None)) for f in frames]
    views = [
        (robot.forward_kinematics(q, "hand"), plane)
        for q, plane in detections
        if plane and q is not None
    ]
    if len(views) < 6:
        raise PerceptionError(
            f"a table is visible in only {len(views)} joint configurations; 6 are required"
        )
    verticals = np.array([hand[2, :3] for hand, _ in views])  # in the hand's frame
    if (
        np.linalg.svd(verticals - verticals.mean(0), compute_uv=False)[1] / len(verticals) ** 0.5
        < _MIN_TILT_STD
    ):
        raise PerceptionError("the hand must tilt by 15° or more, both forwards and sideways")
    rotation = Rotation.align_vectors(verticals, [plane.normal for _, plane in views])[0]
    pose, residuals = _optimize_pose(views, make_pose((0, 0, 0), rotation))
    if (
        compute_rms(residuals) > _MAX_RMS_RESIDUAL
        or np.linalg.norm(pose[:3, 3]) > _MAX_HAND_DISTANCE
    ):
        raise PerceptionError(
            f"the RMS residual to the table's plane is {1e3 * compute_rms(residuals):.0f} mm"
        )
    # Half of the views may not cover enough tilts, so each subset has two thirds.
    subset_poses = (_optimize_pose([*views[start::3], *views[2::3]], pose)[0] for start in (0, 1))
    return validate_calibration(pose, True, len(views), compute_rms(residuals), *subset_poses)


def _optimize_pose(views: Sequence[tuple[Pose, Plane]], initial_pose: Pose) -> tuple[Pose, Array]:
    """The table need not be level: its slope and height are estimated too."""
    hand_poses = np.array([hand for hand, _ in views])
    points = np.array(
        [p.points[np.linspace(0, len(p.points) - 1, 1500).astype(int)] for _, p in views]
    )

    def compute_residuals(x: Array) -> Array:
        camera_poses = hand_poses @ displace_pose(initial_pose, x[:3], x[3:6])
        normal = np.array([*x[6:8], 1])
        projections = np.einsum("fpj,fj->fp", points, normal @ camera_poses[:, :3, :3])
        return np.ravel(projections + (camera_poses[:, :3, 3] @ normal)[:, None] - x[8])

    solution = least_squares(compute_residuals, np.zeros(9), loss="soft_l1", f_scale=0.002)
    return displace_pose(initial_pose, solution.x[:3], solution.x[3:6]), solution.fun
