"""The demonstrations' frames and labels, concatenated for batching.

R is frames with their augmented copies, V the most cameras in an episode, and S label samples.
"""

import numpy as np
import torch
from torch import Tensor

from perception.datasets.feature_cache import collate_scene
from perception.geometry import Array
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.training.labels import (
    SAMPLE_PERIOD,
    MotionLabels,
    compute_labels,
    find_failed_grasps,
)
from perception.policies.language.sentence_encoder import SentenceEncoder, TokenEmbeddings
from perception.policies.training_data import LabelledEpisode
from perception.vision.scene import Scene

_MIN_FRAME_WEIGHT = 0.15  # of a frame in a pause, relative to one in motion


class DenseDataset:
    def __init__(
        self, demonstrations: list[LabelledEpisode], config: DenseConfig, device: torch.device
    ) -> None:
        self.episodes = episodes = [x.features for x in demonstrations]
        self.device = device
        failed_grasps = [find_failed_grasps(x.trajectory) for x in episodes]
        if all(failed_grasps):  # then the repetition is part of the task
            failed_grasps = [[] for _ in episodes]
        labels = [
            compute_labels(
                x.trajectory, x.commanded_trajectory, config, failures, x.correction_spans
            )
            for x, failures in zip(episodes, failed_grasps, strict=True)
        ]
        self.labels = MotionLabels(*map(np.concatenate, zip(*labels, strict=True)))
        sample_counts = np.array([len(x.hands) for x in labels])
        row_counts = np.array([len(x.times) for x in episodes])
        self._first_rows = np.cumsum(row_counts) - row_counts

        # The following have one entry for each of the R frames.
        self.episode_indices = indices = np.repeat(np.arange(len(episodes)), row_counts)
        self.times = np.concatenate([x.times for x in episodes]).astype("f4")
        self.hands = np.concatenate([x.hand_states for x in episodes])
        self.view_counts = np.array([x.camera_positions.shape[1] for x in episodes])[indices]
        self._first_samples = (np.cumsum(sample_counts) - sample_counts)[indices]
        self._last_samples = self._first_samples + sample_counts[indices] - 1
        self.samples = self._clip_samples(
            self._first_samples + np.round(self.times / SAMPLE_PERIOD).astype(int), np.s_[:]
        )
        memory_rows = np.concatenate([x.memory_indices for x in episodes])
        self.memory_rows = np.where(
            memory_rows < 0, -1, memory_rows + self._first_rows[indices, None]
        )
        is_done = self.labels.is_done[self.samples]
        self.weights = self.labels.has_keyframes[self.samples] * np.maximum(
            self.labels.time_rates[self.samples], _MIN_FRAME_WEIGHT * (1 + is_done)
        )

        sentences, sentence_indices = np.unique(
            [x.instruction for x in demonstrations], return_inverse=True
        )
        self.sentence_indices = sentence_indices[indices]
        self.sentence_tokens: TokenEmbeddings | None = None
        if not config.language.only_example:
            tokens = SentenceEncoder(config.language)(sentences.tolist())
            self.sentence_tokens = TokenEmbeddings(*(x.to(device) for x in tokens))

    def __len__(self) -> int:
        return len(self.times)

    def sample_rows(self, rng: np.random.Generator, count: int, mask: Array | None = None) -> Array:
        weights = self.weights if mask is None else self.weights * mask
        return rng.choice(len(self), count, p=weights / weights.sum())

    def jitter_samples(self, rows: Array, rng: np.random.Generator, max_shift: int) -> Array:
        """Label samples near the frames in time, within the same segment."""
        samples = self.samples[rows]
        shifted = self._clip_samples(
            samples + rng.integers(-max_shift, max_shift + 1, len(rows)), rows
        )
        is_same_segment = self.labels.segments[shifted] == self.labels.segments[samples]
        return np.where(is_same_segment & self.labels.has_action[shifted], shifted, samples)

    def load_scene(self, rows: Array, cameras: Array) -> Scene:
        records, viewpoints = [], []
        for row, camera in zip(rows, cameras, strict=True):
            index = self.episode_indices[row]
            episode, frame = self.episodes[index], row - self._first_rows[index]
            records.append(episode.read_views(np.array([frame * self.view_counts[row] + camera])))
            viewpoints.append(episode.camera_positions[frame, camera])
        return collate_scene(records, self.to_tensor(np.array(viewpoints)))

    def load_patch_summaries(self, rows: Array, cameras: Array) -> tuple[Tensor, Tensor]:
        """[B, F, N, fields] of the bank's frames and then the row's, and [B, F]: 1 if empty."""
        frames = np.c_[self.memory_rows[rows], rows]
        is_empty = frames < 0
        frames = np.where(is_empty, rows[:, None], frames)
        indices = self.episode_indices[rows]
        views = (frames - self._first_rows[indices, None]) * self.view_counts[rows, None]
        summaries = [
            self.episodes[index].read_views(view_indices, "patch_summaries")["patch_summaries"]
            for index, view_indices in zip(indices, views + cameras[:, None], strict=True)
        ]
        return torch.from_numpy(np.stack(summaries)).to(self.device).float(), self.to_tensor(
            is_empty
        )

    def to_tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array, "f4")).to(self.device)

    def _clip_samples(self, samples: Array, rows: Array | slice) -> Array:
        return np.asarray(samples.clip(self._first_samples[rows], self._last_samples[rows]))
