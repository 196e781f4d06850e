"""The files of a LeRobot data set: its features, its episodes and their rows."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, PositiveInt

from perception.config.parsing import validate_config
from perception.errors import PerceptionError
from perception.geometry import Array

INFO_PATH = "meta/info.json"
TASKS_PATH = "meta/tasks.parquet"
PANDAS_INDEX_COLUMN = "__index_level_0__"

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_READ_BUFFER_BYTES = 1 << 20  # without a buffer size, pyarrow reads whole column chunks
_BATCH_ROWS, _IMAGE_BATCH_ROWS = 8192, 16


class Feature(BaseModel):
    dtype: str
    shape: tuple[int, ...] = (1,)
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None  # replaces `info` in version 2.0

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_visual(self) -> bool:
        return self.dtype in ("video", "image")

    @property
    def is_numeric(self) -> bool:
        return self.dtype.startswith(("float", "int", "uint", "bool"))

    @property
    def is_depth(self) -> bool:
        info = (self.info or {}) | (self.video_info or {})
        is_flagged = info.get("is_depth_map") or info.get("video.is_depth_map")
        return self.is_visual and bool(is_flagged or 1 in self.shape or len(self.shape) == 2)

    @property
    def column_names(self) -> list[str]:
        """Empty strings unless `names`, a list or a table such as `motors`, has one per column."""
        names = self.names
        if isinstance(names, dict):
            lists = [value for value in names.values() if isinstance(value, list)]
            names = [name for value in lists for name in value] or list(names)
        if isinstance(names, list) and len(names) == 1 and isinstance(names[0], list):
            names = names[0]
        is_complete = isinstance(names, list) and len(names) == self.size
        return list(map(str, names)) if is_complete else [""] * self.size


class DatasetInfo(BaseModel):
    codebase_version: str
    robot_type: str | None = None
    fps: float = Field(gt=0, allow_inf_nan=False)
    chunks_size: PositiveInt = 1000
    data_path: str
    video_path: str | None = None
    features: dict[str, Feature]


class VideoSegment(NamedTuple):
    path: Path
    start_time: float  # seconds into the file


class EpisodeEntry(NamedTuple):
    episode_index: int
    row_count: int
    tasks: tuple[str, ...]
    data_path: Path
    videos: dict[str, VideoSegment]  # by feature key


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Converts the errors of a missing or malformed file to a PerceptionError."""
    try:
        yield
    except FileNotFoundError as error:
        raise PerceptionError(f"{path} is missing.") from error
    except KeyError as error:
        raise PerceptionError(f"{path} lacks {error}.") from error
    except (pa.ArrowException, OSError, ValueError, TypeError, IndexError) as error:
        reason = "it is a Git LFS pointer; run `git lfs pull`" if _is_lfs_pointer(path) else error
        raise PerceptionError(f"Cannot read {path}: {reason}") from error


def open_parquet(path: Path) -> pq.ParquetFile:
    return pq.ParquetFile(
        path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )


@dataclass(frozen=True)
class Dataset:
    directory: Path
    info: DatasetInfo

    @classmethod
    def open(cls, directory: Path) -> Self:
        with report_read_errors(path := directory / INFO_PATH):
            info = validate_config(json.loads(path.read_bytes()), DatasetInfo, str(path))
        if info.codebase_version not in _VERSIONS:
            raise PerceptionError(
                f"{directory} has LeRobot's format {info.codebase_version}. "
                f"The supported formats are {', '.join(_VERSIONS)}."
            )
        return cls(directory, info)

    @property
    def is_version_3(self) -> bool:
        return self.info.codebase_version.startswith("v3")

    def list_episodes(self) -> list[EpisodeEntry]:
        paths = [self.directory / "meta/episodes.jsonl"]
        if self.is_version_3:
            paths = sorted(self.directory.glob("meta/episodes/*/*.parquet"))
        entries: list[EpisodeEntry] = []
        for path in paths:
            with report_read_errors(path):
                entries += map(self._make_entry, _read_records(path))
        if not entries:
            raise PerceptionError(f"{self.directory} lists no episodes under meta/.")
        return sorted(entries, key=lambda entry: entry.episode_index)

    def read_columns(self, entry: EpisodeEntry, keys: Sequence[str]) -> dict[str, Array]:
        """Each numeric feature as [rows, columns] float64."""
        with report_read_errors(entry.data_path):
            batches = list(_read_episode_batches(entry, keys, _BATCH_ROWS))
            if (row_count := sum(map(len, batches))) != entry.row_count or not row_count:
                raise PerceptionError(
                    f"{entry.data_path} has {row_count} rows of episode {entry.episode_index}, "
                    f"whose length under meta/ is {entry.row_count}."
                )
            table = pa.Table.from_batches(batches)
            return {key: _convert_column(table[key]).reshape(row_count, -1) for key in keys}

    def read_encoded_images(self, entry: EpisodeEntry, key: str) -> Iterator[bytes]:
        """The image files of a feature with the dtype `image`."""
        with report_read_errors(entry.data_path):
            for batch in _read_episode_batches(entry, [key], _IMAGE_BATCH_ROWS):
                for cell in batch[key].to_pylist():
                    yield cell["bytes"] or (self.directory / cell["path"]).read_bytes()

    def read_instructions(self, entry: EpisodeEntry) -> tuple[str, ...]:
        tasks = entry.tasks
        if len(tasks) != 1:  # the list may include annotations that no row refers to
            indices = self.read_columns(entry, ["task_index"])["task_index"][:, 0]
            path = self.directory / (TASKS_PATH if self.is_version_3 else "meta/tasks.jsonl")
            with report_read_errors(path):
                texts: dict[int, Any] = {
                    record["task_index"]: record.get("task", record.get(PANDAS_INDEX_COLUMN))
                    for record in _read_records(path)
                }
                tasks = tuple(texts[index] for index in dict.fromkeys(indices.astype(int).tolist()))
        return tuple(task for task in tasks if isinstance(task, str) and task.strip())

    def _make_entry(self, record: dict[str, Any]) -> EpisodeEntry:
        info, index = self.info, int(record["episode_index"])

        def resolve_path(template: str | None, prefix: str, video_key: str = "") -> Path:
            fields = {"episode_index": index, "episode_chunk": index // info.chunks_size}
            if self.is_version_3:
                fields = {key: record[f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
            with report_read_errors(self.directory / INFO_PATH):
                return self.directory / (template or "").format(video_key=video_key, **fields)

        videos = {
            key: VideoSegment(
                resolve_path(info.video_path, f"videos/{key}", key),
                float(record.get(f"videos/{key}/from_timestamp", 0)),
            )
            for key, feature in info.features.items()
            if feature.dtype == "video"
        }
        tasks = record.get("tasks") or ()
        tasks = (tasks,) if isinstance(tasks, str) else tuple(tasks)
        data_path = resolve_path(info.data_path, "data")
        return EpisodeEntry(index, int(record["length"]), tasks, data_path, videos)


def _read_records(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a JSON Lines or Parquet file, without the statistics."""
    if path.suffix == ".jsonl":
        with path.open("rb") as lines:
            yield from (json.loads(line) for line in lines if line.strip())
        return
    with open_parquet(path) as file:
        keys = [key for key in file.schema_arrow.names if not key.startswith("stats/")]
        for batch in file.iter_batches(_BATCH_ROWS, columns=keys, use_threads=False):
            yield from batch.to_pylist()


def _read_episode_batches(
    entry: EpisodeEntry, keys: Sequence[str], batch_rows: int
) -> Iterator[pa.RecordBatch]:
    """Skips the row groups whose statistics exclude the episode, and stops at its last row."""
    with open_parquet(entry.data_path) as file:
        keys = list(dict.fromkeys(["episode_index", *keys]))
        if missing_keys := set(keys) - set(file.schema_arrow.names):
            raise KeyError(min(missing_keys))
        metadata, groups = file.metadata, []
        column = [leaf.path for leaf in file.schema].index("episode_index")
        for group in range(metadata.num_row_groups):
            bounds = metadata.row_group(group).column(column).statistics
            has_bounds = bounds is not None and bounds.has_min_max
            if not has_bounds or bounds.min <= entry.episode_index <= bounds.max:
                groups.append(group)
        has_started = False
        for batch in file.iter_batches(batch_rows, groups, keys, use_threads=False):
            rows = np.flatnonzero(batch["episode_index"].to_numpy() == entry.episode_index)
            if len(rows):
                has_started = True
                yield batch.slice(rows[0], len(rows))
            elif has_started:
                return


def _convert_column(column: pa.ChunkedArray) -> Array:
    values = column.combine_chunks()
    while pa.types.is_nested(values.type):
        values = values.flatten()
    return np.array(values.to_numpy(zero_copy_only=False), float)


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(23) == b"version https://git-lfs"
    except OSError:
        return False
