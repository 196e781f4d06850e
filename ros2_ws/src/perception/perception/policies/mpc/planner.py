"""The planner stage: computes an action chunk from tokens and a list of goals."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from perception.config.rig import Box
from perception.engines.network import Network
from perception.engines.runtime import Runtime
from perception.errors import PerceptionError
from perception.geometry import Array, Pose, make_pose
from perception.policies.checkpoint import Model
from perception.policies.hold import Hold, HoldReason
from perception.policies.mpc.actions import (
    FINGER_REST_SPEED,
    GRASPED_OBJECT_OFFSET,
    hand_to_action,
    is_gripper_holding,
)
from perception.policies.mpc.cem import CemBudget
from perception.policies.mpc.cost import CostWeights
from perception.policies.mpc.goal import (
    Goal,
    build_goal_from_frames,
    build_goal_from_tokens,
    get_goal_vision_pipeline,
)
from perception.policies.mpc.goal_monitor import GoalMonitor
from perception.policies.mpc.guide import Guide, load_guide
from perception.policies.mpc.model import WorldModel
from perception.policies.mpc.networks import build_cost_network, build_state_encoder_network
from perception.policies.mpc.state_encoder import StateEncoding, tokens_to_scene
from perception.policies.mpc.tracking import ObjectTracks
from perception.policies.mpc.trajectory_optimizer import TrajectoryOptimizer
from perception.policies.policy import GoalPolicy, PolicyContext
from perception.robots.franka import FRANKA_HAND
from perception.types import DEFAULT_STEP_SECONDS, SECOND, ActionChunk, EndEffectorState, Frame
from perception.vision.goal_verifier import GoalVerifier
from perception.vision.scene import Scene
from perception.vision.scene_comparison import SceneMismatch, SceneSnapshot
from perception.vision.tokens import Tokens

# About 30 plans a second. Each is warm-started from the last, so a small budget loses little.
_LIVE_BUDGET = CemBudget(iteration_count=2, timeout=0.008)
_TABLE_HEIGHT_TOLERANCE = 0.02  # m
_VERIFYING = Hold(HoldReason.VERIFYING)
_CHUNK_TIMES = DEFAULT_STEP_SECONDS * np.arange(1, 9)
# m/s and rad/s; the rig's `speed` limit also applies
_FREE_SPACE_SPEED, _CONTACT_SPEED, _YAW_SPEED = 0.3, 0.12, 1.0
_CONTACT_HEIGHT = 0.075  # m above the table, below which the hand may touch objects
# m within which an action's position counts as reached
_CONTACT_TOLERANCE, _FREE_SPACE_TOLERANCE = 0.007, 0.02
# m
_INTERACTION_RADIUS, _RELEASE_HEIGHT, _WORKSPACE_MARGIN, _MAX_OBJECT_HEIGHT = 0.09, 0.04, 0.02, 0.11
_POSITION_GAIN = 2.5  # 1/s; with a higher gain, the hand overshoots into the table
_MAX_PREDICTION_GAP_NS = SECOND  # between frames; over a longer gap, the hand's motion is unknown


class Planner(GoalPolicy[Goal]):
    model_class, is_slow = WorldModel, True

    def __init__(
        self,
        model: WorldModel,
        camera_count: int,
        runtime: Runtime,
        workspace: Box,
        budget: CemBudget = CemBudget(),  # noqa: B008 (it is frozen)
        guide: Guide | None = None,
        weights: CostWeights = CostWeights(),  # noqa: B008
    ) -> None:
        """The waypoints of `guide` join the initial samples. It never commands the arm itself."""
        if not model.config.has_depth:
            raise PerceptionError("This world model was trained without depth, so it cannot plan.")
        super().__init__(model, camera_count, runtime)
        self.engine = runtime.load(build_state_encoder_network(model, camera_count))
        self.optimizer = TrajectoryOptimizer(model, runtime, workspace, weights)
        self.budget, self.guide = budget, guide
        memory = model.config.memory
        self._max_gap_ns = round((memory.window - memory.step) * SECOND)
        self._model, self._network = model, model.network
        self._table_height = float(model.network.object_detector.table)
        self._verifier = GoalVerifier(self._table_height, workspace, model.config.tool)
        # of the current goal, once its verification has started
        self._goal_snapshot: SceneSnapshot | None = None
        self.reset()

    @classmethod
    def from_context(cls, model: Model[Any, Any], context: PolicyContext) -> Self:
        assert isinstance(model, WorldModel)
        rig, table_height = context.rig, float(model.network.object_detector.table)
        if context.is_live:
            if rig.table is not None and abs(rig.table - table_height) > _TABLE_HEIGHT_TOLERANCE:
                raise PerceptionError(
                    f"This model was trained with the table at {table_height:.2f} m, but the "
                    f"rig's `table` is {rig.table:.2f} m. Train a model for this height."
                )
            get_goal_vision_pipeline(model, 1)  # loading it later would stall the stages
        budget = _LIVE_BUDGET if context.is_live else CemBudget()
        guide = load_guide(model, context)
        return cls(model, context.camera_count, context.runtime, rig.workspace, budget, guide)

    @classmethod
    def build_networks(cls, model: WorldModel, camera_count: int) -> list[Network]:
        state_encoder = build_state_encoder_network(model, camera_count)
        return [state_encoder, build_cost_network(model, CostWeights())]

    def reset(self) -> None:
        """Restarts from the first goal, and clears all scene state."""
        super().reset()
        self._active_goals: tuple[Goal, ...] = ()
        self.goal_monitor: GoalMonitor | None = None
        self.goal_index = 0
        self._tracks = ObjectTracks.from_detections(np.empty((0, 9), "f4"))
        self._previous_state: tuple[int, Array] | None = None
        self._was_enabled = self.is_enabled
        self._verifier.clear_frames()
        self.optimizer.reset()
        self.optimizer.cem.generator.manual_seed(0)

    def get_status(self) -> tuple[str, dict[str, Any]]:
        if (monitor := self.goal_monitor) is None:
            return super().get_status()
        number = self.goal_index + 1
        return f"goal {number} of {len(self.goals)}", {
            "goal": number,
            "cost": round(monitor.cost, 4),
        }

    def encode_goal(self, source: Sequence[Frame] | Tokens) -> Goal:
        if isinstance(source, Tokens):
            return build_goal_from_tokens(self._model, source)
        return build_goal_from_frames(self._model, source)

    def set_goals(self, goals: Sequence[Goal]) -> None:
        for number, goal in enumerate(goals, start=1):
            hand = None if goal.hand is None else goal.hand[:3]
            if (
                hand is not None
                and np.abs(hand - hand.clip(*self.optimizer.bounds[:, :3])).max()
                > _WORKSPACE_MARGIN
            ):
                raise PerceptionError(
                    f"goal {number} shows the hand at {hand.astype(float).round(2).tolist()}, "
                    "outside the workspace or below the minimum height in the training data"
                )
        super().set_goals(goals)

    def predict_action_chunk(self, tokens: Tokens) -> ActionChunk | Hold:
        # A gap between frames invalidates the scene state, but must not restart an ended list.
        has_expired = (
            self._previous_state and tokens.stamp_ns - self._previous_state[0] > self._max_gap_ns
        )
        if has_expired and not (self.goal_monitor and self._has_ended(self.goal_monitor)):
            self.reset()
        hand, scene = hand_to_action(tokens.hand), tokens_to_scene(tokens)
        is_grasping = bool(is_gripper_holding(tokens.hand.width, tokens.hand.width_rate))
        encoding = StateEncoding(*self.engine(*scene))
        self._update_tracks(encoding, scene, hand, is_grasping, tokens.stamp_ns)
        if self.guide:
            self.guide(tokens)
        is_enabled = self.hold_latch.is_enabled  # constant during a frame
        if not is_enabled:
            self._verifier.clear_frames()
        self._verifier.add_frame(tokens)
        if isinstance(monitor := self._update_goal_monitor(), Hold):
            return monitor
        if not scene.usable.any():
            return Hold(HoldReason.NO_DEPTH)
        if not monitor.outcome:
            targets = monitor.compute_targets(self._tracks, scene, hand, is_grasping)
            objects, latent = self._tracks.positions, monitor.goal.latent
            problem = self.optimizer.build_problem(
                hand, is_grasping, objects, targets, latent, encoding.context
            )
            waypoints = (
                self.guide.get_remaining_waypoints(tokens) if self.guide else np.empty((0, 5))
            )
            action, has_plan = self._select_next_action(
                self.optimizer(problem, waypoints, self.budget), hand
            )
            if is_enabled:
                monitor.update_outcome(tokens.stamp_ns / SECOND, has_plan, hand)
        if monitor.outcome == _VERIFYING and is_enabled:
            monitor.outcome = self._verify_goal(monitor, hand, tokens.hand.width)
            return monitor.outcome or _VERIFYING  # also in the frame that starts an inspection
        if monitor.outcome:
            return monitor.outcome
        # an action ends only when the fingers stop
        if abs(tokens.hand.width_rate) > FINGER_REST_SPEED:
            action = hand.copy()
        if is_grasping and not self._can_release(hand):
            action[4] = 1
        return self._build_chunk(tokens.stamp_ns, hand, action)

    def _update_goal_monitor(self) -> GoalMonitor | Hold:
        """The current goal's monitor, or a hold if there is no goal or the list has ended."""
        if isinstance(requested_goals := self._requested_goals, Hold):
            self._active_goals, self.goal_monitor = (), None
            return requested_goals
        previous_monitor = self.goal_monitor
        if requested_goals is not self._active_goals:
            has_same_prefix = all(
                a is b for a, b in zip(requested_goals, self._active_goals, strict=False)
            )
            if not (has_same_prefix and len(requested_goals) > len(self._active_goals) > 0):
                self.goal_index, self.goal_monitor = 0, None
            elif (
                self.goal_monitor
                and not self.goal_monitor.is_reached
                and self._has_ended(self.goal_monitor)
            ):
                # the old list has ended
                self.goal_index, self.goal_monitor = len(self._active_goals), None
            self._active_goals = requested_goals
            self.hold_latch.reset()
        if (
            self.goal_monitor
            and self.goal_monitor.is_reached
            and self.goal_index + 1 < len(requested_goals)
        ):
            self.goal_index, self.goal_monitor = self.goal_index + 1, None
        self.goal_monitor = self.goal_monitor or GoalMonitor(requested_goals[self.goal_index])
        # An outcome is final: an operator who then reaches in to reset the scene expects no motion.
        is_active = not self._has_ended(self.goal_monitor)
        is_resumed = is_active and self.is_enabled and not self._was_enabled
        if self.goal_monitor is not previous_monitor:
            self.optimizer.reset()
        if self.goal_monitor is not previous_monitor or is_resumed:
            self.goal_monitor.resume()
            self._verifier.reset_votes()
            self._goal_snapshot = None
        self._was_enabled = self.is_enabled
        if is_active:
            return self.goal_monitor
        final_hold = self.hold_latch.latched_hold or self.goal_monitor.outcome
        assert final_hold is not None
        return final_hold

    def _has_ended(self, monitor: GoalMonitor) -> bool:
        return monitor.is_finished or self.is_latched

    def _update_tracks(
        self, encoding: StateEncoding, scene: Scene, hand: Array, is_grasping: bool, now_ns: int
    ) -> None:
        tracks = self._tracks
        is_near = np.linalg.norm(tracks.positions - hand[:3], axis=1) < _INTERACTION_RADIUS
        if (
            self._previous_state
            and 0 < now_ns - self._previous_state[0] < _MAX_PREDICTION_GAP_NS
            and is_near.any()
            and not is_grasping
        ):
            actions = np.tile([self._previous_state[1], hand], (is_near.sum(), 1, 1))
            objects = tracks.positions[is_near, None]
            object_attributes = np.concatenate(
                [objects[..., 2:] - self._table_height, 0 * objects[..., 2:]], axis=2
            )
            inputs = (
                torch.from_numpy(x).float()
                for x in (actions[:, :1], actions[:, 1:], objects, object_attributes)
            )
            displacements = np.zeros_like(tracks.positions)
            displacements[is_near] = (
                self._network.push_dynamics(*inputs).displacements[-1][:, 0].numpy()
            )
            tracks = tracks.apply_displacements(displacements)
        previous_hand = self._previous_state[1] if self._previous_state else hand
        if is_grasping:
            tracks.positions[tracks.get_in_hand_mask(previous_hand)] = (
                hand[:3] + GRASPED_OBJECT_OFFSET
            )
        detections = ObjectTracks.from_detections(encoding.objects.cpu().numpy())
        self._tracks = tracks.update_with_detections(
            detections, scene, self._table_height + _MAX_OBJECT_HEIGHT
        )
        self._previous_state = now_ns, hand

    def _verify_goal(self, monitor: GoalMonitor, hand: Array, width: float) -> Hold | None:
        """Returns the goal's outcome. The detector may have missed an object in either image."""
        if self._goal_snapshot is None:
            action = monitor.goal.hand
            goal_hand = (
                None
                if action is None
                else EndEffectorState(self._compute_poses(action[None])[0], width, 0)
            )
            self._goal_snapshot = self._verifier.build_snapshot(monitor.goal.clouds, goal_hand)
            return _VERIFYING
        is_decided, mismatch = self._verifier.verify_goal(self._goal_snapshot)
        if not is_decided:
            return _VERIFYING
        # Near the table, the detector cannot distinguish a grasped object from a pushed one.
        if (
            monitor.goal.has_grasped_object
            and hand[2] > self._table_height + _RELEASE_HEIGHT
            and not is_gripper_holding(width, 0.0)
        ):
            mismatch = SceneMismatch(hand[:3], is_observed=True)
        if mismatch is None:
            return Hold(HoldReason.REACHED)
        self._verifier.reset_votes()
        max_height = self.optimizer.bounds[1, 2]
        if not mismatch.is_observed and monitor.start_inspection(
            mismatch.position, hand, max_height
        ):
            return None
        x, y, _ = mismatch.position
        reason = HoldReason.SCENE_MISMATCH if mismatch.is_observed else HoldReason.UNCONFIRMED
        return Hold(reason, f"{reason.value} at x = {x:.2f}, y = {y:.2f}")

    def _compute_poses(self, actions: Array) -> Pose:
        """Converts [N, 4 or more] positions and yaws to poses with the recordings' tilt."""
        rotation = Rotation.from_euler("z", actions[:, 3:4]) * Rotation.from_matrix(
            self._network.tilt
        )
        return make_pose(actions[:, :3], rotation)

    def _select_next_action(self, action_sequence: Array, hand: Array) -> tuple[Array, bool]:
        """Returns the first action that is not yet complete, and whether there is one."""
        for action in action_sequence:
            distance = np.linalg.norm(action[:3] - hand[:3])
            is_reached = distance < (
                _CONTACT_TOLERANCE
                if action[2] < self._table_height + _CONTACT_HEIGHT
                else _FREE_SPACE_TOLERANCE
            )
            if not is_reached or (action[4] > 0.5) != hand[4]:
                return np.array([*action[:4], action[4] if is_reached else hand[4]]), True
            self.optimizer.cem.shift_elites()
        return np.array([*action_sequence[-1, :4], hand[4]]), False

    def _can_release(self, hand: Array) -> bool:
        """True only just above the table, or at object height where the goal has an object."""
        is_at_object_goal = (
            self.goal_monitor is not None
            and self.goal_monitor.goal.objects.get_in_hand_mask(hand).any()
        )
        return bool(
            hand[2]
            < self._table_height + (_MAX_OBJECT_HEIGHT if is_at_object_goal else _RELEASE_HEIGHT)
        )

    def _build_chunk(self, stamp_ns: int, hand: Array, action: Array) -> ActionChunk:
        displacement, depth_below_limit = (
            action[:4] - hand[:4],
            self.optimizer.bounds[0, 2] - hand[2],
        )
        if depth_below_limit > _CONTACT_TOLERANCE / 2:  # the fingers would drag on the table
            displacement = np.array([0, 0, depth_below_limit + _CONTACT_TOLERANCE, 0])
        is_low = (
            hand[2] < self._table_height + _CONTACT_HEIGHT
            and displacement[2] < _FREE_SPACE_TOLERANCE
        )
        speed = _CONTACT_SPEED if is_low else _FREE_SPACE_SPEED
        duration = max(
            np.linalg.norm(displacement[:3]) / speed,
            abs(displacement[3]) / _YAW_SPEED,
            1 / _POSITION_GAIN,
        )
        trajectory = hand[:4] + (_CHUNK_TIMES / duration).clip(max=1)[:, None] * displacement
        widths = np.full(len(_CHUNK_TIMES), 0.0 if action[4] > 0.5 else FRANKA_HAND.max_width)
        if (action[4] > 0.5) == hand[4]:
            # at this width, the safety supervisor keeps the gripper's state
            widths[:] = FRANKA_HAND.max_width / 2
        return ActionChunk(stamp_ns, _CHUNK_TIMES, self._compute_poses(trajectory), widths)
