"""Whether the measured scene matches a goal image, from depth and colour alone.

No detector is involved, so an object counts whatever its shape, and any planner can use this.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from perception.config.rig import Box
from perception.geometry import Array, Pose, transform_points
from perception.robots.gripper_model import GripperModel
from perception.types import EndEffectorState
from perception.vision.point_clouds import PointCloud
from perception.vision.scene_view import SceneView

_CLUSTER_RADIUS, _OBJECT_RADIUS = 0.02, 0.06  # m
_MIN_VISIBLE_FRACTION = 0.6  # of an object, for a frame to prove it absent
# m² of a cluster, below which it is noise: raised; flat; and raised in a single past frame.
_MIN_RAISED_AREA, _MIN_FLAT_AREA, _MIN_PAST_AREA = 0.8e-4, 5e-4, 4e-4
_FLAT_AREA_PER_POINT = 1e-4  # m², to which the goal's flat points are subsampled
# A matched point confirms hidden points of its colour within twice the position tolerance.
_SAME_OBJECT_TOLERANCE = np.array([2, 2, 2, 0.4, 0.4, 0.4])
_MIN_COVERAGE = 0.6  # of the table that the goal shows
_CONTACT_RADIUS = 0.08  # m from the fingertips, within which the hand may have moved an object
_ARM_RADIUS, _MIN_ARM_HEIGHT = 0.2, 0.12  # m around the line from base to hand; above the table
_SHOULDER_HEIGHT = 0.25  # m; no link is below both this and the fingertips
_ELBOW_RADIUS = 0.4  # m, which replaces `_ARM_RADIUS` above the shoulder
_WRIST_LENGTH = 0.1966  # m behind the flange, masked with the gripper's body
_MAX_WRIST_HEIGHT = 0.24  # m above the table, if the fingers are below `_MIN_ARM_HEIGHT`


class SceneMismatch(NamedTuple):
    position: Array  # [3]
    is_observed: bool  # False if no camera has measured that position


class _MaskedView(NamedTuple):
    view: SceneView
    is_arm: Array

    @property
    def is_scene(self) -> Array:
        return np.asarray(self.view.is_in_workspace & ~self.is_arm)


class SceneSnapshot:
    """The cameras' points at one time, indexed for `find_mismatch`."""

    def __init__(
        self,
        clouds: Sequence[PointCloud],
        hand: EndEffectorState | None,
        table_height: float,
        workspace: Box,
        gripper: GripperModel,
    ) -> None:
        """`hand` is at the point between the fingertips, or None if a goal does not show it."""
        self.hand, self.gripper = hand, gripper
        views = [SceneView(c, table_height, workspace) for c in clouds if len(c.points) > 1]
        self.views = [_MaskedView(view, _is_on_arm(view, hand, gripper)) for view in views]


def find_mismatch(
    goal: SceneSnapshot, snapshots: Sequence[SceneSnapshot], hand_path: Array
) -> SceneMismatch | None:
    """Returns None only if the cameras confirm the goal's scene inside the workspace.

    Args:
        snapshots: The current one, then earlier ones by increasing age. The newest one that
            measures a position decides about it, so the arm may hide an object at the end.
        hand_path: [N, 3] positions that the hand has visited since the oldest snapshot.
    """
    hand = snapshots[0].hand
    assert hand is not None
    expected, measured = goal.views, [snapshot.views for snapshot in snapshots]
    mismatches = [
        *(_find_extra_object(expected, measured, age, hand_path) for age in range(len(measured))),
        *(_find_missing_object(masked, measured, hand, goal.gripper) for masked in expected),
    ]
    return max(filter(None, mismatches), key=lambda found: found.is_observed, default=None)


def _find_extra_object(
    expected: list[_MaskedView], measured: list[list[_MaskedView]], age: int, hand_path: Array
) -> SceneMismatch | None:
    """Finds what the snapshot at index `age` measures where the goal shows something else."""
    for masked in measured[age]:
        view = masked.view
        indices = np.flatnonzero(masked.is_scene & (view.is_raised | (age == 0)))
        is_matched, is_visible = _match_points(view, indices, expected)
        indices = indices[is_visible & ~is_matched]
        if age:
            indices = indices[KDTree(hand_path).query(view.points[indices])[0] > _CONTACT_RADIUS]
            for newer in (newer for views in measured[:age] for newer in views if len(indices)):
                indices = indices[~newer.view.find_visible(view.points[indices], newer.is_arm)]
        position = _find_cluster(view, indices, _MIN_PAST_AREA if age else _MIN_RAISED_AREA)
        if position is not None:
            return SceneMismatch(position, True)
    return None


def _find_missing_object(
    expected: _MaskedView,
    measured: list[list[_MaskedView]],
    hand: EndEffectorState,
    gripper: GripperModel,
) -> SceneMismatch | None:
    """Finds what one view of the goal shows and the cameras contradict, or have not measured."""
    view = expected.view
    stride = max(round(_FLAT_AREA_PER_POINT / np.median(view.areas)), 1)
    flat = np.flatnonzero(expected.is_scene & ~view.is_raised)[::stride]
    raised = np.flatnonzero(expected.is_scene & view.is_raised)
    hidden, confirmed = np.r_[raised, flat], raised[:0]
    for age, views in enumerate(measured):
        is_matched, is_visible = _match_points(view, hidden, views)
        is_raised = view.is_raised[hidden]
        is_unmatched = is_raised & ~is_matched
        is_visible[is_unmatched] = _drop_edges(
            view.points[hidden[is_unmatched]], is_visible[is_unmatched]
        )
        missing = hidden[is_visible & ~is_matched]
        position = _find_cluster(view, missing, _MIN_RAISED_AREA, stride)
        if position is not None:
            return SceneMismatch(position, age == 0)
        confirmed = np.r_[confirmed, hidden[is_matched & is_raised]]
        hidden = hidden[~is_visible & ~(is_matched & is_raised)]
        objects = hidden[view.is_raised[hidden]]
        tree = KDTree(view.compute_descriptors(confirmed, view) / _SAME_OBJECT_TOLERANCE)
        is_confirmed = (
            tree.query(view.compute_descriptors(objects, view) / _SAME_OBJECT_TOLERANCE)[0] < 1
        )
        if gripper.is_holding(hand.width):  # the fingers themselves confirm their load
            is_confirmed |= _is_in_grasp(view.points[objects], hand.pose, gripper)
        hidden = np.setdiff1d(hidden, objects[is_confirmed], assume_unique=True)

    is_raised = view.is_raised[hidden]
    position = _find_cluster(view, hidden[is_raised], _MIN_RAISED_AREA)
    hidden_table = hidden[~is_raised]
    if position is None and view.areas[hidden_table].sum() > (1 - _MIN_COVERAGE) * (
        view.areas[flat].sum()
    ):
        position = np.median(view.points[hidden_table], axis=0)
    return None if position is None else SceneMismatch(position, False)


def _drop_edges(points: Array, is_visible: Array) -> Array:
    """Returns `is_visible` without the edges of objects that are largely hidden.

    Such an object may be within the tolerance, although the rays pass one of its goal's edges.
    """
    total_count, visible_count = (
        KDTree(subset).query_ball_point(points[is_visible], _OBJECT_RADIUS, return_length=True)
        for subset in (points, points[is_visible])
    )
    result = is_visible.copy()
    result[is_visible] = visible_count >= _MIN_VISIBLE_FRACTION * total_count
    return result


def _match_points(
    source: SceneView, indices: Array, targets: list[_MaskedView]
) -> tuple[Array, Array]:
    """Returns whether any of `targets` matches each point, and whether any could have."""
    is_matched, is_visible = np.zeros((2, len(indices)), bool)
    for target in targets:
        is_matched |= target.view.find_matches(source, indices)
        is_visible |= target.view.find_visible(source.points[indices], target.is_arm)
    return is_matched, is_visible


def _find_cluster(
    view: SceneView, indices: Array, min_raised_area: float, flat_stride: int = 1
) -> Array | None:
    """Returns a position around which the points at `indices` are too many to be noise."""
    points = view.points[indices]
    scale = np.where(view.is_raised[indices], 1 / min_raised_area, flat_stride / _MIN_FLAT_AREA)
    counts = KDTree(points).query_ball_point(points, _CLUSTER_RADIUS, return_length=True)
    scores = counts * view.areas[indices] * scale
    return points[scores.argmax()] if scores.max(initial=0) >= 1 else None


def _is_on_arm(view: SceneView, hand: EndEffectorState | None, gripper: GripperModel) -> Array:
    """A goal has no joint states, so the links are masked wherever they could be."""
    horizontal, is_high = view.points[:, :2], view.heights > _MIN_ARM_HEIGHT
    is_base = np.linalg.norm(horizontal, axis=1) < _ARM_RADIUS
    if hand is None:
        # A hand that the caller has not located may still hang below the lowest link.
        is_wrist = is_high & view.is_in_workspace & (view.heights < _MAX_WRIST_HEIGHT)
        distances, _ = KDTree(horizontal[is_wrist]).query(horizontal, distance_upper_bound=0.1)
        is_hand = view.find_achromatic(view.is_raised & np.isfinite(distances))
        return np.asarray(is_base | is_high | is_hand)
    end = hand.pose[:2, 3]
    fraction = (horizontal @ end / max(float(end @ end), 1e-6)).clip(0, 1)
    radius = np.where(view.points[:, 2] > _SHOULDER_HEIGHT, _ELBOW_RADIUS, _ARM_RADIUS)
    is_link = is_high & (np.linalg.norm(horizontal - fraction[:, None] * end, axis=1) < radius)
    is_link &= view.points[:, 2] > min(hand.pose[2, 3], _SHOULDER_HEIGHT)
    is_link &= ~_is_in_grasp(view.points, hand.pose, gripper)
    # The gripper's dimensions, with margins of about 1 cm for the error of `hand`.
    x, y, z = transform_points(np.linalg.inv(hand.pose), view.points).T
    palm_z, half_thickness = -gripper.finger_length, gripper.finger_thickness / 2
    is_body = (z < palm_z + 0.0094) & (z > -gripper.tcp_offset - _WRIST_LENGTH)
    is_body &= np.hypot(x, y) < gripper.body_radius + 0.025
    outward = np.abs(y) - hand.width / 2 - half_thickness  # from the middle of a finger
    is_finger = np.abs(x) < gripper.finger_breadth / 2 + 0.008
    is_finger &= (outward > -half_thickness - 0.008) & (outward < half_thickness + 0.011)
    is_finger &= (z < gripper.fingertip_overhang + 0.009) & (z > palm_z - 0.0126)
    # The fingers are black and white, so a saturated point within that margin is on a load.
    is_finger = view.find_achromatic(is_finger)
    return np.asarray(is_base | is_link | ((is_body | is_finger) & view.is_raised))


def _is_in_grasp(points: Array, hand_pose: Pose, gripper: GripperModel) -> Array:
    distances = np.linalg.norm(points - hand_pose[:3, 3], axis=1)
    return np.asarray(distances < gripper.max_width / 2 + 0.015)
