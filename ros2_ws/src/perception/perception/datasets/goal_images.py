"""Goal images: calibrated frames without arm state, from a directory or a time in a bag."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
import yaml
from pydantic import Field

from perception.config.calibration_files import ExtrinsicsConfig
from perception.config.parsing import MAX_USER_FILE_BYTES, ConfigSection, read_file, read_yaml
from perception.config.rig import SensorsConfig
from perception.datasets.recording import Recording
from perception.errors import InputError, PerceptionError
from perception.geometry import Array
from perception.intrinsics import Intrinsics
from perception.ros_io.bags.reader import Bag
from perception.ros_io.images import MAX_PIXELS, decompress_image
from perception.sensors.registration import to_metres
from perception.types import SECOND, Frame

GOAL_FILE = "goal.yaml"

_END_TOLERANCE = 0.5  # seconds by which the requested time may exceed a bag's duration


class _CameraEntry(ConfigSection):
    color: str
    depth: str
    depth_scale: float = Field(default=0.001, gt=0, le=1)
    intrinsics: Intrinsics
    pose: ExtrinsicsConfig


class _GoalFile(ConfigSection):
    version: Literal[1] = 1
    cameras: dict[str, _CameraEntry] = Field(min_length=1, max_length=3)


def save_goal_image(frames: Mapping[str, Frame], directory: Path) -> None:
    """Cameras without depth are left out."""
    if directory.exists() and any(directory.iterdir()):
        raise PerceptionError(f"{directory} is not empty. Choose another --out.")
    if all(frame.depth is None for frame in frames.values()):
        raise PerceptionError("No camera has depth, and a goal needs it.")
    directory.mkdir(parents=True, exist_ok=True)
    views = {}
    for index, (name, frame) in enumerate(frames.items()):
        if frame.depth is not None:
            color, depth = f"color_{index}.png", f"depth_{index}.png"
            metres = np.nan_to_num(to_metres(frame.depth, frame.depth_scale))
            images = frame.color[..., ::-1], (1000 * metres).round().clip(0, 65535).astype("u2")
            for file, image in zip((color, depth), images, strict=True):
                (directory / file).write_bytes(cv2.imencode(".png", image)[1].data)
            views[name] = _CameraEntry(
                color=color,
                depth=depth,
                intrinsics=frame.intrinsics,
                pose=ExtrinsicsConfig.from_pose(frame.pose),
            )
    content = _GoalFile(cameras=views).model_dump(mode="json", exclude_none=True)
    (directory / GOAL_FILE).write_text(yaml.safe_dump(content, default_flow_style=None))


def load_goal_image(source: str, sensors: SensorsConfig | None = None) -> dict[str, Frame]:
    """`source` is a saved goal, `BAG@SECONDS`, or a bag, which means its last frame.

    Args:
        sensors: For a bag that has no rig of its own.
    """
    path, seconds = Path(source).expanduser(), None
    if not path.exists() and (match := re.fullmatch(r"(.+)@(\d+\.?\d*)s?", source)):
        path, seconds = Path(match[1]).expanduser(), float(match[2])
    if path.name == GOAL_FILE or (path / GOAL_FILE).exists():
        return _load_saved_goal(path.parent if path.name == GOAL_FILE else path)
    if not path.exists() or path.suffix.lower() in (".png", ".jpg", ".jpeg"):
        raise PerceptionError(
            f"There is no goal at {path}. Name a bag, BAG@SECONDS, or a directory that "
            "`perception goal` wrote: a goal needs depth and calibration beside its image."
        )
    return _read_frames_at(Recording(path, None if Bag(path).rig_file else sensors), seconds)


def _load_saved_goal(directory: Path) -> dict[str, Frame]:
    def read_image(name: str, flags: int, intrinsics: Intrinsics) -> Array:
        data = np.frombuffer(read_file(directory / name, 8 * MAX_PIXELS), np.uint8)
        mismatch = f"{directory / name} is no {intrinsics.width}×{intrinsics.height} image"
        try:
            pixels = decompress_image(data, flags)
        except InputError as error:
            raise PerceptionError(f"{mismatch}: {error}.") from error
        if pixels.shape[:2] != (intrinsics.height, intrinsics.width):
            raise PerceptionError(f"{mismatch}.")
        return np.asarray(pixels)

    frames = {}
    goal = read_yaml(directory / GOAL_FILE, _GoalFile, MAX_USER_FILE_BYTES)
    for name, view in goal.cameras.items():
        intrinsics = view.intrinsics
        if view.pose.parent or view.pose.child or min(intrinsics.fx, intrinsics.fy) <= 0:
            raise PerceptionError(
                f"{directory / GOAL_FILE}: camera {name} needs positive focal lengths, and its "
                "optical frame's pose in the base frame, with no `parent` or `child`."
            )
        depth = read_image(view.depth, cv2.IMREAD_UNCHANGED, intrinsics)
        if depth.dtype != np.uint16 or depth.ndim != 2:
            raise PerceptionError(f"{directory / view.depth} is not 16-bit depth.")
        color = read_image(view.color, cv2.IMREAD_COLOR_RGB, intrinsics)
        frames[name] = Frame(depth, view.depth_scale, intrinsics, view.pose.pose, color, 0)
    return frames


def _read_frames_at(recording: Recording, seconds: float | None) -> dict[str, Frame]:
    first_ns = None
    for observation in recording:
        first_ns = observation.stamp_ns if first_ns is None else first_ns
        elapsed = (observation.stamp_ns - first_ns) / SECOND
        if seconds is not None and elapsed >= seconds - 1e-3:
            break
    if seconds is not None and seconds > elapsed + _END_TOLERANCE:
        raise PerceptionError(f"{recording.bag.path} lasts only {elapsed:.1f} s.")
    return dict(zip(recording.sensors.cameras, observation.frames, strict=True))
