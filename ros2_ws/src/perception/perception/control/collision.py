"""Limits the speed at which any part of the arm approaches a measured obstacle."""

from typing import NamedTuple

import numpy as np

from perception.config.rig import Rig
from perception.control.end_effector import compute_box_offsets, get_end_effector_boxes
from perception.control.obstacle_map import Obstacles
from perception.geometry import Array
from perception.robots.distance_field import Proximity, get_distance_field

_MARGIN, _INTRUDER_MARGIN = 0.05, 0.06  # m
# A grasp brings the palm within centimetres of the scene, most of all of the objects on the table.
# So the hand's margin is small at the palm, and grows to the full one along the hand's sides.
_PALM_MARGINS, _PALM_HEIGHTS = (0.008, 0.02), (0.09, 0.11)  # m, by an obstacle's m above the table
_TAPER_START, _TAPER_SLOPE = 0.015, 1.5  # m behind the palm; m of margin for each m further
_GRASP_PADDING = (0.015, -0.005)  # m in x and y, added to the volume that the open fingers enclose
_APPROACH_TIME = 0.3  # s; the least that a part may take to close its clearance, to cover braking
_STOP_CLEARANCE = 0.003  # m outside the margin, at which slowing becomes a stop
_SLIDING_RATIO = 0.2  # of a part's speed, under which an approach counts as moving alongside
_MIN_CLOSING_SPEED = 0.001  # m/s
_MIN_POINT_COUNT = 3  # fewer may be noise
_TIME_STEP = 0.001  # s, for the parts' velocities by finite differences


class SpeedLimit(NamedTuple):
    scale: float = 1.0  # of the joint velocity
    stop_reason: str | None = None


class NearestObstacle(NamedTuple):
    point: Array  # [3] in the base frame
    arm_point: Array  # [3] the nearest one on the arm
    distance: float


class CollisionMonitor:
    """The fingers and the tool may touch anything but an intruder."""

    def __init__(self, rig: Rig) -> None:
        self._robot = robot = rig.robot_model
        gripper = robot.gripper
        self._field = get_distance_field(robot)
        self._boxes = get_end_effector_boxes(gripper, rig.tool)
        self._hand_part = robot.hand_part_index
        self._gripper_part = self._hand_part + 1  # the fingers and the tool, as one more part
        self._taper_z = gripper.palm_offset - _TAPER_START
        # Half-sizes in x and y of the volume in which an object may be grasped.
        self._grasp_column = (
            np.array([gripper.finger_breadth, gripper.max_width]) / 2 + _GRASP_PADDING
        )
        self._floor = rig.floor_height
        self.obstacles: Obstacles | None = None

    def compute_speed_limit(self, q: Array, velocity: Array) -> SpeedLimit:
        """A velocity damper. It never restricts motion away from an obstacle."""
        if self.obstacles is None or len(self.obstacles.points) == 0:
            return SpeedLimit()
        poses, next_poses = self._robot.compute_part_poses(np.stack([q, q + _TIME_STEP * velocity]))
        # For each part: the velocity of a fixed point, in that part's frame, as an affine map.
        twists = (np.linalg.inv(next_poses) @ poses - np.eye(4))[:, :3] / _TIME_STEP
        max_speed = (np.abs(twists) @ (0.15, 0.15, 0.15, 1)).max()
        pairs = self._find_pairs(self.obstacles, poses, max_speed * _APPROACH_TIME)
        twists = twists[pairs.parts.clip(max=self._hand_part)]
        velocities = np.einsum("pij,jp->ip", twists[..., :3], pairs.points) + twists[..., 3].T
        heights = self.obstacles.points[pairs.point_indices, 2] - self._floor
        is_intruder = self.obstacles.is_intruder[pairs.point_indices]
        margins = self._compute_margins(pairs, is_intruder, heights)
        closing = -(velocities * pairs.directions).sum(0)
        speeds = np.sqrt((velocities * velocities).sum(0))
        closing -= _SLIDING_RATIO * speeds * (pairs.distances > margins / 2)
        is_closing = np.flatnonzero(closing > _MIN_CLOSING_SPEED)
        if len(is_closing) < _MIN_POINT_COUNT:
            return SpeedLimit()
        clearances = (pairs.distances - margins)[is_closing]
        if (clearances < _STOP_CLEARANCE).sum() >= _MIN_POINT_COUNT:
            nearest = is_closing[clearances.argmin()]
            return SpeedLimit(0.0, self._describe_obstacle(self.obstacles, pairs, int(nearest)))
        scales = clearances / (_APPROACH_TIME * closing[is_closing])
        scale = np.partition(scales, _MIN_POINT_COUNT - 1)[_MIN_POINT_COUNT - 1]
        return SpeedLimit(min(float(scale), 1.0))

    def find_nearest_obstacle(self, q: Array, max_distance: float) -> NearestObstacle | None:
        """Among the pairs of a point and a part that `compute_speed_limit` checks."""
        obstacles = self.obstacles
        if obstacles is None or len(obstacles.points) == 0:
            return None
        poses = self._robot.compute_part_poses(q)
        pairs = self._find_pairs(obstacles, poses, max_distance - _INTRUDER_MARGIN)
        heights = obstacles.points[pairs.point_indices, 2] - self._floor
        margins = self._compute_margins(pairs, obstacles.is_intruder[pairs.point_indices], heights)
        indices = np.flatnonzero(np.isfinite(margins) & (pairs.distances < max_distance))
        if len(indices) == 0:
            return None
        index = indices[pairs.distances[indices].argmin()]
        point = obstacles.points[pairs.point_indices[index]]
        distance = max(float(pairs.distances[index]), 0.0)
        rotation = poses[min(pairs.parts[index], self._hand_part), :3, :3]
        direction = rotation @ pairs.directions[:, index]
        return NearestObstacle(point, point - distance * direction, distance)

    def _find_pairs(self, obstacles: Obstacles, part_poses: Array, travel: float) -> Proximity:
        pairs = self._field.find_proximity(part_poses, obstacles.points, _INTRUDER_MARGIN + travel)
        if len(indices := np.flatnonzero(obstacles.is_intruder)) == 0:
            return pairs
        hand = part_poses[self._hand_part]
        local = (obstacles.points[indices] - hand[:3, 3]) @ hand[:3, :3]
        offsets = compute_box_offsets(self._boxes, local).T
        distances = np.sqrt((offsets * offsets).sum(0))
        directions = offsets / np.maximum(distances, 1e-9)
        gripper = indices, np.full(len(indices), self._gripper_part), local.T, distances, directions
        return Proximity(*(np.concatenate(x, axis=-1) for x in zip(pairs, gripper, strict=True)))

    def _compute_margins(self, pairs: Proximity, is_intruder: Array, heights: Array) -> Array:
        """[P] m; -inf for a pair that is not checked."""
        x, y, z = pairs.points
        taper = _TAPER_SLOPE * np.maximum(self._taper_z - z, 0)
        tapered = np.minimum(np.interp(heights, _PALM_HEIGHTS, _PALM_MARGINS) + taper, _MARGIN)
        is_graspable = (np.abs(x) < self._grasp_column[0]) & (np.abs(y) < self._grasp_column[1])
        is_graspable &= z > self._taper_z
        hand_margins = np.where(is_graspable, -np.inf, tapered)
        margins = np.where(pairs.parts == self._hand_part, hand_margins, _MARGIN)
        margins[is_intruder] = _INTRUDER_MARGIN
        margins[pairs.parts < self._robot.collision_groups.fixed_part_count] = -np.inf
        return margins

    def _describe_obstacle(self, obstacles: Obstacles, pairs: Proximity, index: int) -> str:
        names = {self._hand_part: "the hand", self._gripper_part: "the gripper"}
        part = names.get(int(pairs.parts[index]), f"link {pairs.parts[index]}")
        position = ", ".join(f"{x:.2f}" for x in obstacles.points[pairs.point_indices[index]])
        distance_mm = max(1000 * pairs.distances[index], 0)
        return f"{part} is approaching an obstacle {distance_mm:.0f} mm away, at ({position})"
