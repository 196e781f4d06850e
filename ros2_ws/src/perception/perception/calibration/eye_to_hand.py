"""Eye-to-hand calibration with no initial estimate, from the arm in a few joint configurations."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import islice

import numpy as np
from scipy.spatial.transform import Rotation

from perception.calibration.arm_icp import ArmScan, IcpResult, fit_arm
from perception.calibration.result import CalibrationResult, compute_rms, validate_calibration
from perception.errors import PerceptionError
from perception.geometry import Array, Pose, make_pose
from perception.robots.robot_model import RobotModel
from perception.sensors.depth_geometry import fit_planes, subsample_depth, unproject_depth
from perception.types import Frame

_STRIDE = 4  # pixels
_FOREGROUND_MARGIN = 0.05  # m by which a pixel is nearer than its background, if the arm is there
_MIN_POINT_COUNT = 150  # in a frame that shows the arm
_COARSE_RADII = np.geomspace(0.4, 0.02, 20)
_FINE_RADII = (0.02, 0.015, 0.012, 0.012, 0.01, 0.01, 0.008, 0.008, 0.008, 0.008)
_MIN_MATCHED_FRACTION = 0.6  # of the foreground points
_MAX_RMS_RESIDUAL = 0.0042  # m; uniformly distributed points give 0.0046


def calibrate_eye_to_hand(
    robot: RobotModel, frames: Sequence[Frame], simulated: bool
) -> CalibrationResult:
    """The pose in the base frame. Raises PerceptionError if the estimate is unreliable."""
    depths = np.nan_to_num([subsample_depth(frame, _STRIDE) for frame in frames])
    background = depths.max(0)
    foregrounds = [
        (
            frame,
            unproject_depth(
                frame, _STRIDE, depth < background - _FOREGROUND_MARGIN * np.maximum(background, 1)
            ),
        )
        for frame, depth in zip(frames, depths, strict=True)
    ]
    foregrounds = [
        (frame, points) for frame, points in foregrounds if len(points) >= _MIN_POINT_COUNT
    ]
    if len(foregrounds) < 4:
        raise PerceptionError(
            f"the arm is visible in only {len(foregrounds)} joint configurations; 4 are required"
        )
    sparse_scans = [
        _create_scan(robot, frame, points, simulated, 50, stride=8)
        for frame, points in foregrounds[:8]
    ]
    coarse_pose, best_inlier_count = make_pose((0, 0, 0)), -1
    for initial_pose in _generate_initial_poses(robot, frames[0], foregrounds):
        fit = fit_arm(sparse_scans, initial_pose, _COARSE_RADII.tolist(), damping=3e-3)
        if (inlier_count := int((np.abs(fit.residuals) < 0.006).sum())) > best_inlier_count:
            coarse_pose, best_inlier_count = fit.pose, inlier_count
        if best_inlier_count > 0.8 * sum(len(scan.points) for scan in sparse_scans):
            break

    foreground_scans = [
        _create_scan(robot, frame, points, simulated, 600) for frame, points in foregrounds
    ]
    fit = fit_arm(foreground_scans, coarse_pose, _FINE_RADII[:5])
    if (
        matched_fraction := len(fit.residuals) / sum(len(scan.points) for scan in foreground_scans)
    ) < _MIN_MATCHED_FRACTION:
        raise PerceptionError(
            f"only {matched_fraction:.0%} of the moving points match the arm model"
        )
    # With the pose approximately known, the stationary links can be matched too.
    full_scans = [
        _select_arm_points(scan, unproject_depth(frame, _STRIDE), fit)
        for scan, (frame, _) in zip(foreground_scans, foregrounds, strict=True)
    ]
    fit = fit_arm(full_scans, fit.pose, _FINE_RADII[3:])
    if compute_rms(fit.residuals) > _MAX_RMS_RESIDUAL:
        raise PerceptionError(
            f"the RMS residual to the arm model is {1e3 * compute_rms(fit.residuals):.1f} mm"
        )
    subset_poses = (
        fit_arm(full_scans[start::2], fit.pose, _FINE_RADII[5:]).pose for start in (0, 1)
    )
    return validate_calibration(
        fit.pose, False, len(foregrounds), compute_rms(fit.residuals), *subset_poses
    )


def _create_scan(
    robot: RobotModel,
    frame: Frame,
    points: Array,
    simulated: bool,
    max_point_count: int,
    stride: int = 1,
) -> ArmScan:
    assert frame.joints is not None
    points = points[:: len(points) // max_point_count + 1]
    return ArmScan(robot, points, frame.joints, simulated, stride)


def _select_arm_points(scan: ArmScan, points: Array, fit: IcpResult) -> ArmScan:
    base_points, selected = points @ fit.pose[:3, :3].T + fit.pose[:3, 3], copy(scan)
    is_near = np.isfinite(scan.tree.query(base_points, distance_upper_bound=0.015)[0])
    selected.points = points[is_near & (base_points[:, 2] > 0.03)]  # excludes the table
    return selected


def _generate_initial_poses(
    robot: RobotModel, frame: Frame, foregrounds: Sequence[tuple[Frame, Array]]
) -> Iterator[Pose]:
    """Poses that map the foreground onto the wrist or the forearm. The vertical is a plane's
    normal; without a plane, the rotations sample SO(3)."""
    centroids = np.array([points.mean(0) for _, points in foregrounds])
    configurations = np.array([frame.joints for frame, _ in foregrounds])
    joints = robot.compute_part_poses(configurations)[..., :3, 3]
    wrists = joints[:, robot.collision_groups.wrist_parts].mean(1)
    rotations = [Rotation.align_vectors(wrists - wrists.mean(0), centroids - centroids.mean(0))[0]]
    for plane in islice(fit_planes(unproject_depth(frame, 2 * _STRIDE)), 2):
        upright = Rotation.align_vectors((0, 0, 1), plane.normal)[0]
        yaw_candidates = Rotation.from_euler("z", np.arange(12)[:, None] * np.pi / 6) * upright
        rotations += sorted(
            yaw_candidates, key=lambda rotation: (rotation * rotations[0].inv()).magnitude()
        )
    for rotation in rotations if len(rotations) > 1 else [*rotations, *Rotation.create_group("I")]:
        for target in (wrists.mean(0), joints[:, 3 : robot.joint_count].mean((0, 1))):
            yield make_pose(target - rotation.apply(centroids.mean(0)), rotation)
