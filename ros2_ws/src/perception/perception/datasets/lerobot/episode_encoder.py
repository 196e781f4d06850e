"""Encodes one episode, independently of its position in the data set."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from perception.control.motion_planner import LOOKAHEAD
from perception.datasets.episode_source import EpisodeLabels, EpisodeMetadata, EpisodeSource
from perception.datasets.gripper_events import detect_gripper_events, infer_width_commands
from perception.datasets.instructions import select_instruction
from perception.datasets.lerobot import sidecar
from perception.datasets.lerobot.features import (
    ACTION_KEY,
    INTERVENTION_KEY,
    JOINTS_KEY,
    STATE_KEY,
    get_image_key,
)
from perception.datasets.lerobot.state_vector import encode_states
from perception.datasets.lerobot.video import VideoEncoder
from perception.errors import PerceptionError
from perception.geometry import Array
from perception.types import SECOND, Frame, Observation
from perception.utils.timing import RateLimiter

COLUMNS_FILE, INSTRUCTION_FILE = "columns.npz", "instruction.txt"

_SAMPLED_PIXELS = 32  # of each image, for its statistics
_MAX_LATENESS = 0.75  # of a period, beyond which a frame counts as dropped
_MAX_GAP = 60.0  # seconds between observations


@dataclass(frozen=True)
class EncodingSettings:
    fps: int
    skips_frames: bool  # of a camera that is faster than `fps`
    image_sizes: dict[str, tuple[int, int]]  # width and height by camera name
    resizes_images: bool
    crf: int
    instruction: str | None  # replaces the episode's


class EncodingJob(NamedTuple):
    source: EpisodeSource
    metadata: EpisodeMetadata
    directory: Path  # exists only once it is complete


def get_video_name(camera_index: int) -> str:
    return f"camera_{camera_index}.mp4"


def encode_episode(settings: EncodingSettings, job: EncodingJob) -> None:
    source, metadata, final_directory = job
    directory = final_directory.with_suffix(".partial")
    if final_directory.exists():
        return
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    reader = source.open_reader()
    observations = _prepare_observations(source.location, reader.observations, settings)
    columns = _write_observations(observations, settings, directory)
    if not columns:
        raise PerceptionError(f"{source.location} has no observations.")
    labels, stamps_ns = reader.read_labels(), columns.pop("stamp_ns")
    instruction = settings.instruction or select_instruction(source.location, labels.instructions)
    (directory / INSTRUCTION_FILE).write_bytes(instruction.encode())
    arrays: dict[str, Any] = columns | _compute_label_columns(labels, stamps_ns, settings.fps)
    np.savez(directory / COLUMNS_FILE, **arrays)
    sidecar.write_trajectories(
        directory, measured=labels.measured_trajectory, commanded=labels.commanded_trajectory
    )
    header = sidecar.EpisodeHeader(
        name=source.name,
        camera_names=tuple(settings.image_sizes),
        has_depth=metadata.has_depth,
        is_calibrated=metadata.is_calibrated,
        observation_count=len(np.unique(stamps_ns)),
        duration=len(stamps_ns) / settings.fps,
        state_digest=sidecar.compute_state_digest(columns[STATE_KEY]),
        tool_offset=source.read_tool_offset(),
        workspace=source.read_workspace(),
        defects=labels.defects,
        warnings=labels.warnings,
        correction_spans=labels.correction_spans,
    )
    (directory / sidecar.HEADER_FILE).write_text(header.model_dump_json(indent=2) + "\n")
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
    directory.rename(final_directory)


def _prepare_observations(
    location: str, observations: Iterable[Observation], settings: EncodingSettings
) -> Iterator[Observation]:
    rate_limiter, previous_ns = RateLimiter(1 / settings.fps), None
    for observation in observations:
        if previous_ns and not 0 < observation.stamp_ns - previous_ns < _MAX_GAP * SECOND:
            raise PerceptionError(f"Time jumps in {location}, so it is not one episode.")
        previous_ns = observation.stamp_ns
        if settings.skips_frames and not rate_limiter.is_due(observation.stamp_ns):
            continue
        frames = []
        for frame, (name, size) in zip(
            observation.frames, settings.image_sizes.items(), strict=True
        ):
            height, width = frame.color.shape[:2]
            if (width, height) != size and not settings.resizes_images:
                raise PerceptionError(
                    f"{location}: camera {name} is {width}×{height}, but {size[0]}×{size[1]} in "
                    "another frame. A data set has one size for each camera, so give --size."
                )
            frames.append(frame if (width, height) == size else _resize_frame(frame, size))
        yield replace(observation, frames=tuple(frames))


def _resize_frame(frame: Frame, size: tuple[int, int]) -> Frame:
    """Depth is sampled, since an average across an edge is on neither surface."""
    old, depth = frame.intrinsics, frame.depth
    x, y = size[0] / old.width, size[1] / old.height
    intrinsics = replace(old, width=size[0], height=size[1], fx=old.fx * x, fy=old.fy * y)
    return replace(
        frame,
        color=cv2.resize(frame.color, size, interpolation=cv2.INTER_AREA),
        depth=None
        if depth is None
        else cv2.resize(depth, size, None, 0, 0, cv2.INTER_NEAREST_EXACT),
        intrinsics=replace(intrinsics, cx=(old.cx + 0.5) * x - 0.5, cy=(old.cy + 0.5) * y - 0.5),
    )


def _write_observations(
    observations: Iterable[Observation], settings: EncodingSettings, directory: Path
) -> dict[str, Array]:
    """Returns each row's stamp, state, joint angles and sampled pixels.

    LeRobot's rows are evenly spaced, so the previous observation fills the row of a dropped frame.
    """
    columns: dict[str, list[Any]] = defaultdict(list)
    rng, stamps_ns = np.random.default_rng(0), columns["stamp_ns"]
    with ExitStack() as stack:
        camera_count = len(settings.image_sizes)
        writer = stack.enter_context(closing(sidecar.ObservationWriter(directory, camera_count)))
        encoders = {}
        for index, (name, size) in enumerate(settings.image_sizes.items()):
            encoder = VideoEncoder(
                directory / get_video_name(index), settings.fps, size, settings.crf
            )
            encoders[get_image_key(name)] = stack.enter_context(closing(encoder))

        def write_row(observation: Observation) -> None:
            stamps_ns.append(observation.stamp_ns)
            columns[STATE_KEY].append(encode_states(observation.hand.pose, observation.hand.width))
            if (joints := max(observation.frames, key=lambda x: x.stamp_ns).joints) is not None:
                columns[JOINTS_KEY].append(joints.astype(np.float32))
            for (key, encoder), frame in zip(encoders.items(), observation.frames, strict=True):
                encoder.write_frame(frame.color)
                v, u = (rng.random((_SAMPLED_PIXELS, 2)) * frame.color.shape[:2]).astype(int).T
                columns[key].append(frame.color[v, u])

        previous = None
        for observation in observations:
            if previous:
                position = (observation.stamp_ns - stamps_ns[0]) / SECOND * settings.fps
                while position - len(stamps_ns) > _MAX_LATENESS:
                    write_row(previous)
            writer.write_observation(observation, len(stamps_ns))
            write_row(previous := observation)
    return {
        key: np.array(values)
        for key, values in columns.items()
        if values and len(values) == len(stamps_ns)
    }


def _compute_label_columns(labels: EpisodeLabels, stamps_ns: Array, fps: int) -> dict[str, Array]:
    """An action is the target for one period after its row."""
    measured, commanded = labels.measured_trajectory, labels.commanded_trajectory
    repeat_counts = np.arange(len(stamps_ns)) - np.searchsorted(stamps_ns, stamps_ns)
    times = (stamps_ns - measured.start_ns) / SECOND + repeat_counts / fps
    if commanded:  # a commanded pose is for LOOKAHEAD after it is sent, and a width for at once
        poses = commanded.interpolate_pose(times + 1 / fps - LOOKAHEAD)
        widths = commanded.interpolate_width(times)
    else:
        poses = measured.interpolate_pose(times + 1 / fps)
        widths = infer_width_commands(measured, detect_gripper_events(measured), times + 1 / fps)
    is_correction = np.zeros(len(times), bool)
    for start, end in labels.correction_spans or ():
        is_correction |= (times >= start) & (times <= end)
    return {ACTION_KEY: encode_states(poses, widths), INTERVENTION_KEY: is_correction}
