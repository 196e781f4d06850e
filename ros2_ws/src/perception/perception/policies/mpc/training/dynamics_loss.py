"""The push dynamics model's loss, from actions and object tracks. It needs no images."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from perception.errors import PerceptionError
from perception.geometry import Array
from perception.policies.modules.layers import compute_norm, rotate_about_z
from perception.policies.mpc.push_dynamics import PushDynamicsModel
from perception.policies.mpc.training.dataset import PlayDataset, PlayEpisode

_TARGET_WINDOW_COUNT = 50_000
_BATCH_SIZE, _NEGATIVE_COUNT = 192, 64
_NEAR_DISTANCE = 0.07  # m from the hand's path; more distant objects are subsampled
_POSITION_NOISE = 0.002  # m, to match the detector's error


class PushDynamicsLoss:
    def __init__(
        self, dynamics: PushDynamicsModel, dataset: PlayDataset, horizon: int, seed: int
    ) -> None:
        self._dynamics, rng = dynamics, np.random.default_rng(seed)
        frame_count = sum(len(episode.features.times) for episode in dataset.episodes)
        repeat_count = int(np.clip(_TARGET_WINDOW_COUNT // frame_count, 1, 20))
        examples = [
            _build_examples(e, horizon, dataset.table_height, rng)
            for e in dataset.episodes
            for _ in range(repeat_count)
        ]
        self._columns = [
            dataset.to_tensor(np.concatenate(column)) for column in zip(*examples, strict=True)
        ]
        displacements, is_known = self._columns[3:]
        if not len(displacements):
            raise PerceptionError(
                "No movable object is visible in these bags. Record with objects on the table."
            )
        repeats = (
            1 + 2 * (compute_norm(displacements)[..., 0] * is_known > 0.015).any(1).cpu().numpy()
        )
        self._rows = np.repeat(np.arange(len(repeats)), repeats)

    def __call__(self, rng: np.random.Generator) -> Tensor:
        rows = torch.as_tensor(rng.choice(self._rows, _BATCH_SIZE))
        actions, object_position, object_attributes, displacements, is_known = (
            column[rows] for column in self._columns
        )
        # Augment by mirroring in y, under which the dynamics are symmetric.
        y_sign = 1 - 2 * (torch.rand_like(object_position[..., :1]) < 0.5)
        mirror = torch.cat([y_sign**2, y_sign, y_sign**2, y_sign, y_sign**2], dim=2)
        actions, displacements = actions * mirror, displacements * mirror[..., :3]
        object_position = object_position * mirror[..., :3] + _POSITION_NOISE * torch.randn_like(
            object_position
        )

        actions, object_attributes = (
            torch.cat([x, x[:_NEGATIVE_COUNT]]) for x in (actions, object_attributes)
        )
        object_position = torch.cat(
            [
                object_position,
                _sample_negative_positions(
                    object_position[:_NEGATIVE_COUNT], actions[:_NEGATIVE_COUNT, :1, :3]
                ),
            ]
        )
        prediction = self._dynamics(
            actions[:, :1], actions[:, 1:], object_position, object_attributes
        )
        errors = [
            compute_norm(predicted[:_BATCH_SIZE] - displacements)[..., 0] * 100
            for predicted in prediction.displacements
        ]
        # A robust loss: labels have millimetres of noise, and a few belong to another object.
        losses = sum(
            k * (1 + (error / 3).square()).log() + error / 4 for k, error in enumerate(errors, 1)
        )
        positive_logits, negative_logits = prediction.feasibility.split(
            [_BATCH_SIZE, _NEGATIVE_COUNT]
        )
        feasibility_loss = F.softplus(-positive_logits).mean() + F.softplus(negative_logits).mean()
        return (losses * is_known).sum() / (is_known.sum() + 1) + 2 * feasibility_loss


def _sample_negative_positions(object_position: Tensor, hand: Tensor) -> Tensor:
    """Perturbs `object_position`, as if the actions came from another scene.

    Its distance from a nearby `hand` is preserved, so that only the actions identify a negative.
    """
    offset = object_position - hand
    distance = compute_norm(offset[..., :2])
    angle = 0.035 * torch.randn_like(distance) / distance.clamp(min=0.02)
    radial_noise = (
        0.035 * torch.randn_like(distance) * (compute_norm(offset) > 0.1) / distance.clamp(min=0.03)
    )
    rotated = rotate_about_z(offset, torch.cat([angle.cos(), angle.sin()], dim=2))
    return hand + rotated * (1 + F.pad(radial_noise.expand(-1, -1, 2), (0, 1)))


def _build_examples(
    episode: PlayEpisode, horizon: int, table_height: float, rng: np.random.Generator
) -> tuple[Array, ...]:
    """Returns examples that pair each frame's action sequence [1 + H, 5] with an object.

    The columns are actions, start positions, object attributes, displacements and a validity mask.
    """
    features, trajectory, (positions, is_exact) = episode
    times, frame_count = features.times, len(features.times)
    # Steps end at corners and at a subset of frames; occasionally at a random time, or with zero
    # length.
    random_times = times[:, None] + rng.uniform(0, (0.15, 2), (frame_count, 2))
    knots = np.c_[
        np.tile(np.r_[trajectory.corner_times, times, trajectory.corner_times], (frame_count, 1)),
        random_times,
    ]
    keep_probabilities = np.r_[
        np.ones(len(trajectory.corner_times)),
        np.zeros(frame_count),
        np.full(len(trajectory.corner_times), 0.05),
    ]
    keep_probabilities = np.tile(np.r_[keep_probabilities, 0.25, 0.25], (frame_count, 1))
    keep_probabilities[
        :, len(trajectory.corner_times) : len(trajectory.corner_times) + frame_count
    ] = rng.uniform(0.1, 1, (frame_count, 1))
    is_kept = (rng.random(knots.shape) < keep_probabilities) & (knots > times[:, None])
    knots = np.pad(np.where(is_kept, knots, np.inf), ((0, 0), (0, horizon)), constant_values=np.inf)
    knots = np.sort(knots, axis=1)[:, :horizon].clip(max=times[-1])
    actions = trajectory.interpolate_actions(np.c_[times, knots])

    end_frames = np.searchsorted(times, knots)
    is_stationary = (positions[end_frames] == positions[(end_frames - 1).clip(0)]).all(3)
    is_known = is_exact[end_frames] & (is_stationary | (times[end_frames] == knots)[..., None])
    is_known &= (knots > times[:, None])[..., None]
    path_points = (
        actions[:, :-1, None, :3] + np.diff(actions[..., :3], axis=1)[:, :, None] * np.c_[0:1:6j]
    )
    distances = np.linalg.norm(
        path_points.reshape(frame_count, -1, 1, 3) - positions[:, None], axis=3
    ).min(1)
    is_selected = (distances < _NEAR_DISTANCE) | (rng.random(distances.shape) < 0.04)
    frame_indices, object_indices = np.nonzero(is_exact & is_selected & is_known.any(1))
    start_positions = positions[frame_indices, object_indices][:, None]
    object_attributes = np.stack(
        [
            start_positions[..., 2] - table_height,
            trajectory.is_grasping_at(times)[frame_indices, None],
        ],
        axis=2,
    )
    displacements = np.nan_to_num(
        positions[end_frames[frame_indices], object_indices[:, None]] - start_positions
    )
    return (
        actions[frame_indices],
        start_positions,
        object_attributes,
        displacements,
        is_known[frame_indices, :, object_indices],
    )
