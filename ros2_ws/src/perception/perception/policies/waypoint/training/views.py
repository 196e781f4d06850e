"""The cached views of many demonstrations, with their labels. Tokens stay on disk."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from perception.datasets.feature_cache import EpisodeFeatures, collate_scene
from perception.geometry import Array, compute_yaws
from perception.policies.modules.surfaces import mask_hand_points
from perception.policies.waypoint.training.demonstration import Demonstration
from perception.vision.scene import Scene

EMPTY_SLOT_AGE = 1e6  # seconds


class Example(NamedTuple):
    features: EpisodeFeatures
    demonstration: Demonstration
    instruction: str


def get_initial_points(features: EpisodeFeatures) -> Array:
    """[P, 3]: the points of an episode's first frame, excluding the hand's."""
    cameras = features.camera_positions.shape[1]
    hand_states = torch.from_numpy(features.hand_states[[0] * cameras])
    scene = _make_scene(
        [features.read_views(np.arange(cameras))],
        hand_states,
        torch.from_numpy(features.camera_positions[0]),
    )
    return scene.points[scene.usable > 0].numpy()


class ViewDataset:
    """Arrays have a row for each view: frame by frame, and camera by camera within a frame."""

    def __init__(self, examples: list[Example], waypoints: int, device: torch.device) -> None:
        self.examples, self.device = examples, device
        self._max_camera_count = max(
            features.camera_positions.shape[1] for features, *_ in examples
        )
        sizes = [features.camera_positions[..., 0].size for features, *_ in examples]
        self.starts = np.cumsum([0, *sizes])
        self.episode = np.repeat(np.arange(len(examples)), sizes)
        self._camera_positions = np.concatenate(
            [features.camera_positions.reshape(-1, 4) for features, *_ in examples]
        )
        parts = [self._compute_labels(index, waypoints) for index in range(len(examples))]
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        (
            self.times,
            self.hand_states,
            self.positions,
            self.yaws,
            self.needs_detection,
            self.steps,
        ) = columns[:6]
        self.memory_rows = columns[6]  # [views, R]: the rows in each view's memory bank, or -1
        self.usable_rows = np.flatnonzero(columns[7])
        ages = self.times[:, None] - self.times[self.memory_rows]
        self.ages = np.where(self.memory_rows >= 0, ages, EMPTY_SLOT_AGE)
        self._reversed_order = _find_reversible_strokes(
            [example.demonstration for example in examples], waypoints
        )

    def __len__(self) -> int:
        return len(self.episode)

    def to_tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)

    def sample_waypoint_order(self, rows: Array, rng: np.random.Generator) -> Array:
        """[rows, K]: waypoint indices, with a reversible stroke's ends swapped at random.

        Otherwise the detector would memorise each demonstration's direction.
        """
        order = self._reversed_order[self.episode[rows]]
        slots = np.arange(self.needs_detection.shape[1])
        is_pending = np.minimum(order, slots) >= self.steps[rows, None]
        return np.where(is_pending & (rng.random((len(rows), 1)) < 0.5), order, slots)

    def load_scene(self, rows: Array) -> Scene:
        records = [self._read_records(row, np.array([row])) for row in rows]
        return _make_scene(
            records,
            self.to_tensor(self.hand_states[rows]),
            self.to_tensor(self._camera_positions[rows]),
        )

    def get_history(self, rows: Array) -> tuple[Tensor, Array]:
        """The memory features of all earlier views in the rows' banks, and their ages [rows, R]."""
        earlier, ages = (x[rows, : -self._max_camera_count] for x in (self.memory_rows, self.ages))
        memory_features = [
            self._read_records(row, views[views >= 0], "patch_summaries")["patch_summaries"]
            for row, views in zip(rows, earlier, strict=True)
        ]
        return torch.from_numpy(np.concatenate(memory_features)).to(self.device).float(), ages

    def _read_records(self, row: int, views: Array, field: str | None = None) -> Array:
        episode = int(self.episode[row])
        return self.examples[episode].features.read_views(views - self.starts[episode], field)

    def _compute_labels(self, episode: int, waypoints: int) -> list[Array]:
        features, demonstration, _ = self.examples[episode]
        times, (count, cameras) = features.times, features.camera_positions.shape[:2]
        targets = demonstration.get_waypoint_poses(times, waypoints)
        slots = np.arange(self._max_camera_count)
        frames = np.column_stack([features.memory_indices, np.arange(count)])[..., None]
        rows = self.starts[episode] + frames * cameras + slots
        memories = np.where((frames >= 0) & (slots < cameras), rows, -1).reshape(count, -1)
        needs_detection = demonstration.needs_detection(times, waypoints)
        per_frame = [
            times,
            features.hand_states,
            targets[..., :3, 3],
            compute_yaws(targets),
            needs_detection,
        ]
        per_frame += [
            demonstration.get_step_indices(times),
            memories,
            demonstration.is_usable(times) & needs_detection.any(1),
        ]
        return [values.repeat(cameras, 0) for values in per_frame]


def _find_reversible_strokes(demonstrations: list[Demonstration], waypoints: int) -> Array:
    """[episodes, K]: each waypoint's own index, or that of the other end of its stroke."""
    order = np.tile(np.arange(waypoints), (len(demonstrations), 1))
    for k in range(waypoints - 1):
        strokes = [
            i
            for i, demonstration in enumerate(demonstrations)
            if demonstration.kinds[k : k + 2] == ("reach", "reach")
        ]
        displacements = np.array(
            [np.diff(demonstrations[i].waypoints[k : k + 2, :3, 3], axis=0)[0] for i in strokes]
        )
        if (
            strokes
            and np.linalg.norm(displacements.sum(0))
            < np.linalg.norm(displacements, axis=1).sum() / 2
        ):
            unpaired = [i for i in strokes if order[i, k] == k]
            order[unpaired, k : k + 2] = k + 1, k
    return order


def _make_scene(records: list[Array], hand_states: Tensor, camera_positions: Tensor) -> Scene:
    scene = collate_scene(records, camera_positions)
    return scene._replace(usable=mask_hand_points(scene.points, scene.usable, hand_states))
