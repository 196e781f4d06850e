"""Attention pooling of measured points. B is views, Q queries and P points."""

from typing import NamedTuple

import torch
from torch import Tensor

from perception.policies.modules.layers import ABSENT
from perception.policies.modules.point_encoder import PointFeatures


class PointMoments(NamedTuple):
    centroids: Tensor  # [..., 3]
    covariances: Tensor  # [..., 3, 3]

    def compute_directors(self) -> Tensor:
        """[..., 2]: each horizontal principal axis at twice its angle, times the elongation."""
        xx, xy, yy = (self.covariances[..., i, j] for i, j in ((0, 0), (0, 1), (1, 1)))
        return torch.stack([xx - yy, 2 * xy], dim=-1) / (xx + yy + 1e-4)[..., None]


def compute_attention(
    features: PointFeatures, queries: Tensor, centres: Tensor, radii: Tensor
) -> Tensor:
    """[B, Q, P] weights: a softmax over the points' features, with a Gaussian spatial prior.

    The prior's squared distance is expanded, so that all logits come from one matrix product.
    """
    points = features.points
    squares = points.square().sum(2, keepdim=True) + ABSENT * (1 - features.usable[..., None])
    keys = torch.cat([features.cells.float(), points, squares], dim=2)
    precision = radii.square().reciprocal().expand_as(centres[..., :1])
    queries = torch.cat([queries, 2 * precision * centres, -precision], dim=2)
    return (queries @ keys.mT).softmax(2)


def compute_moments(weights: Tensor, points: Tensor) -> PointMoments:
    """From `weights` [..., Q, P] and `points` [..., P, 3]."""
    products = (points[..., None] * points[..., None, :]).flatten(-2)
    centroids, second_moments = (weights @ torch.cat([points, products], -1)).split([3, 9], -1)
    covariances = (
        second_moments.unflatten(-1, (3, 3)) - centroids[..., None] * centroids[..., None, :]
    )
    return PointMoments(centroids, covariances)
