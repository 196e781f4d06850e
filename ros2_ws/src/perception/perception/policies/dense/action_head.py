"""Predicts an action chunk from the keypoints, the hand and its trail.

B is the batch, K keyframes, T trail lags, and H steps in a chunk.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.engines.precision import Float32Module
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.keypoints import (
    DESCRIPTOR_WIDTH,
    KEYFRAME_COUNT,
    LOCAL_COUNT,
    LOCAL_FIELDS,
    Keypoints,
    LocalPoints,
    saturate_vectors,
)
from perception.policies.modules.layers import compute_norm, make_mlp
from perception.vision.scene import unpack_hand

_TRANSLATION_SCALE, _ROTATION_SCALE = 0.05, 0.3  # m and rad
_DROPOUT = 0.15
_KEYPOINT_FIELDS = 22 + DESCRIPTOR_WIDTH + 2
_HAND_FIELDS, _TRAIL_FIELDS = 15, 7
_STEP_SIZES = (3, 3, 1, KEYFRAME_COUNT, KEYFRAME_COUNT, KEYFRAME_COUNT)


class Actions(NamedTuple):
    """Displacements from the hand's pose, along the base frame's axes."""

    translations: Tensor  # [B, H, 3]
    rotations: Tensor  # [B, H, 3] rotation vectors
    width_logits: Tensor  # [B, H, 1]; the sigmoid is the fraction of `max_width`
    done_logit: Tensor  # [B, 1]


class ActionHead(nn.Module):
    """Each step is a learned mixture of servo terms towards the keypoints, plus a residual."""

    lags: Tensor

    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        width, lag_count = config.action_width, len(config.trail_lags)
        self._max_width = config.max_width
        self.register_buffer("lags", torch.tensor(config.trail_lags)[:, None], persistent=False)
        input_width = KEYFRAME_COUNT * _KEYPOINT_FIELDS + LOCAL_COUNT * (LOCAL_FIELDS + 3)
        input_width += _HAND_FIELDS + lag_count * _TRAIL_FIELDS + config.instruction_width
        self.embed_inputs = Float32Module(nn.Linear(input_width, width))
        self.blocks = nn.ModuleList(
            Float32Module(nn.LayerNorm(width), nn.Dropout(_DROPOUT), make_mlp(width, width, width))
            for _ in range(2)
        )
        output_layer = nn.Linear(width, config.horizon * sum(_STEP_SIZES) + 1)
        nn.init.normal_(output_layer.weight, std=0.003)
        self.to_actions = Float32Module(nn.LayerNorm(width), output_layer)

    def forward(
        self,
        keypoints: Keypoints,
        local: LocalPoints,
        hand: Tensor,
        trail: Tensor,
        instruction: Tensor,
        table_height: Tensor,
    ) -> Actions:
        """`trail` [B, T, fields] holds hand vectors."""
        rotation, position, fingers = unpack_hand(hand)
        offsets = keypoints.position - position[:, None]
        turns, alignments = _compare_axes(rotation, keypoints.y_axis, keypoints.z_axis)
        horizontal, vertical = offsets[..., :2], offsets[..., 2:]
        distances = torch.cat([compute_norm(offsets), compute_norm(horizontal)], dim=2)
        keypoint_fields = [saturate_vectors(offsets, scale) for scale in (0.015, 0.06, 0.25)]
        keypoint_fields += [saturate_vectors(offsets @ rotation, 0.05), 2 * turns, alignments]
        keypoint_fields += [2 * (-distances / scale).exp() for scale in (0.015, 0.06)]
        keypoint_fields += [(vertical / 0.02).tanh(), keypoints.compute_features()]
        keypoint_inputs = torch.cat(keypoint_fields, dim=2)
        local_offsets = local.position - position[:, None]
        local_fields = [
            saturate_vectors(x, 0.06) for x in (local_offsets, local_offsets @ rotation)
        ]
        local_inputs = torch.cat([*local_fields, local.attached_fraction, local.descriptor], dim=2)
        height, opening = position[:, 2:] - table_height, fingers / self._max_width
        hand_fields = [rotation.flatten(1), (height / 0.05).tanh(), height / 0.2]
        hand_fields += [2 * opening[:, :1] - 1, (3 * opening[:, 1:]).tanh()]
        hand_fields += [(12 * opening[:, :1]).tanh(), (12 * (1 - opening[:, :1])).tanh()]
        inputs = [keypoint_inputs.flatten(1), local_inputs.flatten(1), *hand_fields, instruction]
        x = self.embed_inputs(torch.cat([*inputs, self._describe_trail(hand, trail)], dim=1))
        for block in self.blocks:
            x = x + block(x)
        outputs = self.to_actions(x)

        steps = outputs[:, 1:].unflatten(1, (-1, sum(_STEP_SIZES)))
        translations, rotations, width_logits, xy_gains, z_gains, turn_gains = steps.split(
            _STEP_SIZES, dim=2
        )
        servo = saturate_vectors(offsets, _TRANSLATION_SCALE)
        servo_z = saturate_vectors(vertical, _TRANSLATION_SCALE)
        translations = translations + torch.cat([xy_gains @ servo[..., :2], z_gains @ servo_z], 2)
        rotations = rotations + turn_gains @ saturate_vectors(turns, _ROTATION_SCALE)
        return Actions(
            _TRANSLATION_SCALE * translations,
            _ROTATION_SCALE * rotations,
            4 * width_logits,
            4 * outputs[:, :1],
        )

    def _describe_trail(self, hand: Tensor, trail: Tensor) -> Tensor:
        rotation, position, fingers = unpack_hand(hand)
        rotations, positions, past_fingers = (
            x.unflatten(0, trail.shape[:2]) for x in unpack_hand(trail.flatten(0, 1))
        )
        turns, _ = _compare_axes(rotation, rotations[..., 1], rotations[..., 2])
        width_changes = (past_fingers[..., :1] - fingers[:, None, :1]) / self._max_width
        fields = [(positions - position[:, None]) / self.lags, saturate_vectors(turns, 0.3)]
        return torch.cat([*fields, 2 * width_changes], dim=2).flatten(1)


def _compare_axes(rotation: Tensor, y_axes: Tensor, z_axes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns [B, N, 3] approximate rotation vectors from `rotation` [B, 3, 3] to N others, and
    the [B, N, 2] cosines between their y axes and their z axes."""
    targets = torch.stack([torch.linalg.cross(y_axes, z_axes), y_axes, z_axes], dim=2)
    axes = rotation.mT[:, None].expand_as(targets)
    return torch.linalg.cross(axes, targets).sum(2) / 2, (axes * targets).sum(3)[..., 1:]
