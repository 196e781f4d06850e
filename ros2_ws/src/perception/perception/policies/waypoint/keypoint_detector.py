"""Finds candidates for each waypoint in one view, from a heatmap over measured surface points.

B is views in a batch, K waypoints, C candidates, N patches, G points per patch, P = N·G points.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.engines.precision import Float32Module
from perception.policies.modules.layers import ABSENT, compute_norm, make_mlp
from perception.policies.modules.point_encoder import (
    PointFeatureEncoder,
    PointFeatures,
)
from perception.policies.modules.surfaces import select_peaks
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.instruction_parser import EMBEDDING_SIZE
from perception.vision.scene import Scene, compute_chroma, gather_points

CANDIDATES = 3
HARMONICS = 4  # of the yaw; a cube repeats four times in a turn
DETECTION_FIELDS = 5 + 2 * HARMONICS
NMS_RADIUS = 0.045  # m between two candidates

_WINDOW = 4  # points on each side of a peak that refine it
_PEAK_RADIUS, _CONTEXT_RADIUS = 0.025, 0.06  # m
_HUE_TOLERANCE = math.radians(20)  # red, orange and yellow are 30° apart
_MIN_CHROMA_RATIO = 0.45  # of the measured to the expected, which tells pink from red


class KeypointDetection(NamedTuple):
    """One candidate for the surface that marks a waypoint, [..., fields]."""

    position: Tensor  # 3
    confidence: Tensor  # 1: 0 is no detection; otherwise 1 + log-odds / 6
    log_uncertainty: Tensor  # 1: the position's expected error, as the log of centimetres
    yaw: Tensor  # cosine and sine terms of a log-probability over the hand's yaw

    @classmethod
    def from_packed(cls, packed: Tensor) -> "KeypointDetection":
        return cls(*packed.split([3, 1, 1, 2 * HARMONICS], dim=-1))


class KeypointHeatmap(NamedTuple):
    """Points are in raster order."""

    logits: Tensor  # [B, K, P]; "hidden" has the logit 0
    points: Tensor  # [B, P, 3]
    usable: Tensor  # [B, P]
    cells: Tensor  # [B, P, channels]
    identity: Tensor  # [B, K, channels]


class KeypointDetector(PointFeatureEncoder):
    def __init__(self, config: WaypointConfig) -> None:
        super().__init__(config.encoder, config.channels, config.point_encoder)
        point_size, hidden = self.sizes.point_channels, config.hidden_sizes
        vote_size = hidden.keypoint_votes
        self._query_sizes = [point_size, self.sizes.patch_channels, 1, vote_size]
        self.to_query = make_mlp(EMBEDDING_SIZE, hidden.keypoint_query, sum(self._query_sizes))
        self.embed_neighbors = Float32Module(nn.Linear(point_size + 4, vote_size))
        self.vote = Float32Module(nn.ReLU(), nn.Linear(vote_size, vote_size), nn.ReLU())
        self.to_harmonics = Float32Module(nn.Linear(vote_size, 2 + 2 * HARMONICS))
        self.to_detection = make_mlp(2 * vote_size, 2 * vote_size, 3 + 2 * HARMONICS)

    def forward(
        self, scene: Scene, embedding: Tensor, target_colors: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logits [B, K, P] and packed detections [B, K, C, fields].

        A candidate that disagrees with `target_colors` [K, 3] gets no confidence.
        """
        heatmap = self.compute_heatmap(scene, embedding)
        indices = select_peaks(heatmap.logits, heatmap.points, CANDIDATES, NMS_RADIUS)
        position, confidence, *rest = KeypointDetection.from_packed(
            self.extract_detections(heatmap, indices, scene.viewpoint)
        )
        if target_colors is not None:
            peak_colors = gather_points(self.to_raster_order(scene.colors), indices)
            confidence = confidence * _match_colors(peak_colors, target_colors[:, None])
        return heatmap.logits, torch.cat([position, confidence.clamp(0, 3), *rest], dim=3)

    def compute_heatmap(self, scene: Scene, embedding: Tensor) -> KeypointHeatmap:
        return self.match_features(self.encode_points(scene), embedding)

    def match_features(self, surface: PointFeatures, embedding: Tensor) -> KeypointHeatmap:
        patches, points, usable, cells = surface
        point_query, patch_query, bias, identity = self.to_query(embedding).split(
            self._query_sizes, dim=2
        )
        logits = self.add_patch_values(
            point_query @ cells.mT, patch_query / 8 @ patches.mT + bias - 5
        )
        logits = logits - ABSENT * (1 - usable[:, None])
        return KeypointHeatmap(logits, points, usable, cells, identity)

    def extract_detections(
        self, heatmap: KeypointHeatmap, peaks: Tensor, viewpoint: Tensor
    ) -> Tensor:
        """Detections from the points around peaks [B, K, C].

        Each point votes along its own direction from the peak, in the base frame. So the offset and
        the yaw rotate with the object, and do not depend on the camera's pose.
        """
        peak = gather_points(heatmap.points, peaks)
        neighbor_indices, in_image = self.get_neighbor_indices(
            peaks, compute_norm(peak - viewpoint[:, None, None, :3]), _WINDOW
        )
        points = gather_points(heatmap.points, neighbor_indices)
        usable = gather_points(heatmap.usable[..., None], neighbor_indices)
        usable = usable * in_image[..., None]
        logits = heatmap.logits.gather(2, neighbor_indices.flatten(2)).view_as(usable) - ABSENT * (
            1 - usable
        )
        logits = logits - (points - peak[..., None, :]).square().sum(4, True) / 2 / _PEAK_RADIUS**2
        centre = (logits.softmax(3) * points).sum(3)

        displacement = (points - centre[..., None, :]).clamp(-0.2, 0.2)
        xy_distance, z_offset = compute_norm(displacement[..., :2]), displacement[..., 2:]
        weights = usable * (-(xy_distance**2 + z_offset**2) / (2 * _CONTEXT_RADIUS**2)).exp()
        weights = weights / (weights.sum(3, keepdim=True) + 1e-3)
        relative_position = _concatenate_columns(
            [xy_distance / 0.02, xy_distance / 0.06, z_offset / 0.02, z_offset / 0.06]
        ).tanh()
        votes = self.embed_neighbors(
            torch.cat(
                [gather_points(heatmap.cells, neighbor_indices), 3 * relative_position], dim=4
            )
        )
        votes = self.vote(votes + heatmap.identity[:, :, None, None])
        pooled = torch.cat(
            [(weights * votes).sum(3), heatmap.identity[:, :, None].expand(*peaks.shape, -1)], 3
        )
        z_correction, scores, log_uncertainty, yaw_bias = self.to_detection(pooled).split(
            [1, 1, 1, 2 * HARMONICS], 3
        )

        cos, sin = _compute_harmonics(displacement[..., :2] / (xy_distance + 0.002))
        real, imaginary = (self.to_harmonics(votes) * weights).chunk(2, dim=4)
        x = (real * cos - imaginary * sin).sum(3)
        y = (real * sin + imaginary * cos).sum(3)
        position = centre + torch.cat([x[..., :1] / 20, y[..., :1] / 20, z_correction / 100], dim=3)
        confidence = 1 + (logits.logsumexp(3) + scores) / 6
        yaw = 3 * yaw_bias + 20 * torch.cat([x[..., 1:], y[..., 1:]], dim=3)
        return torch.cat([position, confidence, log_uncertainty, yaw], dim=3)


def _match_colors(measured_rgb: Tensor, target_colors: Tensor) -> Tensor:
    """[..., 1]: 1 where `measured_rgb` has the chroma `target_colors`, or that is zero. Else 0."""
    measured = compute_chroma(measured_rgb)
    measured_length, target_length = compute_norm(measured), compute_norm(target_colors)
    cosine = (measured * target_colors).sum(-1, keepdim=True) / (measured_length * target_length)
    is_saturated = measured_length > _MIN_CHROMA_RATIO * target_length
    is_match = (cosine > math.cos(_HUE_TOLERANCE)) & is_saturated
    return (is_match | (target_length < 0.01)).float()


def _compute_harmonics(direction: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines of a direction's angle, and then of it times 1 to HARMONICS."""
    x, y = direction.split(1, dim=-1)
    cos, sin = [x, x], [y, y]
    for _ in range(HARMONICS - 1):
        cos, sin = [*cos, cos[-1] * x - sin[-1] * y], [*sin, cos[-1] * y + sin[-1] * x]
    return _concatenate_columns(cos), _concatenate_columns(sin)


def _concatenate_columns(columns: list[Tensor]) -> Tensor:
    """`torch.cat` of [..., 1] along the last axis, at which engines are slow."""
    return torch.stack([column[..., 0] for column in columns]).movedim(0, -1)
