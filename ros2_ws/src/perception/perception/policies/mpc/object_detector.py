"""Detects the hand and movable objects in one view. Outputs are metric, so camera-independent.

B is views in a batch, K peaks per view, P points, and W the points in a window around a peak.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.policies.modules.layers import (
    ABSENT,
    compute_norm,
    invert_heading,
    make_mlp,
    rotate_about_z,
)
from perception.policies.modules.point_encoder import PointFeatureEncoder
from perception.policies.modules.surfaces import select_peaks
from perception.policies.mpc.config import PlannerConfig
from perception.vision.scene import Scene, compute_chroma, gather_points

MAX_OBJECT_COUNT = 12  # per view
APPEARANCE_SIZE = 4

_NMS_RADIUS = 0.045  # m


class ObjectDetections(NamedTuple):
    """[..., fields]"""

    position: Tensor  # 3: the centre of the top face
    presence: Tensor  # 1: a logit
    uncertainty: Tensor  # 1: the expected position error, m
    appearance: Tensor  # APPEARANCE_SIZE: chroma and brightness

    @classmethod
    def unpack(cls, packed: Tensor) -> "ObjectDetections":
        return cls(*packed.split([3, 1, 1, APPEARANCE_SIZE], dim=-1))


class HandDetection(NamedTuple):
    """[B, fields]"""

    position: Tensor  # 3: the fingertip midpoint
    presence: Tensor  # 1: a logit
    uncertainty: Tensor  # 1: the expected position error, m
    # 2: cos and sin of twice the yaw, since the hand is symmetric under a 180° rotation
    double_yaw: Tensor
    closed: Tensor  # 1: a logit


class DetectorFeatures(NamedTuple):
    logits: Tensor  # [B, 2, P]: the object heatmap and the hand heatmap
    points: Tensor  # [B, P, 3]
    valid: Tensor  # [B, P]
    point_features: Tensor  # [B, P, channels]
    colors: Tensor  # [B, P, 3]
    camera_position: Tensor  # [B, 3]


class _VotingStage(nn.Module):
    """A PointNet in which each point, given the global feature, votes for the target position."""

    def __init__(self, config: PlannerConfig, scale: float, output_count: int) -> None:
        super().__init__()
        self.scale, width = scale, config.hidden_sizes.object_detector
        self.embed = make_mlp(config.point_encoder.point_channels + 9, width, width)
        self.global_mlp = make_mlp(width, width)
        self.vote = make_mlp(width, 4 + output_count)

    def forward(
        self, offsets: Tensor, point_inputs: Tensor, valid: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the position correction [B, K, 3] and the other outputs.

        `offsets` [B, K, W, 3] lead from the current estimate to each point.
        """
        scaled_offsets = offsets / self.scale
        weights = valid * (-scaled_offsets.square().sum(3, keepdim=True) / 18).exp()
        x = self.embed(
            torch.cat(
                [2 * scaled_offsets.tanh(), 2 * (scaled_offsets / 3).tanh(), point_inputs], dim=3
            )
        )
        global_feature = self.global_mlp((x.relu() * weights).amax(2, keepdim=True))
        logit, votes = self.vote((x + global_feature).relu()).tensor_split([1], dim=3)
        attention = (3 * logit + (weights + 1e-12).log()).softmax(2)
        pooled = (attention * votes).sum(2)
        mean_offset = (attention * offsets.clamp(-0.2, 0.2)).sum(2)
        return mean_offset + pooled[..., :3] * self.scale, pooled[..., 3:]


class ObjectDetector(PointFeatureEncoder):
    def __init__(self, config: PlannerConfig) -> None:
        super().__init__(config.encoder, config.channels, config.point_encoder)
        self.point_head = make_mlp(self.sizes.point_channels, 2)
        self.patch_head = nn.Linear(self.sizes.patch_channels, 2)
        self.object_stages = nn.ModuleList([_VotingStage(config, 0.02, 2)])
        self.hand_stages = nn.ModuleList(
            [_VotingStage(config, 0.05, 5), _VotingStage(config, 0.04, 5)]
        )

    def extract_features(self, scene: Scene) -> DetectorFeatures:
        patches, points, valid, point_features = self.encode_points(scene)
        logits = self.add_patch_values(
            3 * self.point_head(point_features).mT, self.patch_head(patches).mT - 5
        )
        logits = logits - ABSENT * (1 - valid[:, None])
        return DetectorFeatures(
            logits,
            points,
            valid,
            point_features,
            self.to_raster_order(scene.colors),
            scene.viewpoint[:, :3],
        )

    def find_peaks(self, features: DetectorFeatures) -> Tensor:
        """Returns point indices [B, MAX_OBJECT_COUNT], by non-maximum suppression."""
        logits = features.logits[:, :1]
        return select_peaks(logits, features.points, MAX_OBJECT_COUNT, _NMS_RADIUS)[:, 0]

    def detect_objects(self, features: DetectorFeatures, peaks: Tensor) -> ObjectDetections:
        position, outputs, _, color = self._refine_peaks(features, 0, peaks, self.object_stages, 3)
        appearance = torch.cat([compute_chroma(color), color.mean(2, keepdim=True)], dim=2)
        presence = 3 * outputs[..., :1] + features.logits[:, 0].gather(1, peaks)[..., None]
        return ObjectDetections(position, presence, outputs[..., 1:].exp() / 100, appearance)

    def detect_hand(self, features: DetectorFeatures, peak: Tensor) -> HandDetection:
        """`peak` [B, 1] is the index of the point to refine in each view."""
        refined = self._refine_peaks(features, 1, peak, self.hand_stages, 8)
        position, outputs, camera_direction = (x[:, 0] for x in refined[:3])
        presence, log_uncertainty, local_double_yaw, closed = outputs.split([1, 1, 2, 1], dim=1)
        double_yaw = rotate_about_z(
            rotate_about_z(torch.cat([local_double_yaw, 0 * closed], 1), camera_direction),
            camera_direction,
        )
        presence = 3 * presence + features.logits[:, 1].gather(1, peak)
        return HandDetection(
            position, presence, log_uncertainty.exp() / 100, double_yaw[:, :2], 5 * closed
        )

    def _refine_peaks(
        self,
        features: DetectorFeatures,
        heatmap_index: int,
        peaks: Tensor,
        stages: nn.ModuleList,
        window_radius: int,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Works in a frame that faces the camera, so it is invariant to the camera's azimuth."""
        position = gather_points(features.points, peaks)
        to_camera = features.camera_position[:, None] - position
        window_indices, in_image = self.get_neighbor_indices(
            peaks, compute_norm(to_camera), window_radius
        )
        camera_direction = to_camera[..., :2] / compute_norm(to_camera[..., :2])
        inverse_rotation = invert_heading(camera_direction)[:, :, None]
        points = gather_points(features.points, window_indices)
        valid = gather_points(features.valid[..., None], window_indices) * in_image[..., None]
        logits = gather_points(features.logits[:, heatmap_index, :, None], window_indices).clamp(
            min=-20
        )
        color_logits = logits - (points - position[:, :, None]).square().sum(3, True) / (
            2 * 0.02**2
        )
        color = (color_logits.softmax(2) * gather_points(features.colors, window_indices)).sum(2)
        elevation_sine = (to_camera[..., 2:] / compute_norm(to_camera))[:, :, None].expand_as(
            logits
        )
        height = ((points[..., 2:] - self.table) / 0.04).tanh()
        point_inputs = torch.cat(
            [
                gather_points(features.point_features, window_indices),
                logits / 8,
                3 * elevation_sine,
                2 * height,
            ],
            3,
        )
        for stage in stages:
            correction, outputs = stage(
                rotate_about_z(points - position[:, :, None], inverse_rotation), point_inputs, valid
            )
            position = position + rotate_about_z(correction, camera_direction)
        return position, outputs, camera_direction, color
