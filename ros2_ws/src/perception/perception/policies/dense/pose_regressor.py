"""Regresses each keyframe's pose from the points around its anchor.

The regression is equivariant to rotations about z, so a few demonstrations cover every yaw: an MLP
on invariant features outputs the coefficients of measured vectors. An axis without a sign, such
as a pen's, is a director: a 2-vector at twice its angle.

B is views, K keyframes, J points in a neighbourhood, and A attention pools.
"""

import torch
from torch import Tensor, nn

from perception.engines.precision import Float32Module
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.keypoints import (
    DESCRIPTOR_WIDTH,
    KEYFRAME_COUNT,
    Keypoints,
    saturate_vectors,
)
from perception.policies.dense.point_pooling import PointMoments, compute_attention, compute_moments
from perception.policies.modules.layers import ABSENT, compute_argmax, compute_norm, make_mlp
from perception.policies.modules.point_encoder import PointFeatureEncoder, PointFeatures
from perception.vision.scene import gather_points

_NEAR_POOL_COUNT = 2  # in an anchor's neighbourhood
_POOL_RADII = (0.07, 0.15)  # m around an anchor, for objects larger than its neighbourhood
_POOL_COUNT = _NEAR_POOL_COUNT + len(_POOL_RADII)
_LENGTH_SCALE = 0.04  # m
_DIRECTION_COUNT = _POOL_COUNT + 1  # of the pools' centroids, and of the camera
_VECTOR_COUNT = _DIRECTION_COUNT + _POOL_COUNT
_INVARIANT_COUNT = (_DIRECTION_COUNT + _POOL_COUNT) ** 2 + 3 * _POOL_COUNT + 2
_MIXTURE_COUNT = 7  # linear combinations of the vectors
_OUTPUT_SIZES = (
    _MIXTURE_COUNT * _VECTOR_COUNT,
    _POOL_COUNT,
    _POOL_COUNT,
    3,
    3,
    1,
    DESCRIPTOR_WIDTH,
)


class PoseRegressor(nn.Module):
    radii: Tensor

    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        width, point_width = config.query_width, config.neighborhood_width
        channels = config.point_encoder.point_channels
        self._neighborhood_radius = config.neighborhood_radius
        radii = torch.tensor(_POOL_RADII).repeat(KEYFRAME_COUNT)[:, None]
        self.register_buffer("radii", radii, persistent=False)
        self.to_point_bias = nn.Linear(width, point_width)
        self.embed_neighbors = Float32Module(nn.Linear(channels + 5, point_width))
        self.mix_neighbors = nn.Linear(point_width, point_width)
        self.to_neighbor_logits = nn.Linear(point_width, _NEAR_POOL_COUNT)
        self.to_pool_queries = Float32Module(nn.Linear(width, len(_POOL_RADII) * channels))
        input_width = point_width + _INVARIANT_COUNT + width
        self.to_coefficients = make_mlp(input_width, 2 * width, width, sum(_OUTPUT_SIZES))

    def forward(
        self,
        encoder: PointFeatureEncoder,
        features: PointFeatures,
        logits: Tensor,
        queries: Tensor,
        viewpoint: Tensor,
        base_vectors: Tensor,
    ) -> Keypoints:
        """`base_vectors` [B, K, 3, 3]: the offset, y axis and z axis that ignore the scene."""
        anchor_indices = compute_argmax(logits)
        anchors = gather_points(features.points, anchor_indices)
        to_camera = viewpoint[:, None, :3] - anchors
        ranges = compute_norm(to_camera)
        to_camera = to_camera / ranges
        window = encoder.get_neighbor_indices(anchor_indices, ranges, self._neighborhood_radius)
        embedding, near = self._encode_neighborhoods(
            features, logits, queries, anchors, to_camera, *window
        )
        wide = self._pool_surroundings(features, queries, anchors)
        pools = PointMoments(*(torch.cat(pair, dim=2) for pair in zip(near, wide, strict=True)))

        centre = pools.centroids.mean(2, keepdim=True)
        spreads = (pools.centroids - centre) / _LENGTH_SCALE
        directions = torch.cat(
            [saturate_vectors(spreads[..., :2], 0.25), to_camera[:, :, None, :2]], 2
        )
        directors = pools.compute_directors()
        variances = pools.covariances.diagonal(0, 3, 4) / _LENGTH_SCALE**2
        charged = torch.cat([_multiply_complex(directions, directions), 2 * directors], dim=2)
        products = charged @ charged.mT  # of directors, among which each direction's counts too
        signed_products = torch.cat([directions, 2 * spreads[..., :2]], dim=2)
        products = torch.where(
            _get_upper_triangle(products), signed_products @ signed_products.mT, products
        )
        invariants = [
            products.flatten(2),
            spreads[..., 2],
            variances[..., :2].sum(3),
            variances[..., 2],
        ]
        invariants += [to_camera[..., 2:], (anchors[..., 2:] - encoder.table).div(0.06).tanh()]
        outputs = self.to_coefficients(
            torch.cat([embedding, torch.cat(invariants, 2).tanh(), queries], dim=2)
        )
        mixing, pool_gains, director_gains, heights, own_shift, log_scale, descriptor = (
            outputs.split(_OUTPUT_SIZES, dim=2)
        )

        vectors = mixing.unflatten(2, (_MIXTURE_COUNT, -1)) @ signed_products
        shift, reflected_shift, y_guess, z_part, reflected_z, first, second = vectors.unbind(2)
        director = 4 * (director_gains[:, :, None] @ directors)[:, :, 0] + _multiply_complex(
            first, second
        )
        director = saturate_vectors(director, 0.2)
        offsets, base_y, base_z = base_vectors.unbind(2)
        # A rough direction plus its reflection lies along the director, with the nearer sign.
        y_guess = base_y[..., :2] + y_guess
        y_axis = torch.cat(
            [y_guess + _reflect_vectors(y_guess, director), base_y[..., 2:] + heights[..., 1:2]], 2
        )
        y_axis = saturate_vectors(y_axis, 0.1)
        z_axis = base_z + torch.cat(
            [z_part + _reflect_vectors(reflected_z, director), heights[..., 2:]], 2
        )
        along = y_axis[..., :2]
        across = torch.cat([along[..., 1:], -along[..., :1]], dim=2)
        shift = shift + _reflect_vectors(reflected_shift, director)
        shift = shift + 4 * (own_shift[..., :1] * along + own_shift[..., 1:2] * across)
        shift = torch.cat([shift, heights[..., :1]], 2) + own_shift[..., 2:] * z_axis
        shift = shift + 4 * (pool_gains[:, :, None] @ spreads)[:, :, 0]
        return Keypoints(
            position=anchors + centre[:, :, 0] + offsets + _LENGTH_SCALE * shift,
            y_axis=y_axis,
            z_axis=z_axis,
            log_scale=4 * (log_scale / 2).tanh(),
            confidence=logits.logsumexp(2, keepdim=True).clamp(-20.0, 20.0),
            descriptor=4 * descriptor,
        )

    def _pool_surroundings(
        self, features: PointFeatures, queries: Tensor, anchors: Tensor
    ) -> PointMoments:
        """Moments [B, K, A] of all points around `anchors`, and relative to them."""
        pool_queries = 4 * self.to_pool_queries(queries).view(len(queries), len(self.radii), -1)
        centres = anchors.repeat_interleave(len(_POOL_RADII), dim=1)
        weights = compute_attention(features, pool_queries, centres, self.radii)
        centroids, covariances = compute_moments(weights, features.points)
        return PointMoments(
            *(x.unflatten(1, (KEYFRAME_COUNT, -1)) for x in (centroids - centres, covariances))
        )

    def _encode_neighborhoods(
        self,
        features: PointFeatures,
        heatmap_logits: Tensor,
        queries: Tensor,
        anchors: Tensor,
        to_camera: Tensor,
        indices: Tensor,
        is_inside: Tensor,
    ) -> tuple[Tensor, PointMoments]:
        """A PointNet over the points at `indices` [B, K, J]. Moments are relative to `anchors`."""
        relative = gather_points(features.points, indices) - anchors[:, :, None]
        relative = 3 * saturate_vectors(relative, 3 * _LENGTH_SCALE)
        is_valid = gather_points(features.usable[..., None], indices) * is_inside[..., None]
        logits = heatmap_logits.gather(2, indices)[..., None]
        logits = (logits - logits.amax(2, keepdim=True)).clamp(min=-20.0)
        inputs = [gather_points(features.cells.float(), indices), logits / 10, (logits / 2).exp()]
        inputs += [2 * relative[..., 2:], compute_norm(relative), relative @ to_camera[..., None]]
        x = self.embed_neighbors(torch.cat(inputs, dim=3)) + self.to_point_bias(queries)[:, :, None]
        x = self.mix_neighbors(x.relu()).relu().float() * is_valid
        weights = (
            (4 * self.to_neighbor_logits(x) + logits / 4 + ABSENT * (is_valid - 1)).softmax(2).mT
        )
        return (weights[:, :, :1] @ x)[:, :, 0], compute_moments(weights, _LENGTH_SCALE * relative)


def _multiply_complex(first: Tensor, second: Tensor) -> Tensor:
    (a, b), (c, d) = first.unbind(-1), second.unbind(-1)
    return torch.stack([a * c - b * d, a * d + b * c], dim=-1)


def _reflect_vectors(vectors: Tensor, director: Tensor) -> Tensor:
    """About the axis of a unit `director`."""
    (x, y), (cos, sin) = vectors.unbind(-1), director.unbind(-1)
    return torch.stack([cos * x + sin * y, sin * x - cos * y], dim=-1)


def _get_upper_triangle(matrices: Tensor) -> Tensor:
    indices = torch.arange(matrices.shape[-1], device=matrices.device)
    return indices[:, None] < indices
