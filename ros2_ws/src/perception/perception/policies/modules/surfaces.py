"""Geometric queries on measured points. V is views, N patches and G points in each."""

import torch
from torch import Tensor

from perception.policies.modules.layers import ABSENT, compute_argmax, compute_norm
from perception.vision.scene import gather_points, unpack_hand

_RAY_RADIUS, _DEPTH_MARGIN = 0.02, 0.025  # m from a ray, and beyond the queried position


def compute_squared_distances(targets: Tensor, points: Tensor) -> Tensor:
    """[B, K, 3] and [B, P, 3] to [B, K, P]."""
    squares = targets.square().sum(2, keepdim=True) + points.square().sum(2)[:, None]
    return squares - 2 * targets @ points.transpose(1, 2)


def select_peaks(logits: Tensor, points: Tensor, count: int, radius: float) -> Tensor:
    """Non-maximum suppression of [B, K, P] over points [B, P, 3]. Returns indices [B, K, count]."""
    peaks = []
    for _ in range(count):
        peaks.append(compute_argmax(logits))
        distances = compute_squared_distances(gather_points(points, peaks[-1]), points)
        logits = logits - ABSENT * (distances < radius**2)
    return torch.stack(peaks, dim=2)


def mask_hand_points(points: Tensor, valid: Tensor, hand: Tensor) -> Tensor:
    """`valid`, less the points on the Franka Hand and on what it holds.

    In demonstrations the hand always arrives at the waypoint, so a heatmap over unmasked points
    would learn to detect the hand instead of the target.
    """
    rotation, position, fingers = unpack_hand(hand)
    local = rotation.transpose(1, 2) @ (points.flatten(1, 2) - position[:, None]).transpose(1, 2)
    x, y, z = local[:, 0].abs(), local[:, 1].abs(), local[:, 2]
    gap = fingers[:, :1] / 2
    on_body = (z < -0.03) & (z > -0.25) & (x < 0.055) & (y < 0.115)
    on_finger = (z < 0.014) & (z > -0.04) & (x < 0.016) & (y > gap - 0.003) & (y < gap + 0.032)
    held = (
        (gap > 0.002) & (gap < 0.033) & (z < 0.024) & (z > -0.04) & (x < 0.045) & (y < gap + 0.01)
    )
    return valid * (1 - (on_body | on_finger | held).float().view_as(valid))


def is_vacant(locations: Tensor, points: Tensor, valid: Tensor, camera_positions: Tensor) -> Tensor:
    """[K, 1]: whether some view observes free space at each of `locations` [K, 3]."""
    rays, displacements = (
        points.flatten(1, 2) - camera_positions[:, None],
        locations - camera_positions[:, None],
    )
    ranges, distances = compute_norm(rays), compute_norm(displacements)
    along = displacements @ (rays / ranges).transpose(1, 2)
    passes = (distances**2 - along**2 < _RAY_RADIUS**2) * valid.flatten(1)[:, None]
    stops = passes * (ranges.transpose(1, 2) < distances + _DEPTH_MARGIN)
    return (passes.amax(2, keepdim=True) - stops.amax(2, keepdim=True)).amax(0)
