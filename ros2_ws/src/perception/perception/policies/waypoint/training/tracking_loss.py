"""Tracker loss: which detections match the waypoint."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from perception.geometry import Array
from perception.policies.modules.layers import ABSENT, compute_norm
from perception.policies.waypoint.instruction_parser import Steps
from perception.policies.waypoint.keypoint_detector import CANDIDATES, KeypointDetection
from perception.policies.waypoint.network import PolicyNetwork
from perception.policies.waypoint.tracker import Waypoints
from perception.policies.waypoint.training.grounding_loss import attend_to_memory
from perception.policies.waypoint.training.keypoint_loss import compute_anchors
from perception.policies.waypoint.training.views import EMPTY_SLOT_AGE, ViewDataset

_BATCH_SIZE = 64
_MATCH_RADIUS = 0.025  # m from the true position within which a detection matches


class DetectionDataset:
    """The trained detector's detections of every view, grouped as the memory bank held them."""

    def __init__(self, network: PolicyNetwork, views: ViewDataset, steps: Tensor) -> None:
        self._network, self._views, self._steps = network, views, steps[:, :-2]
        detections = []
        with torch.no_grad():
            for rows in np.array_split(np.arange(len(views)), len(views) // 16 + 1):
                past = attend_to_memory(network.memory_attention, views, rows)
                embedding = network.memory_attention.complete_embedding(
                    self._get_steps(rows).embedding, past
                )
                detections.append(network.keypoint_detector(views.load_scene(rows), embedding)[1])
        self._detections = torch.cat(detections)

    def compute_loss(self, rng: np.random.Generator) -> Tensor:
        views = self._views
        rows = rng.choice(views.usable_rows, _BATCH_SIZE)
        anchors, (detections, ages) = self._compute_anchors(rows), self._get_detection_history(rows)
        detections, ages = _augment_detections(detections, ages, anchors)
        embedding = self._get_steps(rows).embedding
        hand_states = views.to_tensor(views.hand_states[rows])
        is_match, precision, *_ = self._network.tracker.score_detections(
            detections, ages, embedding, hand_states
        )

        error = KeypointDetection.from_packed(detections).position - anchors[:, :, None]
        is_valid = (is_match > -ABSENT / 2).float()
        matches = (compute_norm(error) < _MATCH_RADIUS).float() * is_valid
        classification_loss = (
            F.binary_cross_entropy_with_logits(is_match, matches, reduction="none") * is_valid
        )
        selection_loss = is_match.logsumexp(2) - (is_match - ABSENT * (1 - matches)).logsumexp(2)
        # The precision-weighted mean of the matches should be exact.
        mean = ((precision - ABSENT * (1 - matches)).softmax(2) * error).sum(2)
        loss = 3 * classification_loss.sum(2) / (is_valid.sum(2) + 1) + matches.amax(2) * (
            selection_loss + 100 * compute_norm(mean)
        )
        return (loss[..., 0] * views.to_tensor(views.needs_detection[rows])).mean()

    def track_waypoints(self, rows: Array) -> Waypoints:
        """The tracker's output for each row's memory bank, with no earlier track."""
        views, tracker, tracked = self._views, self._network.tracker, []
        for part in np.array_split(rows, len(rows) // _BATCH_SIZE + 1):
            (detections, ages), steps = self._get_detection_history(part), self._get_steps(part)
            hand_states = views.to_tensor(views.hand_states[part])
            with torch.no_grad():
                tracks = tracker(
                    F.pad(detections, (0, 0, 0, 1)), F.pad(ages, (0, 1)), steps, hand_states
                )
                tracked.append(tracker.compute_waypoints(tracks, steps, hand_states))
        return Waypoints(*map(torch.cat, zip(*tracked, strict=True)))

    def compute_errors(self) -> Array:
        """The distance in metres from the tracked to the true active waypoint, where detected."""
        views = self._views
        tracked = self.track_waypoints(np.arange(len(views)))
        distances = np.linalg.norm(tracked.position.cpu().numpy() - views.positions, axis=2)
        is_active = np.arange(distances.shape[1]) == views.steps[:, None]
        return np.asarray(
            distances[
                is_active & views.needs_detection & (tracked.is_visible[..., 0].cpu().numpy() > 0)
            ]
        )

    def _get_steps(self, rows: Array) -> Steps:
        return Steps.from_packed(self._steps[self._views.episode[rows]])

    def _compute_anchors(self, rows: Array) -> Tensor:
        views = self._views
        positions = views.to_tensor(views.positions[rows])
        yaws = views.to_tensor(views.yaws[rows])
        return compute_anchors(positions, yaws, self._get_steps(rows).offset)

    def _get_detection_history(self, rows: Array) -> tuple[Tensor, Tensor]:
        """Detections [B, K, R, fields] and their ages, but none from before an object was moved."""
        views = self._views
        past = views.memory_rows[rows]
        moved = np.abs(views.positions[past] - views.positions[rows, None]).max(3) > 0.003
        ages = np.where(moved, EMPTY_SLOT_AGE, views.ages[rows, :, None]).swapaxes(1, 2)
        detections = self._detections[past].transpose(1, 2).flatten(2, 3)
        return detections, views.to_tensor(ages.repeat(CANDIDATES, axis=2))


def _augment_detections(detections: Tensor, ages: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Appends a track, and adds the errors that training frames lack.

    These are detector noise, occlusion, and objects that are absent or moved by a person.
    """
    default_shape, device = (*anchors.shape[:2], 1), anchors.device

    def sample_uniform(low: float, high: float, shape: tuple[int, ...] = default_shape) -> Tensor:
        return torch.empty(shape, device=device).uniform_(low, high)

    def sample_shift(size: float) -> Tensor:
        return size * torch.randn_like(anchors) * anchors.new_tensor([1, 1, 0.3])

    position, confidence, *_ = KeypointDetection.from_packed(detections)  # views of `detections`
    is_match = compute_norm(position - anchors[:, :, None])[..., 0] < _MATCH_RADIUS
    is_valid = (confidence[..., 0] > 0) & (ages < EMPTY_SLOT_AGE)
    confidence_bias = torch.where(is_match, sample_uniform(-0.5, 0.1), sample_uniform(-0.1, 0.3))[
        ..., None
    ]
    confidence.add_((confidence_bias + 0.1 * torch.randn_like(confidence)) * (confidence > 0))
    position.add_(0.0015 * torch.randn_like(position))
    ages = ages * sample_uniform(0.3, 1.3)

    # The track usually matches, but may follow a distractor or not exist yet.
    def sample_detection(candidates: Tensor) -> Tensor:
        index = (candidates + torch.rand_like(ages)).argmax(2)[..., None, None]
        return detections.gather(2, index.expand(-1, -1, -1, detections.shape[3]))

    case = sample_uniform(0, 1)
    is_distractor = is_valid & ~is_match & (confidence[..., 0] > 0.5)
    is_mistaken = (case < 0.1) & is_distractor.any(2, keepdim=True)
    track = torch.where(
        is_mistaken[..., None],
        sample_detection(is_distractor),
        sample_detection(is_valid & is_match),
    )
    exists = (is_mistaken | (is_valid & is_match).any(2, keepdim=True)) & (case < 0.85)
    track[..., :3] += 0.002 * torch.randn_like(track[..., :3])
    detections = torch.cat([detections, track * exists[..., None]], dim=2)

    # The object was recently occluded or moved, or is absent.
    case, event_age = sample_uniform(0, 1), sample_uniform(0, 1) ** 2 * 4
    is_hidden = case < 0.2
    was_moved = (case >= 0.2) & (case < 0.4)
    is_absent = case > 0.92
    event_age = torch.where(was_moved, event_age / 4, event_age) + 0.01
    ages = torch.cat([ages, torch.where(is_hidden | was_moved, event_age, 0.1)], dim=2)
    is_match = torch.cat([is_match, ~is_mistaken], dim=2)
    is_outdated = is_match & was_moved & (ages >= event_age)
    is_outdated[..., -1:] &= sample_uniform(0, 1) < 0.5  # otherwise the track is updated
    ages[..., -1:] = torch.where(was_moved & ~is_outdated[..., -1:], 0.1, ages[..., -1:])
    displacement = F.normalize(sample_shift(1), dim=2) * sample_uniform(0.03, 0.15)
    detections[..., :3] += is_outdated[..., None] * displacement[:, :, None]
    lost = is_match & (is_absent | (is_hidden & (ages < event_age)))
    return detections, torch.where(lost, EMPTY_SLOT_AGE, ages)
