"""Predicts keyframe poses from one view. A heatmap selects an anchor point for each keyframe.

B is views, K keyframes that have a heatmap, and P points.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.engines.precision import Float32Module
from perception.policies.dense.color_prior import AnchorColors
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.keypoints import (
    HEATMAP_COUNT,
    KEYFRAME_COUNT,
    LOCAL_COUNT,
    LOCAL_FIELDS,
    Keyframe,
    Keypoints,
    LocalPoints,
)
from perception.policies.dense.point_pooling import compute_attention
from perception.policies.dense.pose_regressor import PoseRegressor
from perception.policies.modules.layers import ABSENT, make_mlp
from perception.policies.modules.point_encoder import (
    PointFeatureEncoder,
    PointFeatures,
)
from perception.policies.modules.surfaces import mask_hand_points
from perception.vision.scene import Scene, compute_chroma, get_hand_positions

_PROXIMITY_FIELDS = 3
_OFFSET_SCALE = 0.2  # m
_LOCAL_RADII = (0.04, 0.08)  # m around the hand


class Heatmaps(NamedTuple):
    logits: Tensor  # [B, K, P], against a logit of 0 for "not in view"
    points: Tensor  # [B, P, 3]
    chroma: Tensor  # [B, P, 3]
    is_free: Tensor  # [B, P], 0 for a point that is unmeasured or on the hand
    offsets: Tensor  # [B, K, 3], from an anchor to its keyframe
    log_scales: Tensor  # [B, K, 1], of that offset's error


class KeypointDetector(nn.Module):
    local_radii: Tensor

    def __init__(self, config: DenseConfig, context_width: int) -> None:
        super().__init__()
        width, sizes = config.query_width, config.point_encoder
        self._query_sizes = sizes.point_channels, sizes.patch_channels, _PROXIMITY_FIELDS, 9, 1
        self.point_encoder = PointFeatureEncoder(config.encoder, config.channels, sizes)
        self.to_queries = make_mlp(context_width, 2 * width, KEYFRAME_COUNT * width)
        self.to_heatmap_weights = Float32Module(nn.Linear(width, sum(self._query_sizes)))
        self.pose_regressor = PoseRegressor(config)
        self.register_buffer("local_radii", torch.tensor(_LOCAL_RADII)[:, None], persistent=False)
        self.local_queries = nn.Parameter(0.1 * torch.randn(LOCAL_COUNT, sizes.point_channels))
        self.to_local_descriptor = nn.Linear(sizes.point_channels, LOCAL_FIELDS - 4)

    def forward(
        self,
        scene: Scene,
        hand: Tensor,
        hand_position: Tensor,
        context: Tensor,
        anchor_colors: AnchorColors,
        scene_rotation: Tensor | None = None,
    ) -> tuple[Keypoints, LocalPoints, Heatmaps]:
        """
        Args:
            hand: [B, fields], whose points cannot be anchors.
            hand_position: [B, 3], for the heatmaps' proximity terms. Training adds noise to it.
            scene_rotation: [B, 3, 3], by which augmentation has rotated the scene. Offsets and
                axes that are fixed in the base frame are rotated with it.
        """
        encoder = self.point_encoder
        features = encoder.encode_points(scene)
        is_free = mask_hand_points(features.points[:, None], features.usable[:, None], hand)[:, 0]
        queries = self.to_queries(context).unflatten(1, (KEYFRAME_COUNT, -1))
        cell_weights, patch_weights, proximity_weights, base_vectors, log_scales = (
            self.to_heatmap_weights(queries).split(self._query_sizes, dim=2)
        )
        cell_weights, patch_weights, proximity_weights, log_scales = (
            x[:, :HEATMAP_COUNT]
            for x in (cell_weights, patch_weights, proximity_weights, log_scales)
        )
        squares = (features.points - hand_position[:, None]).square().mT
        horizontal = squares[:, 0] + squares[:, 1]
        squared_distance = horizontal + squares[:, 2]
        scaled = [squared_distance / 0.1**2, horizontal / 0.07**2, squared_distance / 0.3**2]
        proximity = 1 / (1 + torch.stack(scaled, dim=1))
        logits = encoder.add_patch_values(
            4 * cell_weights @ features.cells.float().mT + 4 * proximity_weights @ proximity,
            patch_weights @ features.patches.float().mT,
        )
        chroma = compute_chroma(encoder.to_raster_order(scene.colors).mT, 1).mT
        logits = logits + (
            anchor_colors.compute_log_kernel(chroma) + ABSENT * (is_free[:, None] - 1)
        )
        base_vectors = base_vectors.unflatten(2, (3, 3))
        if scene_rotation is not None:
            base_vectors = base_vectors @ scene_rotation[:, None].mT
        base_vectors = torch.cat(
            [_OFFSET_SCALE * base_vectors[:, :, :1], base_vectors[:, :, 1:]], 2
        )
        heatmaps = Heatmaps(
            logits,
            features.points,
            chroma,
            is_free,
            base_vectors[:, :HEATMAP_COUNT, 0],
            4 * log_scales,
        )
        logits = torch.cat([logits, logits[:, Keyframe.NEXT_EVENT, None]], dim=1)
        keypoints = self.pose_regressor(
            encoder, features, logits, queries, scene.viewpoint, base_vectors
        )
        return keypoints, self._pool_local_points(features, is_free, hand), heatmaps

    def _pool_local_points(
        self, features: PointFeatures, is_free: Tensor, hand: Tensor
    ) -> LocalPoints:
        centres = get_hand_positions(hand)[:, None].expand(-1, LOCAL_COUNT, -1)
        queries = 4 * self.local_queries.expand(len(hand), -1, -1)
        weights = compute_attention(features, queries, centres, self.local_radii)
        descriptor = self.to_local_descriptor(weights @ features.cells.float()).float().tanh()
        return LocalPoints(weights @ features.points, 1 - weights @ is_free[..., None], descriptor)
