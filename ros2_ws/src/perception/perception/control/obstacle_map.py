"""The points that the cameras measure, less the arm's own, with a memory of occluded ones."""

from typing import NamedTuple

import numpy as np

from perception.config.rig import Rig
from perception.control.depth_sampling import (
    compute_depth_gaps,
    estimate_thickness,
    get_rays,
    sample_depth,
)
from perception.control.intrusion import IntrusionDetector
from perception.control.self_filter import SelfFilter
from perception.geometry import Array, Pose, transform_points
from perception.types import SECOND, Frame, Observation

_COLUMN_COUNT = 100  # samples across an image: about 1 cm apart at a range of 1 m
_VOXEL_SIZE, _PERSISTENCE_VOXEL_SIZE = 0.008, 0.02  # m
_TABLE_CLEARANCE = 0.012  # m; lower points are the table, which `ConstraintChecker` protects
_PADDING_PER_SHIFT = 2.5  # the self filter's padding, over the camera's `max_shift`
_MAX_PADDING = 0.045  # m; a larger one would hide obstacles outside the stopping margin
_DEPTH_TOLERANCE = 0.015  # m within which a measurement is of a remembered point's surface
_OCCLUDED_LIFETIME = 10.0  # s for which a point that no camera can see stays occupied
_TRANSIENT_LIFETIME = 0.3  # s likewise, for a point that only one frame has shown
_UNMEASURED_LIFETIME = 0.5  # s likewise, for a point whose pixel has no depth
_MANIPULATION_RANGE = 0.06  # m from the fingers or the held object
_MAX_CAMERA_MOTION = 0.002  # of a fixed camera's pose matrix, between two frames


class Obstacles(NamedTuple):
    stamp_ns: int
    points: Array  # [N, 3] m, in the base frame
    is_intruder: Array  # [N] bool: part of a large object that appeared while the arm was enabled


class ObstacleMap:
    def __init__(self, rig: Rig) -> None:
        self._robot = rig.robot_model
        self._floor, self._filter = rig.floor_height, SelfFilter(self._robot, rig.tool)
        self._paddings = [
            min(_PADDING_PER_SHIFT * camera.max_shift, _MAX_PADDING)
            for camera in rig.cameras.values()
        ]
        self._detectors: dict[int, tuple[Pose, IntrusionDetector]] = {}
        self._obstacles = Obstacles(0, np.empty((0, 3)), np.empty(0, bool))
        self._lifetimes = np.empty(0)  # s left to each point

    def update(self, observation: Observation, is_enabled: bool) -> Obstacles:
        """While the arm is disabled, whatever appears is the scene and not an intruder."""
        views = [
            (index, frame, self._robot.compute_part_poses(frame.joints))
            for index, frame in enumerate(observation.frames)
            if frame.depth is not None and frame.joints is not None
        ]
        if not views:
            return self._obstacles._replace(stamp_ns=observation.stamp_ns)
        part_poses = max(views, key=lambda view: view[1].stamp_ns)[2]
        if self._obstacles.stamp_ns:
            padding = max(self._paddings)
            self._filter.update_grasp(observation.hand, part_poses, self._obstacles.points, padding)
        measured = [self._measure_points(*view, is_enabled) for view in views]
        lifetimes = self._age_points(observation.stamp_ns, [view[1] for view in views], part_poses)
        is_kept = lifetimes > 0
        remembered = self._obstacles.points[is_kept], self._obstacles.is_intruder[is_kept]
        points, is_intruder = map(np.concatenate, zip(*measured, remembered, strict=True))
        # A point that the previous map lacks may be of a falling object, or noise.
        is_persistent = np.isin(
            _compute_voxel_keys(points[: len(points) - is_kept.sum()], _PERSISTENCE_VOXEL_SIZE),
            _compute_voxel_keys(self._obstacles.points, _PERSISTENCE_VOXEL_SIZE),
            kind="sort",
        )
        fresh_lifetimes = np.where(is_persistent, _OCCLUDED_LIFETIME, _TRANSIENT_LIFETIME)
        first = np.unique(_compute_voxel_keys(points, _VOXEL_SIZE), return_index=True)[1]
        self._lifetimes = np.concatenate([fresh_lifetimes, lifetimes[is_kept]])[first]
        self._obstacles = Obstacles(
            observation.stamp_ns, points[first], is_intruder[first] & is_enabled
        )
        return self._obstacles

    def _measure_points(
        self, camera_index: int, frame: Frame, part_poses: Pose, is_enabled: bool
    ) -> tuple[Array, Array]:
        """One frame's obstacle points, and which of them are an intruder's."""
        stride = max(frame.intrinsics.width // _COLUMN_COUNT, 1)
        depth, rays = sample_depth(frame, stride), get_rays(frame.intrinsics, stride)
        heights = (rays @ frame.pose[2, :3]) * depth.ravel() + frame.pose[2, 3]
        pixels = np.flatnonzero(heights > self._floor + _TABLE_CLEARANCE)
        points = transform_points(frame.pose, rays[pixels] * depth.ravel()[pixels, None])
        offsets = points - self._robot.shoulder_position
        is_in_reach = np.einsum("ni,ni->n", offsets, offsets) < self._robot.max_reach**2
        pixels, points = pixels[is_in_reach], points[is_in_reach]
        padding = self._paddings[camera_index]
        is_own = self._filter.compute_arm_distances(part_poses, points, padding) < padding
        is_own |= self._filter.is_held(part_poses, points)
        own_pixels, pixels, points = pixels[is_own], pixels[~is_own], points[~is_own]

        def is_manipulated(mask: Array) -> bool:
            masked = points[mask.ravel()[pixels]]
            return bool(self._filter.is_near_grasp(part_poses, masked, _MANIPULATION_RANGE).any())

        detector = self._get_detector(camera_index, frame.pose, depth.shape)
        pixel_angle = stride / frame.intrinsics.fx
        mask = detector.update(depth, own_pixels, pixel_angle, is_manipulated)
        is_intruder = mask.ravel()[pixels]
        if not is_enabled:
            detector.reset()
        # The arm may come from the side that the camera cannot see, so that side is estimated.
        ranges = depth.ravel()[pixels]
        ranges = ranges + estimate_thickness(depth.shape, pixels, ranges * pixel_angle)
        far_side = transform_points(frame.pose, rays[pixels] * ranges[:, None])
        is_above = far_side[:, 2] > self._floor + _TABLE_CLEARANCE
        return np.r_[points, far_side[is_above]], np.r_[is_intruder, is_intruder[is_above]]

    def _get_detector(
        self, camera_index: int, pose: Pose, shape: tuple[int, ...]
    ) -> IntrusionDetector:
        """A camera that has moved, as one on the wrist does, starts a new background."""
        if camera_index in self._detectors:
            last_pose, detector = self._detectors[camera_index]
            has_moved = np.abs(pose - last_pose).max() > _MAX_CAMERA_MOTION
            if not has_moved and detector.background.shape == shape:
                return detector
        self._detectors[camera_index] = pose, IntrusionDetector(shape)
        return self._detectors[camera_index][1]

    def _age_points(self, stamp_ns: int, frames: list[Frame], part_poses: Pose) -> Array:
        """The remembered points' new lifetimes. A point that a camera sees through is free, and
        one that it sees again is replaced by the new measurement."""
        points, elapsed = self._obstacles.points, (stamp_ns - self._obstacles.stamp_ns) / SECOND
        if elapsed < 0:  # the clock has restarted
            return np.zeros(len(points))
        gaps = np.array([compute_depth_gaps(frame, points) for frame in frames])
        is_free = (gaps > _DEPTH_TOLERANCE).any(0)
        is_seen = (np.abs(gaps) <= _DEPTH_TOLERANCE).any(0)
        padding = max(self._paddings)
        distances = self._filter.compute_arm_distances(part_poses, points, padding)
        # The self filter removes new measurements near the arm, so there the old ones stand in.
        is_masked = distances < padding
        lifetimes = self._lifetimes - elapsed
        is_unmeasured = np.isnan(gaps).all(0) & ~is_masked
        lifetimes[is_unmeasured] -= elapsed * (_OCCLUDED_LIFETIME / _UNMEASURED_LIFETIME - 1)
        lifetimes[is_seen] = (self._lifetimes * is_masked)[is_seen]
        lifetimes[is_free | (distances <= 0) | self._filter.is_held(part_poses, points)] = 0
        return lifetimes


def _compute_voxel_keys(points: Array, voxel_size: float) -> Array:
    return np.asarray(np.floor(points / voxel_size).astype(np.int64) @ (1, 1 << 12, 1 << 24))
