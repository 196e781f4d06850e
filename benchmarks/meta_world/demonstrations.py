"""Episodes of Meta-World's experts, as `EpisodeSource`s that render on first use."""

import json
from dataclasses import dataclass
from itertools import islice

import numpy as np

from benchmarks.meta_world.client import (
    MAX_EPISODE_STEPS,
    CameraParameters,
    RobotState,
    get_client,
)
from benchmarks.meta_world.conversions import (
    ACTION_REPEAT,
    STEP_SECONDS,
    make_labels,
    make_observation,
)
from benchmarks.meta_world.tasks import INSTRUCTIONS
from perception.datasets.episode_source import EpisodeMetadata, EpisodeReader, EpisodeSource
from perception.errors import PerceptionError
from perception.utils.cache import ensure_cache_entry
from perception.utils.files import compute_cache_key, get_cache_directory

DEMONSTRATION_COUNT = 25
DEMONSTRATION_SEEDS = range(1000)

_RECORDING_VERSION = 1  # increment when the same task and seed would give another recording
_LABEL_VERSION = 1  # increment when the same recording would give other observations or labels
_TRAINING_FRAME_INTERVAL = 2 * ACTION_REPEAT  # steps between the frames that the trainers keep
# The success tests have tolerances of several centimetres, so an expert is still moving when it
# passes one. Its episode continues until the hand is at rest.
_MIN_STEPS_AFTER_SUCCESS, _MAX_STEPS_AFTER_SUCCESS = 9, 30
_REST_TOLERANCE = 0.003  # m per policy step


@dataclass(frozen=True)
class Demonstration(EpisodeSource):
    task: str
    seed: int
    step_count: int
    frame_interval: int = _TRAINING_FRAME_INTERVAL

    @property
    def name(self):
        return f"{self.task} seed {self.seed}"

    def read_metadata(self):
        versions = _RECORDING_VERSION, _LABEL_VERSION
        return EpisodeMetadata(
            fingerprint=compute_cache_key([], self, versions, INSTRUCTIONS[self.task]),
            has_depth=True,
            frame_count=len(self._frame_steps),
            duration=self.step_count * STEP_SECONDS,
        )

    def open_reader(self):
        with self._open_recording() as recording:
            states, camera = (
                [RobotState(*x) for x in zip(*map(recording.get, RobotState._fields), strict=True)],
                CameraParameters(*json.loads(recording["camera"].item())),
            )
            images = zip(self._frame_steps, recording["colors"], recording["depths"], strict=True)
            labels = make_labels(states, recording["actions"], INSTRUCTIONS[self.task])
        observations = (
            make_observation(states[: step + 1], camera, color, depth)
            for step, color, depth in images
        )
        return EpisodeReader(observations, lambda: labels)

    def read_actions(self):
        """[step_count, 4]: the expert's."""
        with self._open_recording() as recording:
            return recording["actions"]

    @property
    def _frame_steps(self):
        return range(0, self.step_count, self.frame_interval)

    def _open_recording(self):
        path = _get_cache_path(self.task, ".npz", self)
        ensure_cache_entry([path], self._record_episode)
        return np.load(path)

    def _record_episode(self, path):
        client, images, is_success = get_client(), [], False
        client.reset(self.task, self.seed)
        for step in range(self.step_count):
            if step in self._frame_steps:
                images.append(client.render_images())
            is_success |= client.step()
        if not is_success:
            raise PerceptionError(f"The expert did not repeat its success in {self.name}.")
        colors, depths = zip(*images, strict=True)
        np.savez_compressed(
            path,
            colors=colors,
            depths=depths,
            actions=client.actions,
            camera=json.dumps(client.camera),
            **dict(zip(RobotState._fields, zip(*client.states, strict=True), strict=True)),
        )


def list_demonstrations(task, count=DEMONSTRATION_COUNT):
    """The first `count` episodes in which the expert succeeds. This renders nothing."""

    def write_index(path):
        episodes = ((seed, count_expert_steps(task, seed)) for seed in DEMONSTRATION_SEEDS)
        successes = list(islice((x for x in episodes if x[1]), count))
        if len(successes) < count:
            raise PerceptionError(
                f"The {task} expert succeeds in {len(successes)} episodes, and {count} are needed."
            )
        path.write_text(json.dumps(successes))

    ensure_cache_entry([path := _get_cache_path(task, ".json", count)], write_index)
    return [Demonstration(task, *fields) for fields in json.loads(path.read_text())]


def count_expert_steps(task, seed):
    """The demonstration's length, a multiple of `ACTION_REPEAT`. None if the expert fails."""
    client = get_client()
    client.reset(task, seed)
    if not any(client.step() for _ in range(MAX_EPISODE_STEPS)):
        return None
    for extra_step_count in range(1, _MAX_STEPS_AFTER_SUCCESS + 1):
        client.step()
        if extra_step_count >= _MIN_STEPS_AFTER_SUCCESS:
            motion = client.states[-1].position - client.states[-1 - ACTION_REPEAT].position
            if np.linalg.norm(motion) < _REST_TOLERANCE:
                break
    return len(client.actions) - len(client.actions) % ACTION_REPEAT


def _get_cache_path(task, suffix, settings):
    key = compute_cache_key([], _RECORDING_VERSION, settings)
    return get_cache_directory(f"meta-world/{task}") / f"{key}{suffix}"
