"""Grounding losses for the instruction parser and memory attention, trained before the detector.

Trained jointly, the parser and the detector would each need the other's output. The colour and
height measured at each waypoint supervise the parser directly.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from perception.geometry import Array
from perception.policies.modules.layers import rotate_about_z
from perception.policies.modules.surfaces import compute_squared_distances
from perception.policies.waypoint.instruction_parser import Steps
from perception.policies.waypoint.memory_attention import SUMMARY_SHAPE, MemoryAttention
from perception.policies.waypoint.network import PolicyNetwork
from perception.policies.waypoint.training.instruction_loss import InstructionDataset
from perception.policies.waypoint.training.views import EMPTY_SLOT_AGE, ViewDataset
from perception.vision.scene import compute_chroma

_BATCH_SIZE = 48
_VIEWS_PER_EPISODE = 6
_ATTRIBUTE_SIGMA = 0.01  # m
_MIN_FREE_SPACE, _MIN_LANDMARK_HEIGHT, _STATIC_TOLERANCE = 0.035, 0.02, 0.015  # m
_LANDMARK_RADIUS = 0.25  # m
_HEIGHT_SCALE = 0.05  # m of height with the weight of a saturated colour


def attend_to_memory(memory_attention: MemoryAttention, views: ViewDataset, rows: Array) -> Tensor:
    """Runs `memory_attention` on each row's memory bank."""
    memory_features, ages = views.get_history(rows)
    summaries = memory_features.new_zeros((*ages.shape, *SUMMARY_SHAPE))
    summaries[views.to_tensor(ages < EMPTY_SLOT_AGE).bool()] = memory_attention.summarize_view(
        memory_features
    )
    past: Tensor = memory_attention(summaries, views.to_tensor(ages))
    return past


class GroundingLoss:
    """Regresses each waypoint's attributes from its embedding."""

    def __init__(
        self, network: PolicyNetwork, views: ViewDataset, instructions: InstructionDataset
    ) -> None:
        self._parser, self._memory_attention = network.instruction_parser, network.memory_attention
        self._views, self._instructions = views, instructions
        labels = (
            _compute_waypoint_attributes(views, index, network.keypoint_detector.table)
            for index in range(len(views.examples))
        )
        self._attributes, self._offsets = map(torch.stack, zip(*labels, strict=True))
        self._needs_detection = views.to_tensor(views.needs_detection[views.starts[:-1]])

    def compute_language_loss(self, rng: np.random.Generator) -> Tensor:
        episodes = rng.integers(len(self._attributes), size=_BATCH_SIZE)
        parsed, loss = self._instructions.parse_batch(self._parser, episodes, rng)
        error: Tensor = (
            self._parser.to_attributes(parsed.embedding[:, :-2]) - self._attributes[episodes]
        )
        # A logarithmic loss, since the instruction does not determine every attribute.
        losses = (0.3 + error.abs()).log().sum(2) / 2
        losses = losses + 4 * (parsed.offset[:, :-2] - self._offsets[episodes]).abs().sum(2)
        return (
            loss
            + (losses * self._needs_detection[episodes]).sum()
            / self._needs_detection[episodes].sum()
        )

    def make_memory_loss(self) -> Callable[[np.random.Generator], Tensor]:
        """Oversamples the episodes whose colours the parser cannot predict.

        With uniform sampling, the attention's gate would saturate at 0 early in training.
        """
        views, starts = self._views, self._views.starts
        embeddings = Steps.from_packed(
            self._instructions.compute_steps(self._parser)[:, :-2]
        ).embedding

        def compute_unspecified_error(episodes: Array, embedding: Tensor) -> Tensor:
            error: Tensor = self._parser.to_attributes(embedding) - self._attributes[episodes]
            return (error[..., :3].square().sum(2) * self._needs_detection[episodes]).sum(1)

        weights = (
            compute_unspecified_error(np.arange(len(embeddings)), embeddings)
            .detach()
            .cpu()
            .double()
            .numpy()
            + 0.01
        )

        def compute_loss(rng: np.random.Generator) -> Tensor:
            episodes = rng.choice(len(embeddings), _BATCH_SIZE, p=weights / weights.sum())
            # Early frames, in which the hand's position does not reveal the target.
            frames = np.diff(starts)[episodes] * rng.uniform(0.1, 0.5, _BATCH_SIZE)
            past = attend_to_memory(
                self._memory_attention, views, starts[episodes] + frames.astype(int)
            )
            return compute_unspecified_error(
                episodes, self._memory_attention.complete_embedding(embeddings[episodes], past)
            ).mean()

        return compute_loss


def _compute_waypoint_attributes(
    views: ViewDataset, episode: int, table: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the waypoints' attributes [K, fields], and an estimate of `Steps.offset` [K, 3].

    The attributes are the surface's colour and height, the displacement from the previous
    waypoint, the waypoint's height, its index and the waypoint count.
    """
    start, stop = views.starts[episode : episode + 2]
    cameras = views.examples[episode].features.camera_positions.shape[1]
    rows = np.linspace(start, stop - cameras, _VIEWS_PER_EPISODE).astype(int)
    scene, positions = views.load_scene(rows), views.to_tensor(views.positions[rows])
    points = scene.points.flatten(1, 2)
    ignored = 1 - views.to_tensor(views.needs_detection[rows, :, None])
    distances = (
        compute_squared_distances(positions, points)
        + 1
        - scene.usable.flatten(1)[:, None]
        + ignored
    )
    weights = (-distances / (2 * _ATTRIBUTE_SIGMA**2)).transpose(0, 1).flatten(1).softmax(1)
    appearances = torch.cat(
        [compute_chroma(scene.colors), (scene.points[..., 2:] - table) / _HEIGHT_SCALE], dim=3
    ).flatten(0, 2)
    first, yaws = positions[0], views.to_tensor(views.yaws[start])
    inverse_yaws = torch.stack([yaws.cos(), -yaws.sin()], dim=1)
    displacements = rotate_about_z(first.diff(dim=0, prepend=first[:1]), inverse_yaws)

    events, offsets = views.examples[episode].demonstration.events, torch.zeros_like(first)
    before, after = (points[i][scene.usable[i].flatten() > 0] for i in (0, -1))
    for index, event in enumerate(events):
        if event.kind != "close":
            offsets[index] = _compute_landmark_offset(first[index], before, after, table)
    task_progress = first.new_tensor([(index / 2, len(events) / 2) for index in range(len(first))])
    attributes = torch.cat(
        [
            weights @ appearances,
            (displacements / 0.1).tanh(),
            2 * (first[:, 2:] - table) / _HEIGHT_SCALE,
            task_progress,
        ],
        dim=1,
    )
    return attributes, rotate_about_z(offsets, inverse_yaws)


def _compute_landmark_offset(
    waypoint: Tensor, before: Tensor, after: Tensor, table: Tensor
) -> Tensor:
    """For a waypoint in free space, its offset from the nearest static surface."""
    before, after = (x[(x - waypoint).norm(dim=1) < _LANDMARK_RADIUS] for x in (before, after))
    static_points = before[(torch.cdist(before, after) < _STATIC_TOLERANCE).any(1)]
    if ((waypoint - static_points).norm(dim=1) < _MIN_FREE_SPACE).any():
        return 0 * waypoint
    displacements = waypoint - static_points[static_points[:, 2] > table + _MIN_LANDMARK_HEIGHT]
    return displacements[displacements.norm(dim=1).argsort()[:10]].mean(0).nan_to_num()
