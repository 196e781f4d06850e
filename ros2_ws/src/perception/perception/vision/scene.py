"""Network inputs computed from tokens: the same layout in training and in inference.

B is views in a batch, N patches, G points per patch, and D feature channels.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from perception.geometry import Array, Pose
from perception.vision.tokens import Tokens

HAND_FIELDS = 14
PATCH_SUMMARY_FIELDS = 6


class Scene(NamedTuple):
    features: Tensor  # [B, N, D]
    points: Tensor  # [B, N, G, 3]
    usable: Tensor  # [B, N, G], 1 or 0
    colors: Tensor  # [B, N, G, 3]
    viewpoint: Tensor  # [B, 4]: the camera's position, and its proximity to the hand


class HandState(NamedTuple):
    rotation: Tensor  # [B, 3, 3]
    position: Tensor  # [B, 3]
    fingers: Tensor  # [B, 2]: the width and its rate


def make_hand_vector(pose: Pose, width: float | Array, width_rate: float | Array) -> Array:
    """[..., HAND_FIELDS], for a single upload. `unpack_hand` is the inverse."""
    rows = pose[..., :3, :].reshape(*pose.shape[:-2], 12)
    return np.concatenate([rows, np.stack([width, width_rate], axis=-1)], axis=-1, dtype="f4")


def unpack_hand(hand: Tensor) -> HandState:
    pose = hand[:, :12].unflatten(1, (3, 4))
    return HandState(pose[..., :3], pose[..., 3], hand[:, 12:])


def get_hand_positions(hands: Tensor) -> Tensor:
    """[..., 3] from hand vectors of any batch shape."""
    return hands[..., 3:12:4]


def get_hand_rotations(hands: Tensor) -> Tensor:
    return torch.unflatten(hands[..., :12], -1, (3, 4))[..., :3]


def get_camera_viewpoints(tokens: Tokens) -> Array:
    """[B, 4]. Views are identified by pose, not index, so cameras can be added or removed."""
    positions = tokens.camera_poses[:, :3, 3]
    hand_distance = np.linalg.norm(positions - tokens.hand.pose[:3, 3], axis=1, keepdims=True)
    return np.hstack([positions, np.exp(-((hand_distance / 0.25) ** 2))], dtype="f4")


def compute_chroma(colors: Tensor, dim: int = -1) -> Tensor:
    """Colour normalised by brightness, so that it depends little on the illumination."""
    grey = colors.mean(dim, keepdim=True)
    return (colors - grey) / (grey + 0.1)


def compute_patch_summaries(points: Tensor, valid: Tensor, colors: Tensor) -> Tensor:
    """[B, N, PATCH_SUMMARY_FIELDS]: colour and height, small enough to load for past frames."""
    color = colors.mean(2)
    grey = color.mean(2, keepdim=True)
    height = (points[..., 2] * valid).sum(2, keepdim=True) / valid.sum(2, keepdim=True).clamp(min=1)
    saturation = 4 * (color - grey).abs().mean(2, True)
    return torch.cat([compute_chroma(color), saturation, grey, 2 * (height / 0.15).tanh()], dim=2)


def gather_points(values: Tensor, indices: Tensor) -> Tensor:
    """[B, P, channels] at indices [B, ...]."""
    offsets = torch.arange(len(values), device=values.device)[:, None] * values.shape[1]
    gathered = values.flatten(0, 1).index_select(0, (indices.flatten(1) + offsets).flatten())
    return gathered.view(*indices.shape, -1)
