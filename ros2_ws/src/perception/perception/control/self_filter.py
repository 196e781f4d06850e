"""Separates the measured points of the arm, and of the object that it holds, from obstacles."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from perception.config.rig import ToolConfig
from perception.control.end_effector import compute_box_distances, get_end_effector_boxes
from perception.geometry import Array, Pose, transform_points
from perception.robots.distance_field import get_distance_field
from perception.robots.robot_model import RobotModel
from perception.types import EndEffectorState

_CLOSED_MARGIN, _OPEN_MARGIN = 0.001, 0.002  # m; fingers at rest further from both hold an object
_MAX_GRASP_RATE = 0.01  # m/s of the width
_MAX_OBJECT_RADIUS = 0.2  # m from the fingers
_CLUSTER_DISTANCE = 0.02  # m between neighbouring points of one object
_OBJECT_PADDING = 0.025  # m around the points of a held object


class SelfFilter:
    def __init__(self, robot: RobotModel, tool: ToolConfig) -> None:
        self._gripper, self._hand_part = robot.gripper, robot.hand_part_index
        self._field = get_distance_field(robot)
        self._boxes = get_end_effector_boxes(robot.gripper, tool)
        self._held_object: KDTree | None = None  # in the hand's frame

    def compute_arm_distances(self, part_poses: Pose, points: Array, max_distance: float) -> Array:
        """[N] m to the links, the hand, the fingers or the tool; exact up to `max_distance`."""
        distances = compute_box_distances(self._boxes, self._to_hand_frame(part_poses, points))
        proximity = self._field.find_proximity(part_poses, points, max_distance)
        np.minimum.at(distances, proximity.point_indices, proximity.distances.astype(float))
        return distances

    def update_grasp(
        self, hand: EndEffectorState, part_poses: Pose, points: Array, padding: float
    ) -> None:
        """When the fingers come to rest on an object, attach the `points` connected to them.
        `padding` is the m around the fingers in which points may have been filtered out."""
        if not _CLOSED_MARGIN < hand.width < self._gripper.max_width - _OPEN_MARGIN:
            self._held_object = None
        elif self._held_object is None and abs(hand.width_rate) < _MAX_GRASP_RATE:
            finger_box = self._gripper.finger_box
            grasp_box = finger_box * (1, hand.width / np.ptp(finger_box[:, 1]), 1)
            local = np.r_[[grasp_box.mean(0)], self._to_hand_frame(part_poses, points)]
            distances = compute_box_distances(grasp_box[None], local)
            is_near = distances < _MAX_OBJECT_RADIUS
            local, is_seed = local[is_near], distances[is_near] < padding + _CLUSTER_DISTANCE / 2
            pairs = KDTree(local).query_pairs(_CLUSTER_DISTANCE, output_type="ndarray")
            graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(local),) * 2)
            labels = connected_components(graph, directed=False)[1]
            self._held_object = KDTree(local[np.isin(labels, labels[is_seed])])

    def is_held(self, part_poses: Pose, points: Array) -> Array:
        """[N] bool"""
        if self._held_object is None:
            return np.zeros(len(points), bool)
        return self.is_near_grasp(part_poses, points, _OBJECT_PADDING)

    def is_near_grasp(self, part_poses: Pose, points: Array, max_distance: float) -> Array:
        """[N] bool: within `max_distance` of the held object, or else of the fingers or tool."""
        local = self._to_hand_frame(part_poses, points)
        if (tree := self._held_object) is None:
            return compute_box_distances(self._boxes, local) < max_distance
        is_near = compute_box_distances(np.array([[tree.mins, tree.maxes]]), local) < max_distance
        is_near[is_near] = np.isfinite(tree.query(local[is_near], 1, 0, 2, max_distance)[0])
        return is_near

    def _to_hand_frame(self, part_poses: Pose, points: Array) -> Array:
        return transform_points(np.linalg.inv(part_poses[self._hand_part]), points)
