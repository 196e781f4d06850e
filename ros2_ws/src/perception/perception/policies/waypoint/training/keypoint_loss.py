"""Keypoint detector loss, from waypoint positions."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from perception.datasets.feature_cache import STATISTICS_VIEW_COUNT
from perception.datasets.table_height import estimate_table_height
from perception.policies.modules.layers import ABSENT, compute_norm, rotate_about_z
from perception.policies.modules.point_encoder import PointFeatureEncoder
from perception.policies.modules.surfaces import compute_squared_distances
from perception.policies.waypoint.instruction_parser import Steps
from perception.policies.waypoint.keypoint_detector import (
    NMS_RADIUS,
    KeypointDetection,
    KeypointHeatmap,
)
from perception.policies.waypoint.network import PolicyNetwork
from perception.policies.waypoint.tracker import Tracker, make_yaw_bins
from perception.policies.waypoint.training.grounding_loss import attend_to_memory
from perception.policies.waypoint.training.views import ViewDataset

_BATCH_SIZE = 24
_WAYPOINTS_PER_VIEW = 3
_SIGMA, _INITIAL_SIGMA = 0.011, 0.08  # m, of the Gaussian target
_MAX_TRANSLATION = 0.1  # m of random horizontal translation, so that positions are not memorised
_YAW_SIGMA = 0.1  # rad
_EMBEDDING_NOISE = 0.1  # standard deviation; an embedding's components are of order 1
_DROPOUT, _DROPOUT_EPISODE_LIMIT = 0.5, 500  # of the features; it falls to 0 at the limit


def fit_statistics(
    detector: PointFeatureEncoder, views: ViewDataset, keep_features: bool = False
) -> None:
    """Sets the table height and, unless `keep_features`, the feature normalisation."""
    scene = views.load_scene(
        np.random.default_rng(0).choice(views.usable_rows, STATISTICS_VIEW_COUNT)
    )
    if not keep_features:
        detector.set_feature_statistics(scene)
    detector.table.fill_(estimate_table_height([example.features for example in views.examples]))


def extend_allowed_yaws(tracker: Tracker, views: ViewDataset) -> None:
    """Adds the demonstrated yaws to those that `tracker` already allows."""
    demonstrated_yaws = _make_yaw_distribution(views.to_tensor(views.yaws[views.starts[:-1]])).amax(
        (0, 1)
    )
    tracker.yaw_prior.masked_fill_(demonstrated_yaws > 1e-4, 0)


def compute_anchors(positions: Tensor, yaws: Tensor, offsets: Tensor) -> Tensor:
    """The surface points from which the waypoints are offset."""
    return positions - rotate_about_z(offsets, torch.stack([yaws.cos(), yaws.sin()], dim=-1))


class KeypointLoss:
    """A waypoint's anchor surface is unlabelled.

    The target heatmap starts wide and converges on the surface that best predicts the waypoint.
    The parser's offset covers the remaining displacement.
    """

    def __init__(self, network: PolicyNetwork, views: ViewDataset, steps: Tensor) -> None:
        """`steps` has a row per demonstration."""
        self._network = network
        self._views = views
        self._embeddings = Steps.from_packed(steps).embedding

    def __call__(self, rng: np.random.Generator) -> Tensor:
        network, views = self._network, self._views
        rows = rng.choice(views.usable_rows, _BATCH_SIZE)
        needs_detection = views.needs_detection[rows]
        selection = (
            np.arange(_BATCH_SIZE)[:, None],
            (rng.random(needs_detection.shape) - needs_detection).argsort(1)[
                :, :_WAYPOINTS_PER_VIEW
            ],
        )
        text_embedding = self._embeddings[views.episode[rows]][selection]
        text_embedding = text_embedding + _EMBEDDING_NOISE * torch.randn_like(text_embedding)
        with torch.no_grad():
            embedding = network.memory_attention.complete_embedding(
                text_embedding, attend_to_memory(network.memory_attention, views, rows)
            )

        labels = rows[:, None], views.sample_waypoint_order(rows, rng)[selection]
        scene, yaws = views.load_scene(rows), views.to_tensor(views.yaws[labels])
        translation = views.to_tensor(
            rng.uniform(-1, 1, (_BATCH_SIZE, 1, 3)) * (_MAX_TRANSLATION, _MAX_TRANSLATION, 0.003)
        )
        viewpoint = scene.viewpoint + F.pad(translation[:, 0], (0, 1))
        if (dropout_rate := _DROPOUT * (1 - len(views.examples) / _DROPOUT_EPISODE_LIMIT)) > 0:
            mean = network.keypoint_detector.feature_mean
            scene = scene._replace(
                features=mean + F.dropout1d((scene.features - mean).mT, dropout_rate).mT
            )
        heatmap = network.keypoint_detector.compute_heatmap(
            scene._replace(points=scene.points + translation[:, None], viewpoint=viewpoint),
            embedding,
        )
        offsets, sigma_logit = network.instruction_parser.predict_anchor(text_embedding)
        anchors = compute_anchors(
            views.to_tensor(views.positions[labels]) + translation, yaws, offsets
        )
        sigma = _SIGMA + 2 * _INITIAL_SIGMA * sigma_logit.sigmoid()

        losses = self._compute_loss(heatmap, viewpoint, anchors, sigma, yaws)
        # Prefer the nearer of two equally predictive surfaces.
        losses = losses + compute_norm(offsets)[..., 0]
        weights = views.to_tensor(needs_detection[selection])
        return (losses * weights).sum() / weights.sum()

    def _compute_loss(
        self,
        heatmap: KeypointHeatmap,
        viewpoint: Tensor,
        anchors: Tensor,
        sigma: Tensor,
        yaws: Tensor,
    ) -> Tensor:
        distances = compute_squared_distances(anchors, heatmap.points) + (
            1 - heatmap.usable[:, None]
        )
        gaussian = -distances / (2 * sigma**2)
        with torch.no_grad():
            visible = (distances.amin(2).sqrt() < 0.005 + 1.6 * sigma[..., 0]).float()
            convergence = (_SIGMA / sigma[..., 0]) ** 2
            target = gaussian.softmax(2)
            # The heatmap's peak at the waypoint, and its highest peak elsewhere.
            distant_logits = heatmap.logits - ABSENT * (distances < (NMS_RADIUS + sigma) ** 2)
            peaks = torch.stack(
                [(heatmap.logits + gaussian / 2).argmax(2), distant_logits.argmax(2)], 2
            )
        # includes a logit of 0 for "not visible"
        log_partition = F.softplus(heatmap.logits.logsumexp(2))
        likelihood = (
            (heatmap.logits + gaussian).logsumexp(2)
            - log_partition
            - 2 * (sigma[..., 0] / _SIGMA).log()
        )
        fit = (target * heatmap.logits.clamp(min=-50)).sum(2) - log_partition

        detections = self._network.keypoint_detector.extract_detections(heatmap, peaks, viewpoint)
        positive, negative = (
            KeypointDetection.from_packed(packed) for packed in detections.unbind(2)
        )
        error = (compute_norm(positive.position - anchors)[..., 0] * 100).clamp(max=5)
        log_scale = positive.log_uncertainty[..., 0]
        log_yaw = (
            self._network.tracker.compute_yaw_logits(positive.yaw).log_softmax(2).clamp(min=-30)
        )
        yaw = -(_make_yaw_distribution(yaws) * log_yaw).sum(2)
        positive_logit, negative_logit = (
            6 * (x.confidence[..., 0] - 1).clamp(min=-5) for x in (positive, negative)
        )
        refinement_loss = (
            error
            + 0.2 * (error.detach() / log_scale.exp() + log_scale)
            + F.softplus(-positive_logit)
        )
        visible_loss = (
            -likelihood.clamp(min=-50) + 0.5 * yaw + convergence * (refinement_loss - 0.5 * fit)
        )
        return visible * visible_loss + convergence * (
            (1 - visible) * 0.3 * log_partition + 0.5 * F.softplus(negative_logit)
        )


def _make_yaw_distribution(yaws: Tensor) -> Tensor:
    """A distribution over the yaw's bins around each yaw."""
    return ((yaws[..., None] - make_yaw_bins().to(yaws.device)).cos() / _YAW_SIGMA**2).softmax(-1)
