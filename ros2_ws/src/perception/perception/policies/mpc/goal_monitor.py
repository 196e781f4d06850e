"""Monitors one goal: which objects are misplaced, and whether the cost is still decreasing."""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from perception.geometry import Array
from perception.policies.hold import Hold, HoldReason
from perception.policies.hold_latch import WAIT_TIMEOUT_NS
from perception.policies.mpc.cost import HAND_WEIGHT, STATIC_OBJECT_WEIGHT, TARGET_OBJECT_WEIGHT
from perception.policies.mpc.goal import Goal
from perception.policies.mpc.tracking import ObjectTracks, is_free_space, solve_assignment
from perception.types import SECOND
from perception.vision.scene import Scene

# m from its goal at which an object becomes a target; becomes one again; and stops being one
_MISPLACED_DISTANCE, _SLIP_DISTANCE, _PLACED_DISTANCE = 0.03, 0.02, 0.012
_ASSOCIATION_DISTANCE = 0.06  # m within which two detections match without free-space evidence
_HAND_TOLERANCE, _LOOSE_HAND_TOLERANCE = 0.006, 0.02  # m
# m of uncertainty that triggers a re-observation: at any time; and once all objects are placed
_MAX_UNCERTAINTY, _MAX_FINAL_UNCERTAINTY = 0.022, 0.012
_INSPECTION_LIFT = 0.16  # m by which the hand rises, so that it does not occlude the objects
# cost; seconds without that improvement; seconds without a plan
_MIN_IMPROVEMENT, _PROGRESS_TIMEOUT, _PLAN_TIMEOUT = 0.005, 12.0, 2.0
_MIN_MOTION = (0.01, 0.01, 0.01, 0.1, 0.5)  # per action field; less counts as stationary


class PlanningTargets(NamedTuple):
    hand: Array  # [5]
    hand_weight: float
    object_positions: Array  # [K, 3], a target for each track
    object_weights: Array  # [K]


class GoalMonitor:
    def __init__(self, goal: Goal) -> None:
        self.goal = goal
        self.cost = math.nan  # of the current scene
        self.outcome: Hold | None = None  # VERIFYING, and then a final reason
        self._needs_moving = np.zeros(len(goal.objects), bool)
        # for each goal object, the ID of its track once it has been a target, else -1
        self._target_track_ids = np.full(len(goal.objects), -1)
        self._irreducible_uncertainty = 0.0  # what remained after the last re-observation
        self._reobservation_action: Array | None = None
        self._inspection_action: Array | None = None
        self._has_inspected = False
        self._is_done = self._is_nearly_done = False
        self.resume()

    @property
    def is_finished(self) -> bool:
        return self.outcome is not None and self.outcome.reason.is_final

    @property
    def is_reached(self) -> bool:
        return self.outcome == Hold(HoldReason.REACHED)

    def resume(self) -> None:
        self.outcome, self._best_cost = None, math.inf
        self._improvement_time = self._plan_time = self._motion_time = math.nan
        self._rest_state = np.full(5, np.inf)

    def compute_targets(
        self, tracks: ObjectTracks, scene: Scene, hand: Array, is_grasping: bool
    ) -> PlanningTargets:
        goal, target_positions = self.goal, tracks.positions.copy()
        track_indices, goal_indices = self._match_objects(tracks, scene)
        is_grasped = is_grasping & tracks.get_in_hand_mask(hand)
        goal_positions, was_target = (
            goal.objects.positions[goal_indices],
            self._target_track_ids[goal_indices] >= 0,
        )
        distances = np.linalg.norm(target_positions[track_indices] - goal_positions, axis=1)
        noise = tracks.uncertainties[track_indices] + goal.objects.uncertainties[goal_indices]
        thresholds = np.where(was_target, _SLIP_DISTANCE, _MISPLACED_DISTANCE + noise)
        needs_moving = distances > np.where(
            self._needs_moving[goal_indices], _PLACED_DISTANCE, thresholds
        )
        # An object that the goal shows in the gripper moves with the hand.
        if is_grasping and goal.hand is not None:
            needs_moving &= ~goal.objects.get_in_hand_mask(goal.hand)[goal_indices]
        self._needs_moving[goal_indices] = needs_moving
        self._target_track_ids[goal_indices[needs_moving]] = tracks.track_ids[
            track_indices[needs_moving]
        ]
        weights = STATIC_OBJECT_WEIGHT * ~is_grasped
        target_positions[track_indices[needs_moving]], weights[track_indices[needs_moving]] = (
            goal_positions[needs_moving],
            TARGET_OBJECT_WEIGHT,
        )

        hand_target = hand if goal.hand is None else goal.hand
        hand_distance = float(np.linalg.norm(hand_target[:3] - hand[:3]))
        gripper_matches = abs(hand_target[4] - hand[4]) <= 0.9
        self.cost = (
            TARGET_OBJECT_WEIGHT * float(distances[needs_moving].sum())
            + HAND_WEIGHT * hand_distance
        )
        # A target object that has lost its track does not count as placed.
        is_consistent = self._needs_moving.sum() == needs_moving.sum() and gripper_matches
        self._is_done = is_consistent and not needs_moving.any() and hand_distance < _HAND_TOLERANCE
        self._is_nearly_done = (
            is_consistent
            and (distances[needs_moving] < _SLIP_DISTANCE).all()
            and hand_distance < _LOOSE_HAND_TOLERANCE
        )

        is_near_hand = (
            np.linalg.norm(tracks.positions - hand[:3], axis=1)
            < _INSPECTION_LIFT + _ASSOCIATION_DISTANCE
        )
        uncertainty = tracks.uncertainties[
            np.isin(tracks.track_ids, self._target_track_ids) & is_near_hand
        ].max(initial=0)
        if (
            self._inspection_action is not None
            and self._inspection_action[2] - hand[2] > _LOOSE_HAND_TOLERANCE
        ):
            self._is_done = self._is_nearly_done = False
            return PlanningTargets(
                self._inspection_action,
                HAND_WEIGHT,
                tracks.positions,
                STATIC_OBJECT_WEIGHT * ~is_grasped,
            )
        self._inspection_action = None
        if self._update_reobservation(uncertainty, not needs_moving.any(), hand):
            assert self._reobservation_action is not None
            self._is_done = self._is_nearly_done = False
            return PlanningTargets(
                self._reobservation_action,
                HAND_WEIGHT,
                tracks.positions,
                STATIC_OBJECT_WEIGHT * ~is_grasped,
            )
        return PlanningTargets(
            hand_target, HAND_WEIGHT * (goal.hand is not None), target_positions, weights
        )

    def start_inspection(self, position: Array, hand: Array, max_height: float) -> bool:
        """Raises the hand once, if it may occlude `position`. Returns whether it does so."""
        if (
            self._has_inspected
            or np.linalg.norm(position - hand[:3]) > _INSPECTION_LIFT + _ASSOCIATION_DISTANCE
        ):
            return False
        self._has_inspected, self._inspection_action = True, hand.copy()
        self._inspection_action[2] = min(hand[2] + _INSPECTION_LIFT, max_height)
        self.resume()
        return True

    def update_outcome(self, time: float, has_plan: bool, hand: Array) -> None:
        """Sets `outcome`. Call it only while the arm may move."""
        if not self.cost > self._best_cost - _MIN_IMPROVEMENT:
            self._best_cost, self._improvement_time = self.cost, time
        if has_plan or math.isnan(self._plan_time):
            self._plan_time = time
        if (np.abs(hand - self._rest_state) > _MIN_MOTION).any():
            self._rest_state, self._motion_time = hand, time
        is_stalled = time - self._motion_time > WAIT_TIMEOUT_NS / SECOND
        if self._is_done:
            self.outcome = Hold(HoldReason.VERIFYING)
        elif (
            is_stalled
            or time - self._improvement_time > _PROGRESS_TIMEOUT
            or time - self._plan_time > _PLAN_TIMEOUT
        ):
            self.outcome = Hold(HoldReason.VERIFYING if self._is_nearly_done else HoldReason.STUCK)

    def _match_objects(self, tracks: ObjectTracks, scene: Scene) -> tuple[Array, Array]:
        """Returns the indices of matching tracks and goal objects.

        An object in only one image is unmatched. Two similar objects, each occluded in one image,
        are not matched as one that has moved.
        """
        goal_objects = self.goal.objects
        distances = cdist(tracks.positions, goal_objects.positions)
        appearance_distances = tracks.compute_appearance_distances(goal_objects)
        is_assigned = tracks.track_ids[:, None] == self._target_track_ids
        is_vacated, is_new_in_goal = (
            distances.min(axis, initial=1) > _MISPLACED_DISTANCE for axis in (1, 0)
        )
        is_vacated[is_vacated] = is_free_space(self.goal.scene, tracks.positions[is_vacated])
        is_new_in_goal[is_new_in_goal] = is_free_space(
            scene, goal_objects.positions[is_new_in_goal]
        )
        appearance_limits = np.where(
            distances < _ASSOCIATION_DISTANCE, np.where(distances < _MISPLACED_DISTANCE, 3, 1), 0
        )
        appearance_limits = np.maximum(appearance_limits, is_vacated[:, None] * 1 + is_new_in_goal)
        height_costs = (
            np.abs(tracks.positions[:, None, 2] - goal_objects.positions[:, 2]).clip(max=0.02)
            / 0.02
        )
        cost = appearance_distances.clip(max=2) + height_costs + distances + (3 - appearance_limits)
        return solve_assignment(
            cost - 9 * is_assigned, is_assigned | (appearance_distances < appearance_limits)
        )

    def _update_reobservation(
        self, uncertainty: float, are_objects_placed: bool, hand: Array
    ) -> bool:
        """Returns whether the hand must rise so that the cameras can observe a target again.

        An object's uncertainty grows while it is pushed under occlusion.
        """
        self._irreducible_uncertainty = min(self._irreducible_uncertainty, uncertainty)
        limit = (
            _MAX_FINAL_UNCERTAINTY
            if are_objects_placed or self._reobservation_action is not None
            else _MAX_UNCERTAINTY
        )
        if uncertainty < max(limit, self._irreducible_uncertainty + _MIN_IMPROVEMENT):
            self._reobservation_action = None
        elif self._reobservation_action is None:
            self._reobservation_action = hand + np.array([0, 0, _INSPECTION_LIFT, 0, 0], "f4")
        # the lift did not help, so do not repeat it
        elif self._reobservation_action[2] - hand[2] < _LOOSE_HAND_TOLERANCE:
            self._reobservation_action, self._irreducible_uncertainty = None, uncertainty
        return self._reobservation_action is not None
