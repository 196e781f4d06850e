"""The detector's loss. Joint states label the hand, and offline tracks label the objects."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from perception.policies.modules.layers import ABSENT, compute_norm
from perception.policies.modules.surfaces import compute_squared_distances, mask_hand_points
from perception.policies.mpc.actions import GRASPED_OBJECT_OFFSET
from perception.policies.mpc.object_detector import (
    MAX_OBJECT_COUNT,
    DetectorFeatures,
    ObjectDetector,
)
from perception.policies.mpc.training.dataset import PlayDataset
from perception.policies.mpc.training.track_labels import MIN_OBJECT_HEIGHT
from perception.vision.scene import unpack_hand

# views per batch; objects per view whose position is refined
_BATCH_SIZE, _REFINED_OBJECT_COUNT = 16, 4
_POSITIVE_RADIUS, _NEGATIVE_RADIUS = 0.04, 0.055  # m from an object's centre
_PALM_OFFSET = 0.075  # m from the fingertips to the centre of the hand's body
_MAX_TRANSLATION = 0.1  # m of random horizontal translation, so that positions are not memorised
_PADDING_POSITION = 9.0  # m


class DetectionLoss:
    def __init__(self, detector: ObjectDetector, dataset: PlayDataset) -> None:
        self._detector, self._dataset = detector, dataset

    def __call__(self, rng: np.random.Generator) -> Tensor:
        dataset, views = self._dataset, self._dataset.sample_views(rng, _BATCH_SIZE)
        positions = np.full((_BATCH_SIZE, MAX_OBJECT_COUNT, 3), np.nan)
        is_exact = np.zeros((_BATCH_SIZE, MAX_OBJECT_COUNT))
        hands, actions = [], []
        for row, (episode, frame, _) in enumerate(views):
            features, trajectory, tracks = dataset.episodes[episode]
            actions.append(trajectory.interpolate_actions(features.times[frame]))
            hands.append(features.hand_states[frame])
            # Objects near the hand come first: they matter most, and are hardest to detect.
            distances = np.linalg.norm(tracks.positions[frame] - actions[-1][:3], axis=1)
            order = np.argsort(distances.clip(max=0.12) + 0.01 * rng.random(len(distances)))[
                :MAX_OBJECT_COUNT
            ]
            positions[row, : len(order)] = tracks.positions[frame, order]
            is_exact[row, : len(order)] = tracks.is_exact[frame, order]

        scene, hand, action = (
            dataset.load_scene(views),
            *(dataset.to_tensor(np.array(x)) for x in (hands, actions)),
        )
        is_off_hand = mask_hand_points(scene.points, scene.usable, hand)
        is_off_hand = self._detector.to_raster_order(is_off_hand[..., None])[:, None, :, 0]
        translation = dataset.to_tensor(
            rng.uniform(-1, 1, (_BATCH_SIZE, 1, 3)) * (_MAX_TRANSLATION, _MAX_TRANSLATION, 0.003)
        )
        camera = scene.viewpoint + F.pad(translation[:, 0], (0, 1))
        detector_features = self._detector.extract_features(
            scene._replace(points=scene.points + translation[:, None], viewpoint=camera)
        )
        objects = dataset.to_tensor(np.nan_to_num(positions, nan=_PADDING_POSITION))
        is_grasped = (
            compute_norm(objects - action[:, None, :3] - dataset.to_tensor(GRASPED_OBJECT_OFFSET))
            < 0.005
        )
        palm = action[:, :3] - _PALM_OFFSET * unpack_hand(hand)[0][:, :, 2] + translation[:, 0]
        return self._compute_object_loss(
            detector_features,
            objects + translation,
            dataset.to_tensor(is_exact),
            is_off_hand + is_grasped,
        ) + self._compute_hand_loss(
            detector_features, action + F.pad(translation[:, 0], (0, 2)), palm
        )

    def _compute_object_loss(
        self, features: DetectorFeatures, positions: Tensor, is_exact: Tensor, is_eligible: Tensor
    ) -> Tensor:
        logits = features.logits[:, :1]
        with torch.no_grad():
            distances_squared = compute_squared_distances(positions, features.points)
            height = features.points[:, None, :, 2]
            is_in_height_range = (height > self._detector.table + MIN_OBJECT_HEIGHT) & (
                height < positions[..., 2:] + 0.01
            )
            is_positive = (
                is_in_height_range
                & (distances_squared < _POSITIVE_RADIUS**2)
                & (is_eligible * features.valid[:, None] > 0)
            )
            visible = is_positive.any(2).float()
            prior = -distances_squared / (2 * 0.015**2) - ABSENT * ~is_positive
            prior = prior - prior.amax(2, keepdim=True)
            is_negative = ~(is_in_height_range & (distances_squared < _NEGATIVE_RADIUS**2)).any(
                1, keepdim=True
            )
            gumbel = -torch.empty_like(logits).exponential_().log()
            positive_peaks = (logits + prior / 2 + gumbel / 2)[:, :_REFINED_OBJECT_COUNT].argmax(2)
            negative_peak = (
                logits - ABSENT * (distances_squared.amin(1, keepdim=True) < _NEGATIVE_RADIUS**2)
            ).argmax(2)
        heatmap_loss = (F.softplus(-(logits + prior).logsumexp(2)) * visible).sum()
        heatmap_loss = (heatmap_loss + (F.softplus(logits) * is_negative).sum()) / (
            visible.sum() + 1
        )

        detections = self._detector.detect_objects(
            features, torch.cat([positive_peaks, negative_peak], dim=1)
        )
        error = compute_norm(detections.position[:, :-1] - positions[:, :_REFINED_OBJECT_COUNT])
        losses = (
            _compute_localization_loss(error, detections.uncertainty[:, :-1])[..., 0]
            * is_exact[:, :_REFINED_OBJECT_COUNT]
        )
        losses = (losses + F.softplus(-detections.presence[:, :-1, 0]).clamp(max=20)) * visible[
            :, :_REFINED_OBJECT_COUNT
        ]
        false_positive_loss = F.softplus(detections.presence[:, -1]).sum()
        return heatmap_loss + (losses.sum() + false_positive_loss) / (
            visible[:, :_REFINED_OBJECT_COUNT].sum() + 1
        )

    def _compute_hand_loss(
        self, features: DetectorFeatures, action: Tensor, palm: Tensor
    ) -> Tensor:
        logits = features.logits[:, 1]
        with torch.no_grad():
            distances_squared = (
                compute_squared_distances(palm[:, None], features.points)[:, 0] + 1 - features.valid
            )
            visible = ((distances_squared < 0.07**2).sum(1) >= 6).float()
            prior = -distances_squared / (2 * 0.02**2)
            prior = prior - prior.amax(1, keepdim=True)
            gumbel = -torch.empty_like(logits).exponential_().log()
            peak = (logits + visible[:, None] * prior / 4 + gumbel).argmax(1, keepdim=True)
        log_partition = F.softplus(logits.logsumexp(1))  # includes a logit of 0 for "not visible"
        heatmap_loss = log_partition - visible * (logits + prior).logsumexp(1).clamp(min=-50)

        detections, double_yaw = self._detector.detect_hand(features, peak), 2 * action[:, 3:4]
        losses = (
            2
            * _compute_localization_loss(
                compute_norm(detections.position - action[:, :3]), detections.uncertainty
            )
            + 2
            * compute_norm(
                detections.double_yaw - torch.cat([double_yaw.cos(), double_yaw.sin()], dim=1)
            )
            + F.binary_cross_entropy_with_logits(detections.closed, action[:, 4:], reduction="none")
        )
        presence_loss = F.softplus(detections.presence[:, 0].clamp(min=-20) * (1 - 2 * visible))
        return (0.5 * heatmap_loss + 0.5 * presence_loss + visible * losses[:, 0]).mean()


def _compute_localization_loss(error: Tensor, uncertainty: Tensor) -> Tensor:
    error_cm = (100 * error).clamp(max=15)
    return error_cm + 0.2 * (error_cm.detach() / (100 * uncertainty) + (100 * uncertainty).log())
