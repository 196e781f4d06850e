"""Selects among the detections of all frames in the memory bank, and fuses those that agree.

B is a batch, K waypoints, and R detections of each, of which the last is the tracker's own track.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.policies.modules.layers import (
    ABSENT,
    TRAITS,
    compute_age_features,
    compute_norm,
    compute_one_hot_argmax,
    make_mlp,
    make_trait_encoder,
    rotate_about_z,
)
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.instruction_parser import EMBEDDING_SIZE, Steps
from perception.policies.waypoint.keypoint_detector import HARMONICS, KeypointDetection
from perception.vision.scene import unpack_hand

YAW_BINS = 180
LOW_CONFIDENCE = 0.7  # too low to start a track, or to reject a detection in favour of one

_ASSOCIATION_RADIUS = 0.015  # m within which detections are of the same object
_YAW_HYSTERESIS = 1.5  # half the log-odds that the hand's present yaw gains
_TRACK_BIAS, _REVISIT_PENALTY = 1.5, 10.0  # log-odds
_OVERTRAVEL = 0.007  # m added on a prismatic axis, since the action head releases early
_OVERRIDE_CONFIDENCE = 1.1  # a detection above this may replace any track
_OCCLUSION_LOG_WEIGHT = 5.0  # added to a track's log-weight as the fingers occlude it
_VISIBILITY_THRESHOLD = -1.0  # a logit; negative, as two identical objects split the probability


class DetectionScores(NamedTuple):
    """For each detection, [B, K, R, 1]."""

    match_logits: Tensor  # that it is the waypoint's
    precision: Tensor  # the log of its weight among those that agree
    agreement: Tensor  # [B, K, R, R], as logits
    claimed: Tensor  # from 0 to 1: an earlier step's track is at its position


class Waypoints(NamedTuple):
    """[B, K, fields]"""

    position: Tensor
    heading: Tensor  # the cosine and sine of the yaw
    is_visible: Tensor  # 1 or 0
    age: Tensor  # seconds since it was seen


class Tracker(nn.Module):
    harmonics: Tensor
    yaw_prior: Tensor

    def __init__(self, config: WaypointConfig) -> None:
        super().__init__()
        self.window = config.memory.window
        self.embed_step = make_trait_encoder(EMBEDDING_SIZE)
        self.embed = make_mlp(10 + TRAITS, 48, 32)
        self.score_head = make_mlp(32 + 16, config.hidden_sizes.tracker, 2)
        phases = make_yaw_bins()[None] * torch.arange(1, HARMONICS + 1)[:, None]
        self.register_buffer("harmonics", torch.cat([phases.cos(), phases.sin()]), persistent=False)
        # Masks yaws that are far from all demonstrated ones.
        self.register_buffer("yaw_prior", torch.full((YAW_BINS,), -ABSENT))

    def score_detections(
        self, detections: Tensor, ages: Tensor, embedding: Tensor, hand: Tensor
    ) -> DetectionScores:
        """Of detections [B, K, R, fields] with ages [B, K, R] in seconds."""
        position, confidence, log_uncertainty, _ = KeypointDetection.from_packed(detections)
        is_valid = ((confidence > 0) & (ages[..., None] <= self.window)).float()
        squared_distances = (position[:, :, :, None] - position[:, :, None]).square().sum(4)
        agreement = -squared_distances / (2 * _ASSOCIATION_RADIUS**2)
        affinity = agreement.exp()

        # An earlier step may have claimed one of two identical objects.
        claims = (position[:, :, :, None] - position[:, None, None, :, -1]).square().sum(4)
        claimed = (-claims / 0.03**2).exp() * is_valid[:, None, None, :, -1, 0]
        claimed = (claimed * torch.ones_like(claimed[0, :, 0]).tril(-1)[:, None]).amax(3, True)
        to_hand = compute_norm(position - unpack_hand(hand)[1][:, None, None])
        inputs = [
            2 * (confidence - 1),
            log_uncertainty,
            compute_age_features(ages, self.window),
            (-to_hand / 0.05).exp(),
            (-to_hand / 0.2).exp(),
            _make_track_mask(confidence),
            affinity[..., -1:] * is_valid[:, :, -1:],
            is_valid[:, :, -1:].expand_as(is_valid),
            claimed,
            self.embed_step(embedding)[:, :, None].expand(*ages.shape, -1),
        ]
        x = self.embed(torch.cat(inputs, dim=3))
        support = x[..., :8].clamp(max=8).exp() * is_valid
        context = torch.cat([affinity @ support, (1 - affinity) @ support], dim=3)
        scores = self.score_head(torch.cat([x, (context + 0.1).log()], dim=3)) - ABSENT * (
            1 - is_valid
        )
        return DetectionScores(scores[..., :1], scores[..., 1:], agreement, claimed)

    def forward(self, detections: Tensor, ages: Tensor, steps: Steps, hand: Tensor) -> Tensor:
        """The new tracks [B, K, fields + 1]: each a detection, all zero if unseen, and its age."""
        match_logits, precision, agreement, claimed = self.score_detections(
            detections, ages, steps.embedding, hand
        )
        position, confidence, *_ = KeypointDetection.from_packed(detections[:, :, -1:])
        has_track = (match_logits[:, :, -1:] > -ABSENT / 2) * (claimed[:, :, -1:] < 0.5).float()
        # While a track exists, reject past-frame and weak detections that disagree with its
        # position. Bias the selection towards the track, increasingly as the hand nears it.
        is_past = has_track * (ages[..., None] > 0)
        is_weak = detections[..., 3:4] < (has_track * confidence).clamp(
            LOW_CONFIDENCE, _OVERRIDE_CONFIDENCE
        )
        is_rejected = (is_past + is_weak > 0) & (agreement[..., -1:] < -1)
        proximity = (-compute_norm(position - unpack_hand(hand)[1][:, None, None]) / 0.05).exp()
        track_bias = (
            _TRACK_BIAS
            * (1 + 6 * proximity)
            * (confidence > LOW_CONFIDENCE)
            * agreement[..., -1:].exp()
        )
        match_logits = match_logits + has_track * track_bias - ABSENT * is_rejected
        precision = precision + _OCCLUSION_LOG_WEIGHT * proximity * _make_track_mask(precision)
        # A step without a gripper action prefers an unclaimed position.
        only_moves = (1 - steps.is_grasp - steps.is_release)[:, :, None]
        choice = compute_one_hot_argmax(match_logits - _REVISIT_PENALTY * claimed * only_moves, 2)
        # Average only near the selected detection, since the distribution is multimodal.
        chosen = (agreement @ choice).clamp(min=-ABSENT / 2)
        merged = ((precision + chosen).softmax(2) * detections).sum(2)
        # A track's age is that of the newest supporting detection.
        is_supporting = (chosen[..., 0] > -1) & (match_logits[..., 0] > _VISIBILITY_THRESHOLD)
        age = torch.where(is_supporting, ages, 2 * self.window).amin(2, keepdim=True)
        return torch.cat([merged, age], dim=2) * (match_logits.amax(2) > _VISIBILITY_THRESHOLD)

    def compute_waypoints(self, tracks: Tensor, steps: Steps, hand: Tensor) -> Waypoints:
        track, rotation = KeypointDetection.from_packed(tracks[..., :-1]), unpack_hand(hand)[0]
        # Among equally likely yaws, prefer the one nearest to the hand's current yaw.
        relative_rotation = rotation[:, None] @ steps.tilt.unflatten(2, (3, 3)).transpose(2, 3)
        current_heading = [
            relative_rotation[..., 0, 0] + relative_rotation[..., 1, 1],
            relative_rotation[..., 1, 0] - relative_rotation[..., 0, 1],
        ]
        proximity = (
            _YAW_HYSTERESIS * torch.stack(current_heading, dim=2) @ self.harmonics[::HARMONICS]
        )
        heading = (
            compute_one_hot_argmax(self.compute_yaw_logits(track.yaw) + proximity, 2)
            @ self.harmonics[::HARMONICS].T
        )
        # On a prismatic axis, use only the axial offset: lateral motion would jam the drawer.
        is_prismatic = compute_norm(steps.prismatic_axis) > 0.5
        heading = torch.where(is_prismatic, heading.roll(1, 1), heading)
        position = track.position + rotate_about_z(steps.offset, heading)
        start, axis = position.roll(1, 1), rotate_about_z(steps.prismatic_axis, heading)
        projected = start + axis * (((position - start) * axis).sum(2, keepdim=True) + _OVERTRAVEL)
        position = torch.where(
            is_prismatic & (track.confidence.roll(1, 1) > 0), projected, position
        )
        return Waypoints(position, heading, (track.confidence > 0).float(), tracks[..., -1:])

    def compute_yaw_logits(self, terms: Tensor) -> Tensor:
        return terms @ self.harmonics + self.yaw_prior


def _make_track_mask(values: Tensor) -> Tensor:
    """1 for the track among the detections [B, K, R, 1]."""
    return torch.cat([0 * values[:, :, 1:], 0 * values[:, :, :1] + 1], dim=2)


def make_yaw_bins() -> Tensor:
    return torch.arange(YAW_BINS) * (2 * math.pi / YAW_BINS) - math.pi
