"""An exported episode's data that LeRobot's features cannot hold exactly, or at all.

It has its own files, since LeRobot passes every image feature to a policy as a colour camera.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from pydantic import BaseModel

from perception.config.rig import Box
from perception.datasets.episode_source import EndEffectorTrajectory
from perception.datasets.lerobot.dataset import open_parquet, report_read_errors
from perception.geometry import Array
from perception.intrinsics import Intrinsics
from perception.types import EndEffectorState, Frame, Observation

HEADER_FILE, OBSERVATIONS_FILE, TRAJECTORIES_FILE = SIDECAR_FILES = (
    "episode.json",
    "observations.parquet",
    "trajectories.npz",
)

_ROW_GROUP_SIZE = 16  # observations that are buffered
_DEPTH_COMPRESSION_LEVEL = -3  # Zstandard's negative levels trade size for speed
_VECTOR = pa.list_(pa.float64())
_INTRINSICS = pa.struct(
    dict.fromkeys(("width", "height"), pa.int32())
    | dict.fromkeys(("fx", "fy", "cx", "cy"), pa.float64())
    | {"distortion": _VECTOR, "fisheye": pa.bool_()}
)
_FRAME = pa.struct(
    {
        "stamp_ns": pa.int64(),
        "pose": _VECTOR,  # row-major 4×4
        "intrinsics": _INTRINSICS,
        "joints": _VECTOR,
        "depth_scale": pa.float64(),
        "depth_dtype": pa.string(),
    }
)
_OBSERVATION_FIELDS = {
    "frame_index": pa.int64(),  # the row in LeRobot's table and videos
    "stamp_ns": pa.int64(),
    "pose": _VECTOR,
    "width": pa.float64(),
    "width_rate": pa.float64(),
    "frames": pa.list_(_FRAME),
}


class EpisodeHeader(BaseModel):
    version: Literal[1] = 1
    name: str
    camera_names: tuple[str, ...]
    has_depth: bool
    is_calibrated: bool
    observation_count: int
    duration: float  # seconds
    state_digest: str  # of `observation.state`, to detect that the table's rows were edited
    tool_offset: tuple[float, float, float]
    workspace: Box | None
    defects: tuple[str, ...]
    warnings: tuple[str, ...]
    correction_spans: tuple[tuple[float, float], ...] | None


def get_sidecar_directory(dataset_directory: Path, episode_index: int) -> Path:
    return dataset_directory / "perception" / f"episode_{episode_index:06d}"


def compute_state_digest(states: Array) -> str:
    return hashlib.sha256(states.astype("<f4").tobytes()).hexdigest()


def read_header(directory: Path) -> EpisodeHeader:
    with report_read_errors(path := directory / HEADER_FILE):
        return EpisodeHeader.model_validate_json(path.read_bytes())


def write_trajectories(directory: Path, **trajectories: EndEffectorTrajectory | None) -> None:
    arrays: dict[str, Any] = {
        f"{name}_{field}": value
        for name, trajectory in trajectories.items()
        for field, value in (vars(trajectory) if trajectory else {}).items()
    }
    np.savez(directory / TRAJECTORIES_FILE, **arrays)


def read_trajectory(directory: Path, name: str) -> EndEffectorTrajectory | None:
    with report_read_errors(path := directory / TRAJECTORIES_FILE), np.load(path) as arrays:
        if f"{name}_times" not in arrays:
            return None
        columns = (arrays[f"{name}_{field}"] for field in ("times", "poses", "widths"))
        return EndEffectorTrajectory(int(arrays[f"{name}_start_ns"]), *columns)


class ObservationWriter:
    """Writes all but the colour images. `depth_N` is camera N's byte planes, in Zstandard."""

    def __init__(self, directory: Path, camera_count: int) -> None:
        depth_fields = {f"depth_{index}": pa.binary() for index in range(camera_count)}
        self._schema = pa.schema(_OBSERVATION_FIELDS | depth_fields)
        self._rows: list[dict[str, Any]] = []
        self._compressor = zstandard.ZstdCompressor(level=_DEPTH_COMPRESSION_LEVEL)
        self._writer = pq.ParquetWriter(
            directory / OBSERVATIONS_FILE,
            self._schema,
            compression="none",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        )

    def write_observation(self, observation: Observation, frame_index: int) -> None:
        hand, frames = observation.hand, observation.frames
        row = {
            "frame_index": frame_index,
            "stamp_ns": observation.stamp_ns,
            "pose": hand.pose.ravel(),
            "width": hand.width,
            "width_rate": hand.width_rate,
            "frames": list(map(_pack_frame, frames)),
        }
        for index, frame in enumerate(frames):
            if frame.depth is not None:
                row[f"depth_{index}"] = self._compressor.compress(_split_bytes(frame.depth).data)
        self._rows.append(row)
        if len(self._rows) == _ROW_GROUP_SIZE:
            self._flush_rows()

    def close(self) -> None:
        with self._writer:
            self._flush_rows()

    def _flush_rows(self) -> None:
        rows, self._rows = self._rows, []
        if rows:
            self._writer.write_batch(pa.RecordBatch.from_pylist(rows, self._schema))


def read_frame_indices(directory: Path) -> Array:
    with report_read_errors(path := directory / OBSERVATIONS_FILE), open_parquet(path) as file:
        return np.asarray(file.read(["frame_index"], use_threads=False)[0].to_numpy())


def read_observations(directory: Path, colors: Sequence[Iterator[Array]]) -> Iterator[Observation]:
    """`colors` has each camera's images, at the rows that `read_frame_indices` gives."""
    with report_read_errors(path := directory / OBSERVATIONS_FILE), open_parquet(path) as file:
        for batch in file.iter_batches(_ROW_GROUP_SIZE, use_threads=False):
            for row in batch.to_pylist():
                frames = tuple(
                    _unpack_frame(fields, next(images), row[f"depth_{index}"])
                    for index, (fields, images) in enumerate(
                        zip(row["frames"], colors, strict=True)
                    )
                )
                pose = np.reshape(row["pose"], (4, 4))
                hand = EndEffectorState(pose, row["width"], row["width_rate"])
                yield Observation(row["stamp_ns"], frames, hand)


def _split_bytes(image: Array) -> Array:
    """[bytes per pixel, H, W]. The planes of the high bytes are smooth, and compress quickly."""
    return np.stack(cv2.split(np.ascontiguousarray(image)[..., None].view(np.uint8)))


def _pack_frame(frame: Frame) -> dict[str, Any]:
    return {
        "stamp_ns": frame.stamp_ns,
        "pose": frame.pose.ravel(),
        "intrinsics": asdict(frame.intrinsics),
        "joints": frame.joints,
        "depth_scale": frame.depth_scale,
        "depth_dtype": None if frame.depth is None else frame.depth.dtype.str,
    }


def _unpack_frame(fields: dict[str, Any], color: Array, depth_bytes: bytes | None) -> Frame:
    depth = None
    if depth_bytes is not None:
        planes = np.frombuffer(zstandard.decompress(depth_bytes), np.uint8)
        pixels = cv2.merge(list(planes.reshape(-1, *color.shape[:2])))
        depth = pixels.view(fields["depth_dtype"]).reshape(color.shape[:2])
    lens = fields["intrinsics"]
    intrinsics = Intrinsics(**lens | {"distortion": tuple(lens["distortion"])})
    if (intrinsics.height, intrinsics.width) != color.shape[:2]:
        raise ValueError("its intrinsics are for another image size than the video's")
    pose = np.reshape(fields["pose"], (4, 4))
    joints = None if fields["joints"] is None else np.array(fields["joints"])
    return Frame(depth, fields["depth_scale"], intrinsics, pose, color, fields["stamp_ns"], joints)
