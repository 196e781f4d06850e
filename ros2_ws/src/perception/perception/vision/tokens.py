"""Outputs of the vision stages. Tensors stay on the device that computed them.

V is cameras, N patches in row-major order, G points per patch, D feature channels, M past frames.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from perception.geometry import Array
from perception.types import CameraView, EndEffectorState


@dataclass(frozen=True)
class PreprocessedObservation:
    stamp_ns: int
    hand: EndEffectorState
    views: tuple[CameraView, ...]
    images: Tensor  # [V, h, w, 3] uint8, at the encoder's size


@dataclass(frozen=True)
class MemorySelection:
    """The memory bank's result for one frame."""

    past_stamps_ns: Tensor  # [M] stamps of the past frames to use with it, oldest first
    is_inserted: bool  # whether the frame itself is now in the bank
    descriptor: Tensor  # [V, channels] from which frame similarity is computed
    episode_id: int  # changes whenever the bank is cleared


@dataclass(frozen=True)
class EncodedObservation:
    stamp_ns: int
    hand: EndEffectorState
    views: tuple[CameraView, ...]
    images: Tensor
    features: Tensor  # [V, N, D]
    memory: MemorySelection


@dataclass(frozen=True)
class Tokens:
    stamp_ns: int
    hand: EndEffectorState
    camera_poses: Array  # [V, 4, 4]
    features: Tensor  # [V, N, D]
    points: Tensor  # [V, N, G, 3] measured surface points in the base frame; zero where not valid
    valid: Tensor  # [V, N, G], 1.0 or 0.0
    colors: Tensor  # [V, N, G, 3] RGB in [0, 1], at those points
    memory: MemorySelection

    def grids(self) -> Tensor:
        """[V·N, G, 3], with NaN where there is no depth."""
        return torch.where(self.valid[..., None] > 0, self.points, torch.nan).flatten(0, 1)

    def centres(self) -> Tensor:
        """[V·N, 3]: of each patch's points, the one nearest to their mean. NaN if it has none."""
        grids = self.grids()
        distance = (grids - grids.nanmean(1, keepdim=True)).norm(dim=-1).nan_to_num(torch.inf)
        return grids[torch.arange(len(grids)), distance.argmin(1)]
