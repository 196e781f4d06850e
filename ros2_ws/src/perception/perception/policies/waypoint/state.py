"""The policy's recurrent state. Past frames are never encoded again.

V is cameras, K waypoints, C candidates, and M the bank's past frames.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from perception.policies.modules.layers import compute_norm
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.instruction_parser import Steps
from perception.policies.waypoint.keypoint_detector import CANDIDATES, DETECTION_FIELDS
from perception.policies.waypoint.memory_attention import SUMMARY_SHAPE
from perception.policies.waypoint.tracker import LOW_CONFIDENCE

_OBJECT_RADIUS = 0.035  # m around an object's centre that excludes other objects


class PolicyState(NamedTuple):
    """All zeros is the empty state."""

    summaries: Tensor  # [M + 1, V, ...]
    detections: Tensor  # [M + 1, V, K, C, fields]
    tracks: Tensor  # [K, fields + 1]: a detection and its age
    progress: Tensor  # [1], one more than the index of the active step

    @classmethod
    def create_empty(
        cls, config: WaypointConfig, camera_count: int, device: torch.device
    ) -> "PolicyState":
        frames = (config.memory.past_frames + 1, camera_count)
        detections = (*frames, config.waypoints, CANDIDATES, DETECTION_FIELDS)
        shapes = (
            (*frames, *SUMMARY_SHAPE),
            detections,
            (config.waypoints, DETECTION_FIELDS + 1),
            (1,),
        )
        return cls(*(torch.zeros(shape, device=device) for shape in shapes))

    def select_frames(self, match: Tensor) -> "PolicyState":
        """Keeps the frames that are still in the bank. `match` [M, M + 1] maps these to its."""
        summaries, detections = ((match @ x.flatten(1)).unflatten(1, x.shape[1:]) for x in self[:2])
        return self._replace(summaries=summaries, detections=detections)

    def drop_tracks(self, is_removed: Tensor) -> "PolicyState":
        """Removes the tracks in the mask [K, 1], and their associated detections."""
        is_associated = (
            compute_norm(self.detections[..., :3] - self.tracks[:, None, :3]) < _OBJECT_RADIUS
        )
        detections = self.detections * (1 - is_removed[:, None] * is_associated)
        return self._replace(detections=detections, tracks=self.tracks * (1 - is_removed))

    def mask_claimed_detections(self, detections: Tensor, steps: Steps, is_done: Tensor) -> Tensor:
        """Stops a completed grasp's track from matching another step's identical object."""
        positions, is_grasp = self.tracks[:, :3], steps.is_grasp[0]
        near = (
            compute_norm(detections[..., None, :3] - positions)[..., 0] < _OBJECT_RADIUS
        ).float()
        identity = torch.eye(len(positions), device=positions.device)[:, None]
        is_claimed = (near * is_grasp[:, 0] * (1 - 2 * identity)).sum(-1, keepdim=True) > 0
        return detections * (1 - (is_grasp * is_done)[:, None] * is_claimed)

    def update_held_object(self, steps: Steps, is_held: Tensor, is_lost: Tensor) -> "PolicyState":
        """Removes stale detections of the grasped object. A dropped one gets a low-confidence track
        at the hand: the action head then retreats and opens, which uncovers it."""
        detections, tracks = self.detections, self.tracks
        held_position = (is_held * tracks[:, :3]).sum(0)
        is_graspable = steps.is_grasp[0] * is_held.sum(0)
        is_removed = is_graspable[:, None] * (
            compute_norm(detections[..., :3] - held_position) < _OBJECT_RADIUS
        )
        is_duplicate = (
            is_graspable
            * (compute_norm(tracks[:, :3] - held_position) < _OBJECT_RADIUS)
            * (1 - is_held)
        )
        weakened_tracks = torch.cat(
            [tracks[:, :3], 0 * is_held + LOW_CONFIDENCE, tracks[:, 4:]], dim=1
        )
        return self._replace(
            detections=detections * (1 - is_removed) * (1 - is_held[:, None]),
            tracks=torch.where(is_lost > 0, weakened_tracks, tracks * (1 - is_duplicate)),
        )
