"""Attention over the keypoints of every camera, in the current frame and in the memory bank.

B is the batch, F frames with the current one last, V cameras, K keyframes, and C = F·V·K.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.engines.precision import Float32Module
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.keypoints import DESCRIPTOR_WIDTH, KEYFRAME_COUNT, Keypoints
from perception.policies.modules.layers import (
    ABSENT,
    compute_age_features,
    compute_norm,
    compute_one_hot_argmax,
    make_mlp,
)
from perception.policies.modules.surfaces import compute_squared_distances
from perception.vision.scene import get_hand_positions, get_hand_rotations, unpack_hand

_HYSTERESIS = 0.6
_CLUSTER_RADIUS = 0.025  # m within which candidates are averaged


class FrameHistory(NamedTuple):
    keypoints: Tensor  # [B, F, V, K, fields]
    hands: Tensor  # [B, F, fields]
    finger_travel: Tensor  # [B, F], m between each frame and the current one
    ages: Tensor  # [B, F] seconds; a frame older than the bank's window is ignored


class FusionResult(NamedTuple):
    keypoints: Keypoints  # [B, K, ...]
    candidates: Keypoints  # [B, C, ...]
    logits: Tensor  # [B, K, C]


class KeypointFusion(nn.Module):
    """Any keyframe can attend to any other, since the next event later becomes the previous one."""

    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        width = config.fusion_width
        self._window, self._max_width = config.memory.window, config.max_width
        self.embed_frame = make_mlp(9, width, width)
        self.embed_candidate = Float32Module(nn.Linear(DESCRIPTOR_WIDTH + 4, width))
        self.embed_current = Float32Module(nn.Linear(DESCRIPTOR_WIDTH + 2, width))
        self.embed_agreement = Float32Module(nn.Linear(2, width, bias=False))
        self.pair_bias = nn.Parameter(0.5 * torch.randn(KEYFRAME_COUNT, 1, KEYFRAME_COUNT, width))
        self.identity_bias = nn.Parameter(torch.eye(KEYFRAME_COUNT)[:, None])
        self.to_logits = make_mlp(width, width, 1)
        self.to_log_scale = make_mlp(DESCRIPTOR_WIDTH + 4, width, 1)

    def forward(self, history: FrameHistory) -> FusionResult:
        batch_size, frame_count, view_count = history.keypoints.shape[:3]
        by_frame = Keypoints.unpack(history.keypoints.flatten(2, 3))
        packed = history.keypoints.flatten(1, 3)
        candidates, features = Keypoints.unpack(packed), by_frame.compute_features()
        hand_distance = compute_norm(
            by_frame.position - get_hand_positions(history.hands)[:, :, None]
        )
        occlusion = (-torch.cat([hand_distance / 0.04, hand_distance / 0.15], dim=3)).exp()
        x = self.embed_candidate(torch.cat([features, occlusion], dim=3))
        x = (x + self.embed_frame(self._describe_frames(history))[:, :, None]).flatten(1, 2)

        # Each keyframe is compared with the current frame's estimates of it.
        squares = compute_squared_distances(candidates.position, candidates.position).clamp(min=0)
        shape = (batch_size, view_count, KEYFRAME_COUNT, -1)
        to_current = squares[:, -view_count * KEYFRAME_COUNT :].reshape(shape).amin(1)
        agreement = 1 / (1 + torch.stack([to_current / 0.02**2, to_current / 0.08**2], dim=3))
        current = self.embed_current(features[:, -1].reshape(shape).mean(1))
        x = x[:, None] + current[:, :, None] + self.embed_agreement(agreement)
        x = (x.unflatten(2, (-1, KEYFRAME_COUNT)) + self.pair_bias).relu()
        logits = 4 * (self.to_logits(x)[..., 0] + self.identity_bias).flatten(2)
        is_expired = (history.ages > self._window).float()[:, None, :, None]
        logits = (logits.unflatten(2, (frame_count, -1)) - ABSENT * is_expired).flatten(2)

        # One mean-shift step from the best-supported candidate, so that modes are never averaged.
        weights, kernel = logits.softmax(2), (-squares / (2 * _CLUSTER_RADIUS**2)).exp()
        support = weights @ kernel * weights.pow(0.25)
        weights = weights * (compute_one_hot_argmax(support, 2) @ kernel)
        mass = weights.sum(2, keepdim=True)
        weights = weights / mass
        fused = Keypoints.unpack(weights @ packed)
        fused = fused._replace(
            y_axis=_average_axes(weights, candidates.y_axis, history.hands[:, -1])
        )
        concentration = weights.square().sum(2, keepdim=True)
        correction = self.to_log_scale(
            torch.cat([fused.compute_features(), mass, concentration], 2)
        )
        fused = fused._replace(log_scale=fused.log_scale + correction)
        return FusionResult(fused, candidates, logits)

    def _describe_frames(self, history: FrameHistory) -> Tensor:
        fingers = unpack_hand(history.hands.flatten(0, 1)).fingers / self._max_width
        fingers = torch.cat([2 * fingers[:, :1] - 1, (3 * fingers[:, 1:]).tanh()], dim=1)
        fingers = fingers.unflatten(0, history.ages.shape)
        travel = history.finger_travel[..., None] / self._max_width
        fields = [fingers, fingers[:, -1:].expand_as(fingers)]
        fields += [(8 * travel).tanh(), (2 * travel).tanh(), (travel / 2).tanh()]
        return torch.cat([*fields, compute_age_features(history.ages, self._window)], dim=2)


def _average_axes(weights: Tensor, y_axes: Tensor, hand: Tensor) -> Tensor:
    """A parallel gripper grasps alike with either sign of y. Where the candidates disagree on the
    sign, the one nearer to the hand's is kept."""
    reference = weights @ y_axes + _HYSTERESIS * get_hand_rotations(hand)[:, None, :, 1]
    return (weights * (8 * reference @ y_axes.mT).tanh()) @ y_axes
