"""`perception calibrate`: from a stream of observations to each camera's pose."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from perception.calibration.eye_in_hand import calibrate_eye_in_hand
from perception.calibration.eye_to_hand import calibrate_eye_to_hand
from perception.calibration.result import CalibrationResult
from perception.config.calibration_files import ExtrinsicsConfig
from perception.config.rig import CameraConfig, SensorsConfig
from perception.errors import PerceptionError
from perception.robots.robot_model import RobotModel
from perception.types import SECOND, Frame, Observation

S = TypeVar("S", bound=SensorsConfig)

_MAX_SAMPLE_COUNT = 20  # each holds its frames in memory
_MIN_JOINT_DISTANCE = 0.12  # rad, over all joints


def reset_camera_poses(sensors: S) -> S:
    """A copy with identity camera poses, so that frames can be synchronized before calibration."""
    identity_pose = {"pose": ExtrinsicsConfig.from_pose(np.eye(4))}
    cameras = {
        name: camera.model_copy(update=identity_pose) for name, camera in sensors.cameras.items()
    }
    return sensors.model_copy(update={"cameras": cameras})


class CalibrationSampler:
    """Keeps the most diverse joint configurations, each at its lowest speed, since motion converts
    a timestamp error into a pose error."""

    def __init__(self) -> None:
        self._samples: list[tuple[Observation, float]] = []
        self._previous: Observation | None = None
        self._min_distance = _MIN_JOINT_DISTANCE

    def __len__(self) -> int:
        return len(self._samples)

    def add_observation(self, observation: Observation) -> None:
        previous, self._previous = self._previous, observation
        if previous is None or observation.stamp_ns <= previous.stamp_ns:
            return
        speed = (
            _compute_joint_distance(observation, previous)
            * SECOND
            / (observation.stamp_ns - previous.stamp_ns)
        )
        self._insert_sample(observation, speed)
        while len(self._samples) > _MAX_SAMPLE_COUNT:
            samples, self._samples, self._min_distance = self._samples, [], 1.2 * self._min_distance
            for sample in samples:
                self._insert_sample(*sample)

    def get_frames(self, camera_index: int) -> list[Frame]:
        """The stationary samples' frames if there are at least 8, and otherwise all frames."""
        stationary = [sample for sample in self._samples if sample[1] < 0.02]
        return [
            observation.frames[camera_index]
            for observation, _ in (stationary if len(stationary) >= 8 else self._samples)
        ]

    def _insert_sample(self, observation: Observation, speed: float) -> None:
        neighbours = [
            i
            for i, (x, _) in enumerate(self._samples)
            if _compute_joint_distance(x, observation) < self._min_distance
        ]
        if not neighbours:
            self._samples.append((observation, speed))
        elif len(neighbours) == 1 and speed < min(self._samples[neighbours[0]][1] / 2, 0.05):
            self._samples[neighbours[0]] = observation, speed


def _compute_joint_distance(first: Observation, second: Observation) -> float:
    a, b = first.frames[0].joints, second.frames[0].joints
    assert a is not None
    assert b is not None
    return float(np.linalg.norm(a - b))


def calibrate_camera(
    robot: RobotModel, frames: Sequence[Frame], camera: CameraConfig, simulated: bool
) -> CalibrationResult:
    """Tries eye-to-hand and eye-in-hand calibration. `camera.is_on_wrist` only sets the order."""
    if camera.depth is None:
        raise PerceptionError("It has no depth.")
    if len(frames) < 4:
        raise PerceptionError(
            f"Only {len(frames)} distinct joint configurations were recorded; 4 are required."
        )
    methods: dict[str, Callable[[], CalibrationResult]] = {
        "As a fixed camera": partial(calibrate_eye_to_hand, robot, frames, simulated),
        "On the wrist": partial(calibrate_eye_in_hand, robot, frames),
    }
    reasons = []
    for name in reversed(methods) if camera.is_on_wrist else methods:
        try:
            return methods[name]()
        except PerceptionError as error:
            reasons.append(f"{name}, {error}.")
    raise PerceptionError(" ".join(reasons))
