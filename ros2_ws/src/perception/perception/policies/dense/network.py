"""The whole dense policy as one graph with fixed shapes.

V is cameras, M the bank's past frames, K keyframes, T trail lags, and H steps in a chunk.
"""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.policies.dense.action_head import ActionHead
from perception.policies.dense.color_prior import VIEW_SUMMARY_SHAPE, ColorPrior
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.instruction_encoder import InstructionEncoder
from perception.policies.dense.keypoint_detector import KeypointDetector
from perception.policies.dense.keypoint_fusion import FrameHistory, KeypointFusion
from perception.policies.dense.keypoints import (
    KEYFRAME_COUNT,
    KEYPOINT_FIELDS,
    Keyframe,
    Keypoints,
    LocalPoints,
)
from perception.vision.scene import HAND_FIELDS, Scene, compute_patch_summaries, unpack_hand


class DenseInputs(NamedTuple):
    features: Tensor
    points: Tensor
    valid: Tensor
    colors: Tensor
    state: Tensor  # the fields of `FrameState`, flattened for a single upload
    instruction: Tensor  # [1, instruction_width]
    past_summaries: Tensor  # [M, fields], each frame's `DenseOutputs.summary`
    past_ages: Tensor  # [M] seconds


class FrameState(NamedTuple):
    hand: Tensor  # [1, fields]
    finger_travel: Tensor  # [1]
    trail: Tensor  # [1, T, fields]
    viewpoints: Tensor  # [V, 4]

    @classmethod
    def unpack(cls, state: Tensor, view_count: int) -> "FrameState":
        trail_size = len(state) - HAND_FIELDS - 1 - 4 * view_count
        hand, travel, trail, viewpoints = state.split([HAND_FIELDS, 1, trail_size, 4 * view_count])
        return cls(hand[None], travel, trail.view(1, -1, HAND_FIELDS), viewpoints.view(-1, 4))


class FrameSummary(NamedTuple):
    """All that later frames use of a frame."""

    hand: Tensor  # [..., fields]
    finger_travel: Tensor  # [..., 1]
    keypoints: Tensor  # [..., V, K, fields]
    views: Tensor  # [..., V, *VIEW_SUMMARY_SHAPE]

    @staticmethod
    def list_sizes(view_count: int) -> list[int]:
        view_sizes = KEYFRAME_COUNT * KEYPOINT_FIELDS, prod(VIEW_SUMMARY_SHAPE)
        return [HAND_FIELDS, 1, *(view_count * size for size in view_sizes)]

    @classmethod
    def unpack(cls, packed: Tensor, view_count: int) -> "FrameSummary":
        hand, travel, keypoints, views = packed.split(cls.list_sizes(view_count), dim=-1)
        keypoints = keypoints.unflatten(-1, (view_count, KEYFRAME_COUNT, -1))
        return cls(hand, travel, keypoints, views.unflatten(-1, (-1, *VIEW_SUMMARY_SHAPE)))

    def pack(self) -> Tensor:
        return torch.cat([x.flatten() for x in self])


class DenseOutputs(NamedTuple):
    # [H, 10]: the fields of `STEP_FIELD_SIZES`, then three log-odds in every row: that the task
    # is done, that the next event is found, and that it is the last. One tensor needs one copy.
    steps: Tensor
    heatmap: Tensor  # [V, N·G], of the next event's anchor
    summary: Tensor  # [fields] of `FrameSummary`


STEP_FIELD_SIZES = (6, 1)  # translation with rotation vector, and width logit


class DenseNetwork(nn.Module):
    example_embedding: Tensor

    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        self._max_width, self._window = config.max_width, config.memory.window
        context_width = config.instruction_width + 2 * (len(config.trail_lags) + 1) + 3
        self.instruction_encoder = InstructionEncoder(config)
        self.color_prior = ColorPrior(config, context_width)
        self.detector = KeypointDetector(config, context_width)
        self.fusion = KeypointFusion(config)
        self.action_head = ActionHead(config)
        self.base = DenseNetwork(config.base) if config.base else None  # stored, but not called
        # Of `language.example`, which then needs no sentence encoder.
        self.register_buffer("example_embedding", torch.zeros(1, config.instruction_width))

    @property
    def table_height(self) -> Tensor:
        return self.detector.point_encoder.table

    def build_context(self, hand: Tensor, trail: Tensor, instruction: Tensor) -> Tensor:
        """The detector's inputs. The hand's yaw is omitted, or keyframes would copy it."""
        hands = torch.cat([hand[:, None], trail], dim=1)
        rotations, _, fingers = unpack_hand(hands.flatten(0, 1))
        tilts_and_widths = torch.stack([rotations[:, 2, 2], fingers[:, 0] / self._max_width], 1)
        _, position, fingers = unpack_hand(hand)
        opening = fingers / self._max_width
        fields = [((position[:, 2:] - self.table_height) / 0.1).tanh(), (3 * opening[:, 1:]).tanh()]
        fields += [(12 * (1 - opening[:, :1])).tanh(), 2 * tilts_and_widths.view(len(hand), -1)]
        return torch.cat([*fields, instruction], dim=1)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """From the fields of `DenseInputs` to those of `DenseOutputs`."""
        inputs = DenseInputs(*tensors)
        view_count = len(inputs.features)
        hand, finger_travel, trail, viewpoints = FrameState.unpack(inputs.state, view_count)
        scene = Scene(inputs.features, inputs.points, inputs.valid, inputs.colors, viewpoints)
        hands = hand.expand(view_count, -1)
        context = self.build_context(hand, trail, inputs.instruction)
        ages = torch.cat([inputs.past_ages, 0 * finger_travel])[None]
        views = self.color_prior.summarize_views(
            compute_patch_summaries(inputs.points, inputs.valid, inputs.colors)
        )
        past_views = FrameSummary.unpack(inputs.past_summaries, view_count).views.flatten(0, 1)
        is_expired = (ages > self._window).float().repeat_interleave(view_count, dim=1)
        anchor_colors = self.color_prior(context, torch.cat([past_views, views])[None], is_expired)
        keypoints, local, heatmaps = self.detector(
            scene, hands, unpack_hand(hands)[1], context.expand(view_count, -1), anchor_colors
        )

        summary = FrameSummary(hand, finger_travel, keypoints.pack(), views).pack()
        frames = FrameSummary.unpack(
            torch.cat([inputs.past_summaries, summary[None]])[None], view_count
        )
        history = FrameHistory(
            frames.keypoints, frames.hand, finger_travel - frames.finger_travel[..., 0], ages
        )
        fused = self.fusion(history).keypoints
        local = LocalPoints.unpack(local.pack().mean(0, keepdim=True))
        actions = self.action_head(fused, local, hand, trail, inputs.instruction, self.table_height)
        next_event = Keypoints(*(x[:, Keyframe.NEXT_EVENT] for x in fused))
        flags = torch.cat(
            [actions.done_logit, next_event.confidence, next_event.descriptor[:, :1]], 1
        )
        steps = torch.cat([x[0] for x in actions[:3]], dim=1)
        heatmap = heatmaps.logits[:, Keyframe.NEXT_EVENT].softmax(1)
        return (
            torch.cat([steps, flags.expand(len(steps), -1)], dim=1),
            self.detector.point_encoder.to_patch_order(heatmap),
            summary,
        )
