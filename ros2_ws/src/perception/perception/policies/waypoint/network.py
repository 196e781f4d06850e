"""The whole policy as one network, so that a frame costs one engine call.

V is cameras, K waypoints, and M the bank's past frames.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.policies.modules.layers import compute_norm
from perception.policies.modules.surfaces import is_vacant, mask_hand_points
from perception.policies.waypoint.action_head import ActionHead
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.instruction_parser import STEP_FIELDS, InstructionParser, Steps
from perception.policies.waypoint.keypoint_detector import KeypointDetector
from perception.policies.waypoint.memory_attention import MemoryAttention
from perception.policies.waypoint.state import PolicyState
from perception.policies.waypoint.subgoal_classifier import (
    SubgoalClassifier,
    expand_to_steps,
    select_active_step,
)
from perception.policies.waypoint.tracker import Tracker, Waypoints
from perception.vision.scene import HAND_FIELDS, Scene, compute_patch_summaries, unpack_hand

_OCCLUSION_RADIUS = 0.09  # m from a release position, beyond which the hand occludes little


class Flags(NamedTuple):
    is_target_found: bool
    is_finished: bool
    is_carrying: bool


class PolicyOutputs(NamedTuple):
    # [H, 10]: translation, rotation vector and gripper logit, then the `Flags` in every row.
    # They are one tensor so that a frame needs one device-to-host copy.
    actions: Tensor
    heatmap: Tensor  # [V, N·G], of the active waypoint
    state: PolicyState

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> "PolicyOutputs":
        return cls(tensors[0], tensors[1], PolicyState(*tensors[2:]))


class PolicyNetwork(nn.Module):
    example_steps: Tensor

    def __init__(self, config: WaypointConfig) -> None:
        super().__init__()
        self.window = config.memory.window
        self.instruction_parser = InstructionParser(config)
        self.memory_attention = MemoryAttention(config)
        self.keypoint_detector = KeypointDetector(config)
        self.tracker = Tracker(config)
        self.subgoal_classifier = SubgoalClassifier(config.hidden_sizes.subgoal_classifier)
        self.action_head = ActionHead(config)
        # The steps of the configuration's example, which then needs no sentence encoder.
        self.register_buffer("example_steps", torch.zeros(config.waypoints + 2, STEP_FIELDS))

    def forward(
        self,
        features: Tensor,
        points: Tensor,
        valid: Tensor,
        colors: Tensor,
        state: Tensor,
        packed_steps: Tensor,
        target_colors: Tensor,
        ages: Tensor,
        elapsed: Tensor,
        frame_match: Tensor,
        *memory: Tensor,
    ) -> tuple[Tensor, ...]:
        """
        Args:
            state: The hand's fields, then each camera's `Scene.viewpoint`.
            target_colors: [K, 3], from `compute_target_colors`.
            ages: [M] seconds since each of the bank's past frames.
            elapsed: [1] seconds since `memory` was computed.
            frame_match: [M, M + 1], 1 where one of the bank's frames is one of `memory`'s.
            memory: `PolicyState`, as of the last step.

        Returns:
            The tensors that `PolicyOutputs.from_tensors` names.
        """
        view_count = len(features)
        hand, viewpoints = state[None, :HAND_FIELDS], state[HAND_FIELDS:].view(view_count, -1)
        steps = Steps.from_packed(packed_steps[None])
        waypoint_steps = Steps.from_packed(packed_steps[None, :-2])  # without the last two steps

        # A frame that was dropped between processes matches nothing.
        state_ages = torch.where(frame_match.amax(1) > 0, ages, 2 * self.window)
        past = PolicyState(*memory).select_frames(frame_match)

        summary_ages = state_ages[:, None].expand(-1, view_count).flatten()
        memory_embedding = self.memory_attention(
            past.summaries.flatten(0, 1)[None], summary_ages[None]
        )
        embedding = self.memory_attention.complete_embedding(
            waypoint_steps.embedding, memory_embedding
        )
        usable = mask_hand_points(points, valid, hand.expand(view_count, -1))
        scene = Scene(features, points, usable, colors, viewpoints)
        logits, newest = self.keypoint_detector(
            scene, embedding.expand(view_count, -1, -1), target_colors
        )

        # A grasped object's track follows the hand. Tracks of completed steps, and of an object
        # that is being grasped, are frozen.
        previous_step = past.progress[None] - 1
        slots = torch.arange(len(past.tracks), device=previous_step.device)[None, :, None]
        is_done = (slots < previous_step).float()
        is_held = _find_held_step(waypoint_steps, is_done)
        is_frozen = (1 - waypoint_steps.is_grasp) * is_done + is_held
        is_frozen = is_frozen + waypoint_steps.is_grasp * (
            slots == previous_step
        ) * _is_closing_on_track(past.tracks, hand)
        # Other tracks are removed if a camera observes free space at their position.
        is_removed = is_vacant(past.tracks[:, :3], points, valid, viewpoints[:, :3])
        past = past.drop_tracks(is_removed * (1 - is_frozen[0]))
        detections = past.mask_claimed_detections(
            torch.cat([past.detections, newest[None]]), waypoint_steps, is_done[0]
        )
        previous_tracks = past.tracks[None]
        tracks = self._update_tracks(
            detections, state_ages, previous_tracks, elapsed, waypoint_steps, hand
        )
        frozen_tracks = torch.cat(
            [
                previous_tracks[..., :3],
                previous_tracks[..., 3:4].clamp(min=1),
                previous_tracks[..., 4:-1],
                0 * is_done,
            ],
            2,
        )
        tracks = torch.where(is_frozen > 0, frozen_tracks, tracks)
        waypoints = self.tracker.compute_waypoints(tracks, waypoint_steps, hand)
        carried = is_held * (unpack_hand(hand)[1][:, None] - waypoints.position)
        waypoints = waypoints._replace(position=waypoints.position + carried)
        tracks = torch.cat([tracks[..., :3] + carried, tracks[..., 3:]], dim=2)

        goals = expand_to_steps(waypoints, steps)
        active = select_active_step(
            self.subgoal_classifier(steps, goals, previous_step, hand), steps
        )
        executed_step, target_step = _select_control_steps(active, steps, goals, hand)
        goal, heading, is_visible, _ = ((target_step * x).sum(1) for x in goals)
        step = Steps.from_packed((executed_step * packed_steps).sum(1))
        step = step._replace(tilt=(target_step * steps.tilt).sum(1))
        actions = self.action_head(step, goal, heading, hand)[0]

        has_later_release = (active.cumsum(1) * steps.is_release).amax(1)
        is_carrying = (active * steps.role[..., 2:3]).sum(1) * has_later_release
        flags = torch.cat([is_visible, 1 - step.role[:, :1], is_carrying], dim=1)
        heatmap = (active[:, :-2] * (logits - _compute_log_sum_exp(logits)).exp()).sum(1)
        summaries = torch.cat(
            [
                past.summaries,
                self.memory_attention.summarize_view(
                    compute_patch_summaries(points, valid, colors)
                )[None],
            ]
        )
        progress = active[0, :, 0] * torch.arange(
            1, len(packed_steps) + 1, device=previous_step.device
        )
        policy_state = PolicyState(summaries, detections, tracks[0], progress.sum(0, keepdim=True))
        return (
            torch.cat([actions, flags.expand(len(actions), -1)], dim=1),
            self.keypoint_detector.to_patch_order(heatmap),
            *policy_state.update_held_object(
                waypoint_steps, is_held[0], is_lost=(is_held * active[:, :-2])[0]
            ),
        )

    def _update_tracks(
        self,
        detections: Tensor,
        state_ages: Tensor,
        previous_tracks: Tensor,
        elapsed: Tensor,
        steps: Steps,
        hand: Tensor,
    ) -> Tensor:
        by_waypoint = detections.permute(2, 0, 1, 3, 4)
        ages = torch.cat([state_ages, 0 * elapsed])[:, None, None].expand(by_waypoint.shape[:-1])
        candidates = torch.cat(
            [by_waypoint.flatten(1, 3)[None], previous_tracks[:, :, None, :-1]], dim=2
        )
        track_ages = previous_tracks[..., -1:] + elapsed.clamp(0.0, 2 * self.window)
        ages = torch.cat([ages.flatten(1)[None], track_ages], dim=2)
        tracks: Tensor = self.tracker(candidates, ages, steps, hand)
        return tracks


def _select_control_steps(
    active: Tensor, steps: Steps, goals: Waypoints, hand: Tensor
) -> tuple[Tensor, Tensor]:
    """The step to execute and the step that gives its waypoint. The hand retreats from the last
    waypoint at the end, and after a release where the arm may occlude the next."""
    previous, is_retreat = active.roll(-1, 1), steps.role[..., 1:2]
    is_near = compute_norm(goals.position - unpack_hand(hand)[1][:, None]) < _OCCLUSION_RADIUS
    has_released = (previous * steps.is_release * is_near).sum(1)
    retreats = (
        has_released * (1 - (active * goals.is_visible).sum(1)) + (active * is_retreat).sum(1) > 0
    )
    return torch.where(retreats, is_retreat, active), torch.where(retreats, previous, active)


def _is_closing_on_track(tracks: Tensor, hand: Tensor) -> Tensor:
    """[K, 1]: the fingers are closing around the track, so detections there are unreliable."""
    _, position, fingers = unpack_hand(hand)
    is_closing = (fingers[:, :1] > 0.004) & (fingers[:, :1] < 0.078) & (fingers[:, 1:] < 0.02)
    return (is_closing & (compute_norm(tracks[:, :3] - position) < 0.04)).float()


def _find_held_step(steps: Steps, done: Tensor) -> Tensor:
    """[1, K, 1]: the completed grasp step, if no release follows it."""
    releases = (done * steps.is_release).cumsum(1)
    return steps.is_grasp * done * (releases == releases[:, -1:])


def _compute_log_sum_exp(logits: Tensor) -> Tensor:
    return torch.cat([logits, 0 * logits[..., :1]], dim=-1).logsumexp(-1, keepdim=True)
