"""On-disk cache of the episodes' tokens, so that the frozen encoder runs once per frame."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perception.datasets.augmentation import augment_observation
from perception.datasets.episode_source import EndEffectorTrajectory, EpisodeSource
from perception.datasets.instructions import select_instruction
from perception.engines.runtime import choose_runtime
from perception.errors import PerceptionError
from perception.geometry import Array
from perception.types import SECOND, Observation
from perception.utils.cache import ensure_cache_entry
from perception.utils.files import compute_cache_key, get_cache_directory
from perception.utils.timing import RateLimiter
from perception.vision.config import EncoderConfig, MemoryConfig
from perception.vision.memory_bank import MemoryBank
from perception.vision.nominal_camera import use_nominal_cameras
from perception.vision.pipeline import VisionPipeline
from perception.vision.scene import (
    PATCH_SUMMARY_FIELDS,
    Scene,
    compute_patch_summaries,
    get_camera_viewpoints,
    make_hand_vector,
)
from perception.vision.tokens import Tokens

_log = logging.getLogger(__name__)

STATISTICS_VIEW_COUNT = 128  # views from which normalisation statistics are computed
_FORMAT_VERSION = 8  # increment when the same job would produce different contents
_VALIDATION_INTERVAL = 10
_TARGET_FRAME_COUNT = 5000  # small data sets are extended to this size with augmented copies
_MAX_COPIES = 4
_MAX_SAMPLED_EPISODES = 30  # from which the total frame count is estimated


@dataclass(frozen=True)
class FeatureJob:
    source: EpisodeSource
    encoder: EncoderConfig
    memory: MemoryConfig
    channels: int
    period: float  # seconds between the frames that are kept
    copy_count: int  # of each frame, randomly augmented; 0 stores it once, unaugmented
    needs_depth: bool = True
    # Resolved when the job is created, since it may run on another machine.
    cache_directory: Path = field(default_factory=lambda: get_cache_directory("features"))

    @property
    def record_dtype(self) -> np.dtype[Any]:
        """The record of one view. fp16 is accurate to 0.5 mm across the workspace."""
        cells = (self.encoder.patches, self.encoder.grid**2)
        features = (self.encoder.patches, self.channels)
        return np.dtype(
            [
                ("patch_summaries", "f2", (self.encoder.patches, PATCH_SUMMARY_FIELDS)),
                ("features", "f2", features),
                ("points", "f2", (*cells, 3)),
                ("valid", "u1", cells),
                ("colors", "u1", (*cells, 3)),
            ]
        )

    def get_cache_path(self, fingerprint: str) -> Path:
        settings = (self.encoder, self.memory, self.period, self.copy_count)
        return self.cache_directory / compute_cache_key([], fingerprint, _FORMAT_VERSION, settings)


@dataclass(frozen=True)
class EpisodeFeatures:
    """One episode. F is frames with their copies, V cameras, M the bank's past frames."""

    source: EpisodeSource
    path: Path  # F × V records of `record_dtype`
    record_dtype: np.dtype[Any]
    trajectory: EndEffectorTrajectory  # measured
    commanded_trajectory: EndEffectorTrajectory | None
    instructions: tuple[str, ...]  # those that are active while the arm moves
    defects: tuple[str, ...]  # why the recording is partial, if it is
    times: Array  # [F] seconds from the start of the trajectory
    hand_states: Array  # [F, fields]
    camera_positions: Array  # [F, V, 4]
    memory_indices: Array  # [F, M] indices of the frames in the memory bank, or -1
    correction_spans: tuple[tuple[float, float], ...] | None = None  # as in `EpisodeLabels`

    @property
    def instruction(self) -> str:
        """The label. Only a training that needs one rejects an episode with several."""
        return select_instruction(self.source.location, self.instructions)

    def read_views(self, view_indices: Array, field_name: str | None = None) -> Array:
        """A view's index is frame · V + camera. `field_name` must be the record's first field."""
        dtype = (
            np.dtype([(field_name, self.record_dtype[field_name])])
            if field_name
            else self.record_dtype
        )
        record_size = self.record_dtype.itemsize
        with self.path.open("rb", buffering=0) as file:
            parts = [
                os.pread(file.fileno(), dtype.itemsize, view * record_size) for view in view_indices
            ]
        return np.frombuffer(bytearray().join(parts), dtype)


def create_feature_jobs(
    episodes: list[EpisodeSource],
    encoder: EncoderConfig,
    memory: MemoryConfig,
    channels: int,
    needs_depth: bool = True,
) -> list[FeatureJob]:
    """Every tenth job has a `copy_count` of 0, which marks its episode for validation."""
    period = 2 * memory.step  # consecutive frames are nearly redundant
    sample = [x.read_metadata() for x in episodes[:: len(episodes) // _MAX_SAMPLED_EPISODES + 1]]
    frame_count = len(episodes) * np.mean([min(x.frame_count, x.duration / period) for x in sample])
    copy_count = int(np.clip(round(_TARGET_FRAME_COUNT / max(frame_count, 1)), 1, _MAX_COPIES))
    common_arguments = encoder, memory, channels, period
    return [
        FeatureJob(
            source, *common_arguments, copy_count * bool(count % _VALIDATION_INTERVAL), needs_depth
        )
        for count, source in enumerate(episodes, start=1)
    ]


def collate_scene(records: list[Array], camera_positions: Tensor) -> Scene:
    """Batches records from `read_views`, on the device of `camera_positions`."""
    joined = np.frombuffer(bytearray().join(x.data for x in records), records[0].dtype)
    features, points, valid, colors = (
        torch.from_numpy(joined[name]).to(camera_positions.device).float()
        for name in ("features", "points", "valid", "colors")
    )
    return Scene(features, points, valid, colors / 255, camera_positions)


def cache_features(job: FeatureJob) -> EpisodeFeatures:
    """Encodes the episode unless it is cached, and logs its warnings in either case."""
    metadata, location = job.source.read_metadata(), job.source.location
    if job.needs_depth and not metadata.has_depth:
        raise PerceptionError(
            f"{location} has no depth, and this model needs it. Record depth too."
        )
    if job.encoder.points == "rays" and not metadata.is_calibrated:
        raise PerceptionError(f"{location} has no camera calibration, and this model needs it.")
    path = job.get_cache_path(metadata.fingerprint)
    index_path = path.with_suffix(".npz")

    def build_entry(new_index_path: Path, records_path: Path) -> None:
        np.savez(new_index_path, **_encode_episode(job, records_path))

    ensure_cache_entry([index_path, path], build_entry)
    with np.load(index_path) as file:
        arrays = dict(file)
    for warning in arrays["warnings"]:
        _log.warning("%s: %s", location, warning)
    has_commands, spans = "commanded_times" in arrays, arrays.get("correction_spans")
    return EpisodeFeatures(
        source=job.source,
        path=path,
        record_dtype=job.record_dtype,
        trajectory=_unpack_trajectory("measured", arrays),
        commanded_trajectory=_unpack_trajectory("commanded", arrays) if has_commands else None,
        instructions=tuple(arrays["instructions"].tolist()),
        defects=tuple(arrays["defects"].tolist()),
        times=(arrays["stamps"] - arrays["measured_start_ns"]) / SECOND,
        hand_states=arrays["hand_states"],
        camera_positions=arrays["camera_positions"],
        memory_indices=arrays["memory_indices"],
        correction_spans=None if spans is None else tuple(map(tuple, spans.tolist())),
    )


@cache
def _get_vision_pipeline(
    encoder: EncoderConfig, memory: MemoryConfig, camera_count: int
) -> VisionPipeline:
    return VisionPipeline(encoder, memory, camera_count, choose_runtime())


def _pack_record(tokens: Tokens, dtype: np.dtype[Any]) -> Array:
    patch_summaries = compute_patch_summaries(tokens.points, tokens.valid, tokens.colors)
    columns = [x.half() for x in (patch_summaries, tokens.features, tokens.points)]
    columns += [tokens.valid.byte(), (255 * tokens.colors).round().byte()]
    record = np.empty(len(tokens.valid), dtype)
    for name, column in zip(dtype.names or (), columns, strict=True):
        record[name] = column.cpu().numpy()
    return record


def tokenize_observations(
    job: FeatureJob, observations: Iterable[Observation], records_path: Path
) -> dict[str, Any]:
    """Writes views to `records_path`. Returns the index's per-frame arrays, by key."""
    banks: list[MemoryBank] = []
    rate_limiter, rng = RateLimiter(job.period), None
    rows_by_stamp: dict[int, list[int]] = {}
    stamps: list[int] = []
    hand_states, camera_positions, memory_indices = [], [], []
    with records_path.open("wb") as file:
        for observation in observations:
            if not rate_limiter.is_due(observation.stamp_ns):
                continue
            vision = _get_vision_pipeline(job.encoder, job.memory, len(observation.frames))
            banks = banks or [
                MemoryBank(job.memory, vision.device) for _ in range(job.copy_count or 1)
            ]
            # Seeded by the contents, so that the features do not depend on the episode's path.
            rng = rng or np.random.default_rng(observation.frames[0].color[::64, ::64].ravel())
            if job.encoder.points == "image":  # before a crop changes the intrinsics
                observation = use_nominal_cameras(observation)
            for copy_index, bank in enumerate(banks):
                augmented = augment_observation(observation, rng) if job.copy_count else observation
                vision.encoder.memory_bank = bank
                tokens = vision(augmented)
                past_ns = tokens.memory.past_stamps_ns.tolist()
                # `tofile` would drop the errno
                file.write(_pack_record(tokens, job.record_dtype).tobytes())
                memory_indices.append(
                    [
                        rows_by_stamp[stamp][copy_index] if stamp in rows_by_stamp else -1
                        for stamp in past_ns
                    ]
                )
                rows_by_stamp.setdefault(augmented.stamp_ns, []).append(len(stamps))
                stamps.append(augmented.stamp_ns)
                hand_states.append(
                    make_hand_vector(
                        augmented.hand.pose, augmented.hand.width, augmented.hand.width_rate
                    )
                )
                camera_positions.append(get_camera_viewpoints(tokens))
    columns = {
        "stamps": stamps,
        "hand_states": hand_states,
        "camera_positions": camera_positions,
        "memory_indices": memory_indices,
    }
    return {name: np.array(column) for name, column in columns.items()}


def _encode_episode(job: FeatureJob, records_path: Path) -> dict[str, Any]:
    reader = job.source.open_reader()
    arrays = tokenize_observations(job, reader.observations, records_path)
    if not len(arrays["stamps"]):
        raise PerceptionError(f"{job.source.location} has no observations.")
    labels = reader.read_labels()
    arrays |= _pack_trajectory("measured", labels.measured_trajectory)
    if labels.commanded_trajectory:
        arrays |= _pack_trajectory("commanded", labels.commanded_trajectory)
    if labels.correction_spans is not None:
        arrays["correction_spans"] = np.array(labels.correction_spans, float).reshape(-1, 2)
    return arrays | {
        "instructions": np.array(labels.instructions, str),
        "defects": np.array(labels.defects, str),
        "warnings": np.array(labels.warnings, str),
    }


def _pack_trajectory(prefix: str, trajectory: EndEffectorTrajectory) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in vars(trajectory).items()}


def _unpack_trajectory(prefix: str, arrays: dict[str, Array]) -> EndEffectorTrajectory:
    columns = (arrays[f"{prefix}_{name}"] for name in ("times", "poses", "widths"))
    return EndEffectorTrajectory(int(arrays[f"{prefix}_start_ns"]), *columns)
