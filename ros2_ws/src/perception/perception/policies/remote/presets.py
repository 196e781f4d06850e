"""The keys, units and rates of a server's observations and actions."""

import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from perception.config.rig import SensorsConfig
from perception.control.conversions import make_joint_chunk
from perception.datasets.lerobot.state_vector import decode_states, encode_states
from perception.errors import PerceptionError
from perception.geometry import Array
from perception.policies.remote.config import ServerError, parse_preset_name
from perception.ros_io.messages import format_names
from perception.types import ActionChunk, Observation

# DROID commands 0.2 rad from the measured position for a unit velocity, but its impedance
# controller covers only this much in a step: a least-squares fit to recorded episodes.
DROID_RADIANS_PER_STEP = 0.055

_DROID_IMAGE_SIZE = 224
_MAX_DROID_VELOCITY = 2.0  # actions are clipped to ±1, and a network overshoots that a little
_MAX_STEP_COUNT = 1000
_MAX_ACTION_VALUE = 10.0  # rad or m
_MAX_JUMP, _MAX_SPEED = 0.15, 1.0  # between two targets: m, plus m/s for the time between them

_log = logging.getLogger(__name__)


class Preset(ABC):
    action_size: ClassVar[int]
    default_fps: ClassVar[float | None] = None

    def __init__(self, name: str, sensors: SensorsConfig, metadata: dict[str, Any]) -> None:
        self.name, self._sensors = name, sensors
        self._max_width = sensors.robot_model.gripper.max_width
        self._fps = _read_number(metadata, "fps", self.default_fps, 100)
        step_count = _read_number(
            metadata, "open_loop_horizon", max(round(self._fps / 2), 1), _MAX_STEP_COUNT
        )
        self.open_loop_duration = step_count / self._fps  # seconds between requests, at most

    @abstractmethod
    def build_request(self, observation: Observation, instruction: str) -> dict[str, Any]: ...

    @abstractmethod
    def _build_chunk(self, actions: Array, times: Array, observation: Observation) -> ActionChunk:
        """Raises ValueError for actions that this preset cannot mean."""

    def read_reply(self, reply: dict[str, Any], observation: Observation) -> ActionChunk:
        """Raises ServerError unless `reply` holds plausible actions for `observation`."""
        try:
            actions = self._read_actions(reply)
            times = np.arange(1, len(actions) + 1) / self._fps
            chunk = self._build_chunk(actions, times, observation)
            positions = np.vstack([observation.hand.pose[:3, 3], chunk.poses[:, :3, 3]])
            jump = np.linalg.norm(np.diff(positions, axis=0), axis=1).max()
            if jump > _MAX_JUMP + _MAX_SPEED / self._fps:
                raise ValueError(f"they move the hand by {jump:.2f} m in one step")
        except ValueError as error:
            raise ServerError(
                f"the policy server's actions are invalid for the preset {self.name}: {error}"
            ) from error
        return chunk

    def _read_actions(self, reply: dict[str, Any]) -> Array:
        if "actions" not in reply:
            raise ValueError(f"the reply has no `actions`, only {format_names(map(str, reply))}")
        actions = np.asarray(reply["actions"])
        if actions.dtype.kind not in "iuf":
            raise ValueError("they are not an array of numbers")
        if actions.shape[1:] != (self.action_size,) or not 0 < len(actions) <= _MAX_STEP_COUNT:
            expected = f"(1 to {_MAX_STEP_COUNT}, {self.action_size})"
            raise ValueError(f"their shape is {actions.shape}, not {expected}")
        actions = actions.astype(float)
        if not np.isfinite(actions).all():
            raise ValueError("they contain NaN or infinity")
        if (largest := np.abs(actions).max()) > _MAX_ACTION_VALUE:
            raise ValueError(f"they contain {largest:.4g}; use metres and radians")
        return actions


class DroidJointPositionPreset(Preset):
    """openpi's DROID observation. An action is 7 joint angles, and a gripper that 1 closes."""

    action_size, default_fps = 8, 15

    def __init__(self, name: str, sensors: SensorsConfig, metadata: dict[str, Any]) -> None:
        super().__init__(name, sensors, metadata)
        is_on_wrist = [x.is_on_wrist or "wrist" in key for key, x in sensors.cameras.items()]
        self._camera_indices: dict[str, int | None] = {}
        for key, is_wrist_key in (("exterior_image_1_left", False), ("wrist_image_left", True)):
            if is_wrist_key in is_on_wrist:
                self._camera_indices[key] = is_on_wrist.index(is_wrist_key)
            else:
                self._camera_indices[key] = None
                _warn_of_missing_camera(key)

    def build_request(self, observation: Observation, instruction: str) -> dict[str, Any]:
        request: dict[str, Any] = {
            f"observation/{key}": (
                np.zeros((_DROID_IMAGE_SIZE, _DROID_IMAGE_SIZE, 3), np.uint8)
                if index is None
                else resize_with_padding(observation.frames[index].color, _DROID_IMAGE_SIZE)
            )
            for key, index in self._camera_indices.items()
        }
        closure = np.clip([1 - observation.hand.width / self._max_width], 0, 1)
        return request | {
            "observation/joint_position": get_joints(observation),
            "observation/gripper_position": closure,
            "prompt": instruction,
        }

    def _build_chunk(self, actions: Array, times: Array, observation: Observation) -> ActionChunk:
        joints = self._compute_joints(actions[:, :-1], get_joints(observation))
        widths = np.where(actions[:, -1] > 0.5, 0, self._max_width)
        chunk = make_joint_chunk(self._sensors, observation.stamp_ns, times, joints, widths)
        return replace(chunk, is_width_continuous=False)

    def _compute_joints(self, actions: Array, q: Array) -> Array:
        if (step := np.abs(np.diff(np.vstack([q, actions]), axis=0)).max()) > 1:
            raise ValueError(
                f"they move a joint by {step:.1f} rad in one step; "
                "for joint velocities, use the preset droid"
            )
        return actions


class DroidPreset(DroidJointPositionPreset):
    """An action has 7 joint velocities, normalised to ±1, instead."""

    def _compute_joints(self, actions: Array, q: Array) -> Array:
        largest = np.abs(actions).max()
        if largest > _MAX_DROID_VELOCITY or (largest > 1 and np.abs(actions[0] - q).max() < 0.3):
            raise ValueError(
                f"they have a joint velocity of {largest:.2f}, and the range is ±1; "
                "for joint angles, use the preset droid-joint-position"
            )
        return np.asarray(q + DROID_RADIANS_PER_STEP * actions.clip(-1, 1).cumsum(axis=0))


class LeRobotPreset(Preset):
    """The keys of `perception export --format lerobot`. An action is a pose and a width."""

    action_size = 10

    def build_request(self, observation: Observation, instruction: str) -> dict[str, Any]:
        hand, frames = observation.hand, zip(self._sensors.cameras, observation.frames, strict=True)
        request: dict[str, Any] = {f"observation.images.{name}": x.color for name, x in frames}
        request["observation.state"] = encode_states(hand.pose, hand.width)
        if (joints := observation.frames[0].joints) is not None:
            request["observation.joint_positions"] = joints.astype(np.float32)
        return request | {"task": instruction}

    def _build_chunk(self, actions: Array, times: Array, observation: Observation) -> ActionChunk:
        if np.linalg.norm(np.cross(actions[:, 3:6], actions[:, 6:9]), axis=1).min() < 0.1:
            raise ValueError("columns 3 to 8 are not two columns of a rotation matrix")
        poses, widths = decode_states(actions)
        if (largest := np.abs(widths).max()) > 3 * self._max_width:
            raise ValueError(f"they have a gripper width of {largest:.2f}; use metres")
        widths = widths.clip(0, self._max_width)
        return ActionChunk(observation.stamp_ns, times, poses, widths, is_width_continuous=True)


_PRESETS: dict[str, type[Preset]] = {
    "droid": DroidPreset,
    "droid-joint-position": DroidJointPositionPreset,
    "lerobot": LeRobotPreset,
}


def create_preset(name: str | None, sensors: SensorsConfig, metadata: dict[str, Any]) -> Preset:
    """`name` None selects the metadata's `preset`. openpi's own servers name none."""
    try:
        served_name = parse_preset_name(metadata.get("preset", name or "droid"))
    except PerceptionError as error:
        raise ServerError(f"the policy server's `preset` is unknown: {error}") from error
    if name and name != served_name:
        raise ServerError(f"the policy server's preset is {served_name}, not {name}")
    return _PRESETS[served_name](served_name, sensors, metadata)


def get_joints(observation: Observation) -> Array:
    """The arm's angles at the newest frame."""
    joints = max(observation.frames, key=lambda frame: frame.stamp_ns).joints
    if joints is None:
        raise PerceptionError("The DROID presets need the arm's joint angles, and there are none.")
    return joints


def resize_with_padding(image: Array, size: int) -> Array:
    """Equals openpi's `resize_with_pad`, for a square."""
    ratio = max(image.shape[1] / size, image.shape[0] / size)
    height, width = (int(length / ratio) for length in image.shape[:2])
    padded = Image.new("RGB", (size, size))
    resized = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
    padded.paste(resized, ((size - width) // 2, (size - height) // 2))
    return np.asarray(padded)


def _read_number(metadata: dict[str, Any], key: str, default: float | None, limit: int) -> float:
    value = metadata.get(key, default)
    if not (isinstance(value, int | float | np.integer | np.floating) and 1 <= value <= limit):
        raise ServerError(
            f"the policy server's metadata needs `{key}` from 1 to {limit}, but has {value!r:.80}"
        )
    return float(value)


@cache
def _warn_of_missing_camera(key: str) -> None:
    _log.warning("The rig has no camera for DROID's %s, so the server gets a black image.", key)
