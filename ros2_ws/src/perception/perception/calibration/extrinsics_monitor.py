"""Detects that a fixed camera has moved, from the arm's position in its depth image."""

from collections import deque
from dataclasses import replace

import numpy as np

from perception.calibration.arm_icp import ArmScan, fit_arm
from perception.geometry import Array, make_pose, transform_points
from perception.robots.robot_model import RobotModel
from perception.sensors.depth_geometry import compute_depth_gaps, unproject_depth
from perception.types import Frame
from perception.utils.timing import RateLimiter

_CHECK_PERIOD = 0.25  # seconds between checks
_ARM_MARGIN, _MIN_POINT_COUNT = 0.05, 40  # m from the arm's spheres; points
_ICP_RADII = (0.06, 0.04, 0.03, 0.02, 0.02)
_BASELINE_COUNT, _WINDOW_SIZE = 8, 4  # offsets in the baseline; in the sliding window
_MAX_WRIST_DISTANCE = 0.25  # m from the fingertips
_MIN_VISIBLE_SPHERES = 5  # of the arm's collision spheres
_RECOVERY_HINT = (
    "If the camera has moved, put it back, or run `perception calibrate` and start again"
)
_INLIER_RESIDUAL = 0.008  # m
_MAX_OFFSET_RATIO = 2.5  # times `max_shift`; bounds the absolute offset, whatever the baseline


class ExtrinsicsMonitor:
    """The calibration and the depth sensor are biased, so `max_shift` applies to the change of the
    arm's offset from its initial baseline. The absolute offset has a larger threshold."""

    def __init__(
        self, robot: RobotModel, max_shift: float, simulated: bool, floor_height: float = 0.0
    ) -> None:
        self._robot, self._floor_height, self._miss_count = robot, floor_height, 0
        self._max_shift, self._simulated, self._rate_limiter = (
            max_shift,
            simulated,
            RateLimiter(_CHECK_PERIOD),
        )
        self._baseline_offsets: list[Array] = []
        self._recent_offsets: deque[Array] = deque(maxlen=_WINDOW_SIZE)
        self.shift = 0.0  # m
        self.is_arm_in_position = False  # in the last frame that was checked
        self.fault: str | None = None  # set until the arm is at its expected position again

    def update(self, frame: Frame) -> None:
        if (
            frame.depth is None
            or frame.joints is None
            or not self._rate_limiter.is_due(frame.stamp_ns)
        ):
            return
        tcp = self._robot.forward_kinematics(frame.joints)
        if np.linalg.norm((frame.pose - tcp)[:3, 3]) < _MAX_WRIST_DISTANCE:
            return  # a wrist camera sees too little of the arm
        centres = self._robot.compute_sphere_centres(frame.joints)
        # An offset too large for ICP shows as depth measured behind the arm's expected position.
        depth_gaps = compute_depth_gaps(frame, centres)
        is_missing = (
            len(depth_gaps) >= _MIN_VISIBLE_SPHERES and (depth_gaps > _ARM_MARGIN).mean() > 0.4
        )
        self._miss_count = (self._miss_count + 1) * is_missing
        if self._miss_count >= _WINDOW_SIZE - 1:
            self.fault = f"it sees empty space where the arm is. {_RECOVERY_HINT}"
        offset = self._estimate_arm_offset(frame, frame.joints, centres)
        if (
            offset is None
            and len(depth_gaps) >= _MIN_VISIBLE_SPHERES
            and np.median(depth_gaps) < -2 * _ARM_MARGIN
        ):
            # An apparent occluder may be the arm itself, if the camera has moved closer.
            direction = centres.mean(0) - frame.pose[:3, 3]
            translation = (
                (-np.median(depth_gaps) - _ARM_MARGIN) * direction / np.linalg.norm(direction)
            )
            shifted_frame = replace(frame, pose=make_pose(translation) @ frame.pose)
            offset = (
                None
                if self._estimate_arm_offset(shifted_frame, frame.joints, centres, 0.8) is None
                else translation
            )
        self.is_arm_in_position = False
        if is_missing or offset is None:
            return
        expected = np.median(self._baseline_offsets or [np.zeros(3)], axis=0)
        self.is_arm_in_position = bool(np.linalg.norm(offset - expected) < self._max_shift)
        self._recent_offsets.append(offset)
        if len(self._recent_offsets) < _WINDOW_SIZE:
            return
        recent_offsets, has_baseline = (
            np.array(self._recent_offsets),
            len(self._baseline_offsets) >= _BASELINE_COUNT,
        )
        min_offset = np.linalg.norm(recent_offsets, axis=1).min()
        shifts = np.linalg.norm(
            recent_offsets - np.median(self._baseline_offsets or recent_offsets, axis=0), axis=1
        )
        self.shift = float(np.median(shifts))
        if min_offset > _MAX_OFFSET_RATIO * self._max_shift or np.sort(shifts)[1] > self._max_shift:
            self.fault = (
                f"it sees the arm {1e3 * max(min_offset, self.shift):.0f} mm from where it is. "
                + _RECOVERY_HINT
            )
        elif shifts.max() < self._max_shift:
            self.fault = None
            self._baseline_offsets += [] if has_baseline else [offset]

    def _estimate_arm_offset(
        self, frame: Frame, joints: Array, centres: Array, min_inlier_fraction: float = 0.5
    ) -> Array | None:
        """The displacement of the arm's points by ICP, or None if there are too few inliers."""
        points = unproject_depth(frame, max(frame.intrinsics.width // 64, 1))
        base_points = transform_points(frame.pose, points)
        spheres, parts = self._robot.get_collision_spheres()
        squared_distances = (
            (base_points**2).sum(1)[:, None] + (centres**2).sum(1) - 2 * base_points @ centres.T
        )
        # Exclude the table and the objects on it, even if they are close to the hand.
        min_height = np.clip(
            centres[parts == self._robot.hand_part_index, 2].min() - 0.01,
            self._floor_height,
            self._floor_height + 0.12,
        )
        is_near = (squared_distances < (spheres[:, 3] + _ARM_MARGIN) ** 2).any(1) & (
            base_points[:, 2] > min_height
        )
        if is_near.sum() < _MIN_POINT_COUNT:
            return None
        points = points[is_near][:: is_near.sum() // 250 + 1]
        scan = ArmScan(self._robot, points, joints, self._simulated, stride=5)
        fit = fit_arm([scan], frame.pose, _ICP_RADII, damping=0.02)
        is_inlier = np.abs(fit.residuals) < _INLIER_RESIDUAL
        if is_inlier.sum() < max(_MIN_POINT_COUNT, min_inlier_fraction * len(points)):
            return None
        centre = fit.points.mean(0)
        return np.asarray(centre - transform_points(frame.pose @ np.linalg.inv(fit.pose), centre))
