"""The keyframes that the network predicts, and the layout of a prediction."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

DESCRIPTOR_WIDTH = 6
_FIELD_SIZES = (3, 3, 3, 1, 1, DESCRIPTOR_WIDTH)
KEYPOINT_FIELDS = sum(_FIELD_SIZES)

LOCAL_COUNT = 2
_LOCAL_FIELD_SIZES = (3, 1, 4)
LOCAL_FIELDS = sum(_LOCAL_FIELD_SIZES)


class Keyframe(IntEnum):
    """An event is a grasp, a release, or either end of an episode. Segments lie between events."""

    NEXT_EVENT = 0
    FOLLOWING_EVENT = 1
    PREVIOUS_EVENT = 2
    APEX = 3  # the segment's pose that is farthest from its chord
    NEXT_CORNER = 4
    # The following event again, predicted from the next event's anchor. On an articulated object,
    # such as a door, the grasp determines the release.
    CHAINED_EVENT = 5


KEYFRAME_COUNT = len(Keyframe)
HEATMAP_COUNT = KEYFRAME_COUNT - 1


class Keypoints(NamedTuple):
    """Predicted hand poses at keyframes, in the base frame. The axes are not normalised."""

    position: Tensor
    y_axis: Tensor
    z_axis: Tensor
    log_scale: Tensor  # of the position error, relative to 1 cm
    confidence: Tensor  # log-odds that the keyframe's anchor was in view
    descriptor: Tensor  # its first field is the log-odds that the keyframe ends the episode

    @classmethod
    def unpack(cls, packed: Tensor) -> "Keypoints":
        return cls(*packed.split(_FIELD_SIZES, dim=-1))

    def pack(self) -> Tensor:
        return torch.cat(list(self), dim=-1)

    def compute_features(self) -> Tensor:
        """[..., 2 + DESCRIPTOR_WIDTH]: the bounded fields that do not depend on the frame."""
        return (torch.cat([2 * self.log_scale, self.confidence, self.descriptor], -1) / 4).tanh()


class LocalPoints(NamedTuple):
    """Attention-pooled points near the hand. Only the action loss trains them."""

    position: Tensor
    attached_fraction: Tensor  # of the attention, on the hand and what it holds
    descriptor: Tensor

    @classmethod
    def unpack(cls, packed: Tensor) -> "LocalPoints":
        return cls(*packed.split(_LOCAL_FIELD_SIZES, dim=-1))

    def pack(self) -> Tensor:
        return torch.cat(list(self), dim=-1)


def saturate_vectors(vectors: Tensor, scale: float | Tensor) -> Tensor:
    """Linear within `scale`, and a unit vector far beyond it."""
    return vectors * (vectors.square().sum(-1, keepdim=True) + scale**2).rsqrt()
