"""A data set of cached play recordings and their labels. Tokens stay on disk."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from perception.datasets.feature_cache import EpisodeFeatures, collate_scene
from perception.datasets.table_height import estimate_table_height
from perception.geometry import Array
from perception.policies.mpc.training.segmentation import SegmentedTrajectory
from perception.policies.mpc.training.track_labels import TrackLabels, compute_track_labels
from perception.utils.parallel import parallel_map
from perception.vision.scene import Scene


class PlayEpisode(NamedTuple):
    features: EpisodeFeatures
    trajectory: SegmentedTrajectory
    tracks: TrackLabels


class ViewIndex(NamedTuple):
    episode: int
    frame: int
    camera: int


class PlayDataset:
    def __init__(self, recordings: list[EpisodeFeatures], device: torch.device) -> None:
        self.device = device
        self.table_height = estimate_table_height(recordings)
        self.episodes = parallel_map(
            partial(_build_episode, self.table_height),
            recordings,
            "tracking",
            min_jobs_per_worker=100,
        )
        self._frame_counts = np.array([len(features.times) for features in recordings])

    def sample_views(self, rng: np.random.Generator, count: int) -> list[ViewIndex]:
        """Weights an episode by the square root of its length, since each is a distinct scene."""
        probabilities = np.sqrt(self._frame_counts) / np.sqrt(self._frame_counts).sum()
        episodes = rng.choice(len(probabilities), count, p=probabilities).tolist()
        shapes = (self.episodes[index].features.camera_positions.shape[:2] for index in episodes)
        return [
            ViewIndex(e, *rng.integers(shape)) for e, shape in zip(episodes, shapes, strict=True)
        ]

    def load_scene(self, views: list[ViewIndex]) -> Scene:
        records, camera_positions = [], []
        for episode, frame, camera in views:
            features = self.episodes[episode].features
            records.append(
                features.read_views(np.array([frame * features.camera_positions.shape[1] + camera]))
            )
            # a goal has no hand pose
            camera_positions.append(features.camera_positions[frame, camera] * (1, 1, 1, 0))
        return collate_scene(records, self.to_tensor(np.array(camera_positions)))

    def to_tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)


def _build_episode(table_height: float, features: EpisodeFeatures) -> PlayEpisode:
    trajectory = SegmentedTrajectory(features.trajectory)
    return PlayEpisode(
        features, trajectory, compute_track_labels(features, trajectory, table_height)
    )
