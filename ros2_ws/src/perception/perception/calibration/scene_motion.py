"""Detects that a camera has moved on its mount, from static references: image features,
the table's plane, and the fingers in front of a wrist camera. It needs no view of the links."""

from collections import Counter

import numpy as np

from perception.calibration.feature_motion import Keyframe, reduce_image
from perception.calibration.motion_samples import (
    MAX_RANGE,
    MOVED_FRACTION,
    Comparison,
    MotionSample,
    compute_uncertainty,
    create_sample,
)
from perception.calibration.surfaces import (
    TABLE_CLEARANCE,
    compute_voxel_keys,
    find_table_plane,
    measure_neighbourhood_residuals,
)
from perception.geometry import Array, Pose, transform_points
from perception.robots.robot_model import RobotModel
from perception.sensors.depth_geometry import measure_depth_residuals, unproject_depth
from perception.types import Frame

_DETECTION_COUNT = 3  # consecutive comparisons of one kind
_MIN_TABLE_POINT_COUNT, _MAX_TABLE_POINT_COUNT = 40, 400
_TABLE_BAND, _MIN_TABLE_WIDTH = 0.15, 0.3  # m
_TABLE_SPACING = 0.012  # m between the table's reference points
_VIEWPOINT_SPACING = 0.1  # m between views that add reference points
_MAX_TABLE_TILT = np.radians(2.5)
_MAX_WRIST_DISTANCE = 0.25  # m from the fingertips
_MIN_FINGER_POINT_COUNT, _MAX_FINGER_POINT_COUNT = 10, 120
_MIN_FINGER_SHIFT = 0.001  # m


class SceneMotionDetector:
    def __init__(self, robot: RobotModel, max_shift: float) -> None:
        self._robot, self._max_shift = robot, max_shift
        self._first_keyframe: Keyframe | None = None  # for a slip that a close view hid, and drift
        self._keyframe: Keyframe | None = None
        self._table: _TableReference | None = None
        self._fingers: _FingerReference | None = None
        self._detection_counts: Counter[str] = Counter()
        self.is_steady = True  # whether no comparison of the last frame showed motion
        self.shift = 0.0  # m; 0 if it cannot be measured

    @property
    def has_moved(self) -> bool:
        """True until the reference that detected the motion is at its earlier position again."""
        return max(self._detection_counts.values(), default=0) >= _DETECTION_COUNT

    def update(
        self, frame: Frame, previous: Frame, finger_width: float | None, is_arm_in_position: bool
    ) -> None:
        """Args:
        previous: The camera's preceding frame.
        finger_width: None without a gripper.
        is_arm_in_position: If so, features that vanish mean a new scene and not a new view.
        """
        sample, image, limit = create_sample(frame, previous), reduce_image(frame), self._max_shift
        comparisons = {}
        if self._keyframe:
            comparisons["features"] = self._keyframe.compare_sample(
                sample, image, limit, not is_arm_in_position
            )
        if self._first_keyframe and self._first_keyframe is not self._keyframe:
            comparisons["first"] = self._first_keyframe.compare_sample(sample, image, limit, False)
        if self._table:
            comparisons["table"] = self._table.compare_sample(sample, limit)
        if self._fingers and finger_width is not None:
            comparisons["fingers"] = self._fingers.compare_frame(frame, finger_width, limit)
        self._count_detections(comparisons)
        if self.is_steady and not self.has_moved:
            self._update_references(sample, image, finger_width)

    def _count_detections(self, comparisons: dict[str, Comparison]) -> None:
        counts = self._detection_counts
        for kind, comparison in comparisons.items():
            if comparison.has_moved:
                counts[kind] += 1
            elif comparison.has_moved is False and (
                comparison.is_unshifted or counts[kind] < _DETECTION_COUNT
            ):
                counts[kind] = 0
        if comparisons.get("first", Comparison()).is_unshifted:
            counts["features"] = 0  # the hand may never return to the later keyframe's view
        self.is_steady = not any(comparison.has_moved for comparison in comparisons.values())
        self.shift = max((comparison.shift for comparison in comparisons.values()), default=0.0)

    def _update_references(self, sample: MotionSample, image: Array, width: float | None) -> None:
        if not self._table:
            self._table = _TableReference(self._robot, sample)
        if not self._fingers and width is not None and _is_on_wrist(self._robot, sample.frame):
            self._fingers = _FingerReference(self._robot, sample.frame, width)
        if self._keyframe is None or self._keyframe.is_stale:
            keyframe = Keyframe(self._robot, sample, image, self._table.height)
            if keyframe.has_features:
                self._keyframe, self._first_keyframe = keyframe, self._first_keyframe or keyframe


class _TableReference:
    """Points of the table in the base frame. It is false if there are too few."""

    def __init__(self, robot: RobotModel, sample: MotionSample) -> None:
        self._robot = robot
        frame, self._sample, self._points = sample.frame, sample, np.empty((0, 3))
        self._viewpoints: list[Array] = []
        if table := find_table_plane(frame):
            self._normal = frame.pose[:3, :3] @ table.normal
            self._origin = transform_points(frame.pose, table.centroid)
            self._add_points(frame)

    def __bool__(self) -> bool:
        return len(self._points) >= _MIN_TABLE_POINT_COUNT

    @property
    def height(self) -> float | None:
        return float(self._points[:, 2].mean()) if self else None

    def compare_sample(self, sample: MotionSample, max_shift: float) -> Comparison:
        """Fit a plane to how far the measured points lie above the reference."""
        frame = sample.frame
        assert frame.joints is not None
        residuals = measure_depth_residuals(frame, self._points)
        indices = np.flatnonzero(np.isfinite(residuals))[:_MAX_TABLE_POINT_COUNT]
        optical = transform_points(np.linalg.inv(frame.pose), self._points[indices])
        measured = transform_points(
            frame.pose, optical * (1 + residuals[indices, None] / optical[:, 2:])
        )
        height_offsets = measured[:, 2] - self._points[indices, 2]
        hand_distances = np.linalg.norm(
            measured - self._robot.forward_kinematics(frame.joints)[:3, 3], axis=1
        )
        is_held = (hand_distances < self._robot.gripper.grasp_radius) & (
            height_offsets > 2 * max_shift
        )
        measured, height_offsets = measured[~is_held], height_offsets[~is_held]
        is_inlier = np.abs(height_offsets) < _TABLE_BAND
        if is_inlier.sum() < max(_MIN_TABLE_POINT_COUNT, MOVED_FRACTION * len(height_offsets)):
            return Comparison()
        design = np.c_[
            measured[:, :2] - measured[is_inlier, :2].mean(0), np.ones(len(height_offsets))
        ]
        for _ in range(4):
            plane = np.linalg.lstsq(design[is_inlier], height_offsets[is_inlier], rcond=None)[0]
            errors = np.abs(height_offsets - design @ plane)
            is_inlier = errors <= np.sort(errors)[int(MOVED_FRACTION * len(errors))]
        distance = np.median(optical[:, 2])
        if errors[is_inlier].max() > max_shift / 2 * min(distance, 1):
            return Comparison()
        height_error, tilt_error = compute_uncertainty(self._sample, sample, distance)
        max_height = max(max_shift, float(height_error))
        width = np.ptp(measured[is_inlier, :2], axis=0).max()
        if width < _MIN_TABLE_WIDTH and plane[2] > max_height:
            return Comparison()  # it may be an object's top
        max_tilt = max(_MAX_TABLE_TILT, max_shift / max(distance, 0.3)) + tilt_error
        ratio = max(abs(plane[2]) / max_height, np.linalg.norm(plane[:2]) / max_tilt)
        spacings = np.linalg.norm(self._viewpoints - frame.pose[:3, 3], axis=1)
        if ratio < 0.5 and spacings.min() > _VIEWPOINT_SPACING:
            self._add_points(frame)
        return Comparison(bool(ratio > 1), float(abs(plane[2])), bool(ratio < 0.5))

    def _add_points(self, frame: Frame) -> None:
        """Extend the reference to the part of the plane that `frame` measures."""
        points = unproject_depth(frame, max(frame.intrinsics.width // 64, 1))
        points = transform_points(frame.pose, points[points[:, 2] < MAX_RANGE])
        heights = (points - self._origin) @ self._normal
        points = (points - np.outer(heights, self._normal))[np.abs(heights) < TABLE_CLEARANCE]
        points = np.r_[self._points, points]
        indices = np.unique(compute_voxel_keys(points, _TABLE_SPACING), return_index=True)[1]
        self._points = points[np.random.default_rng(0).permutation(indices)]
        self._viewpoints.append(frame.pose[:3, 3])


class _FingerReference:
    """Measured points of the fingers, as if closed, in the frame `hand`. It is false if there are
    too few."""

    def __init__(self, robot: RobotModel, frame: Frame, width: float) -> None:
        self._robot, self._gripper = robot, robot.gripper
        stride = max(frame.intrinsics.width // 320, 1)
        points = transform_points(
            np.linalg.inv(_get_hand_pose(robot, frame)) @ frame.pose, unproject_depth(frame, stride)
        )
        tcp_distances = np.linalg.norm(points - (0, 0, self._gripper.tcp_offset), axis=1)
        points = points[tcp_distances < self._gripper.grasp_radius]
        sides = np.sign(points[:, 1])
        points[:, 1] -= sides * width / 2
        upper = np.add(self._gripper.fingertip_box[1], 0.015)
        indices = np.flatnonzero((np.abs(points) < upper).all(1))
        if self._gripper.is_holding(width) or len(indices) < 0.9 * len(points):
            indices = indices[:0]  # some may be points of an object or of the table
        indices = indices[:: len(indices) // _MAX_FINGER_POINT_COUNT + 1]
        self._points, self._sides = points[indices], sides[indices]

    def __bool__(self) -> bool:
        return len(self._points) >= _MIN_FINGER_POINT_COUNT

    def compare_frame(self, frame: Frame, width: float, max_shift: float) -> Comparison:
        fraction = self._measure_mismatch(frame, width, max_shift)
        if fraction is None or not _is_on_wrist(self._robot, frame):
            return Comparison()
        if fraction <= MOVED_FRACTION:
            return Comparison(False, 0.0, fraction < 1 - MOVED_FRACTION)
        # The gripper state has a low rate, so `width` may be stale.
        widths = np.linspace(0, self._gripper.max_width, 9)
        fractions = [self._measure_mismatch(frame, x, max_shift, may_hold=False) for x in widths]
        return Comparison(all(x is None or x > 1 - MOVED_FRACTION for x in fractions) or None)

    def _measure_mismatch(
        self, frame: Frame, width: float, max_shift: float, may_hold: bool = True
    ) -> float | None:
        """The fraction of points whose depth has changed, or None if too few can be compared."""
        points = self._points + np.outer(self._sides, (0, width / 2, 0))
        points = transform_points(_get_hand_pose(self._robot, frame), points)
        residuals = measure_neighbourhood_residuals(frame, points, max_shift / 4)
        is_matched = np.abs(residuals[0]) <= max_shift / 2
        is_further = np.fmin.reduce(residuals) > max_shift / 2
        # A fingertip at the image's edge may leave it through a small calibration error.
        adjacent = measure_neighbourhood_residuals(frame, points, _MIN_FINGER_SHIFT)
        is_further &= adjacent.min(0) > max_shift / 2
        is_nearer = (residuals[0] < -max_shift / 2) & (residuals[0] > -self._gripper.grasp_radius)
        # A held object may occlude them.
        is_nearer &= not (may_hold and self._gripper.is_holding(width))
        is_mismatched = is_further | is_nearer
        count = (is_matched | is_mismatched).sum()
        if count < max(_MIN_FINGER_POINT_COUNT, len(points) / 8):
            return None
        return float(is_mismatched.sum() / count)


def _get_hand_pose(robot: RobotModel, frame: Frame) -> Pose:
    assert frame.joints is not None
    return robot.forward_kinematics(frame.joints, "hand")


def _is_on_wrist(robot: RobotModel, frame: Frame) -> bool:
    """Whether the camera is close behind the fingertips. A pose from TF does not name its link."""
    position = (np.linalg.inv(_get_hand_pose(robot, frame)) @ frame.pose)[:3, 3]
    offset = position - (0, 0, robot.gripper.tcp_offset)
    return bool(offset[2] < 0 and np.linalg.norm(offset) < _MAX_WRIST_DISTANCE)
