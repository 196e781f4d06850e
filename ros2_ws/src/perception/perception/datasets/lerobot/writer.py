"""Assembles encoded episodes into a data set of LeRobot's format 3.0."""

import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from perception.datasets.lerobot import sidecar
from perception.datasets.lerobot.dataset import INFO_PATH, PANDAS_INDEX_COLUMN, TASKS_PATH
from perception.datasets.lerobot.episode_encoder import (
    COLUMNS_FILE,
    INSTRUCTION_FILE,
    EncodingSettings,
    get_video_name,
)
from perception.datasets.lerobot.features import (
    JOINTS_KEY,
    describe_column,
    describe_video,
    get_image_key,
)
from perception.datasets.lerobot.statistics import RunningStatistics
from perception.datasets.lerobot.video import select_pixel_format
from perception.geometry import Array
from perception.utils.files import write_json

_CHUNK_SIZE = 1000  # files in a directory; each episode has its own
_INDEX_FILE_ROWS = 200  # episodes in a file under meta/episodes
_FILE_NAME = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_FILE_NAME}.parquet", f"videos/{{video_key}}/{_FILE_NAME}.mp4"
_EPISODES_PATH = f"meta/episodes/{_FILE_NAME}.parquet"


class DatasetWriter:
    def __init__(
        self, directory: Path, episode_directories: Sequence[Path], settings: EncodingSettings
    ) -> None:
        """`episode_directories` are from `encode_episode`, and are left intact."""
        self._directory, self._settings = directory, settings
        self._episode_directories = episode_directories
        self._image_keys = list(map(get_image_key, settings.image_sizes))
        self._statistics: dict[str, RunningStatistics] = defaultdict(RunningStatistics)
        self._task_indices: dict[str, int] = {}
        self._row_count = 0
        self._has_joints = all(JOINTS_KEY in _read_columns(x) for x in episode_directories)

    def write_dataset(self) -> None:
        """Writes meta/info.json last."""
        records = map(self._write_episode, range(len(self._episode_directories)))
        while batch := list(islice(records, _INDEX_FILE_ROWS)):
            position = _get_file_position(batch[0]["episode_index"] // _INDEX_FILE_ROWS)
            rows = [record | _add_prefix("meta/episodes", position) for record in batch]
            pq.write_table(pa.Table.from_pylist(rows), self._make_path(_EPISODES_PATH, position))
        self._write_tasks()
        summaries = {key: x.compute_summary() for key, x in self._statistics.items()}
        write_json(self._directory / "meta/stats.json", summaries)
        write_json(self._directory / INFO_PATH, self._make_info())

    def _write_episode(self, index: int) -> dict[str, Any]:
        """Returns the episode's row of meta/episodes."""
        directory, fps = self._episode_directories[index], self._settings.fps
        columns, position = _read_columns(directory), _get_file_position(index)
        if not self._has_joints:
            columns.pop(JOINTS_KEY, None)
        task = (directory / INSTRUCTION_FILE).read_bytes().decode()
        task_index = self._task_indices.setdefault(task, len(self._task_indices))
        frame_indices = np.arange(length := len(columns[self._image_keys[0]]))
        columns |= {
            "timestamp": (frame_indices / fps).astype(np.float32),
            "frame_index": frame_indices,
            "episode_index": np.full(length, index),
            "index": self._row_count + frame_indices,
            "task_index": np.full(length, task_index),
        }
        table = {
            key: _convert_array(x) for key, x in columns.items() if key not in self._image_keys
        }
        pq.write_table(pa.table(table), self._make_path(_DATA_PATH, position))
        record = {"episode_index": index, "tasks": [task], "length": length}
        record |= _add_prefix("data", position)
        record["dataset_from_index"] = self._row_count
        record["dataset_to_index"] = self._row_count = self._row_count + length
        for camera_index, key in enumerate(self._image_keys):
            video_path = self._make_path(_VIDEO_PATH, position | {"video_key": key})
            _link_file(directory / get_video_name(camera_index), video_path)
            span = {"from_timestamp": 0.0, "to_timestamp": length / fps}
            record |= _add_prefix(f"videos/{key}", position | span)
        sidecar_directory = sidecar.get_sidecar_directory(self._directory, index)
        sidecar_directory.mkdir(parents=True)
        for name in sidecar.SIDECAR_FILES:
            _link_file(directory / name, sidecar_directory / name)
        for key, values in columns.items():
            (statistics := RunningStatistics()).add_frames(values)
            record |= _add_prefix(f"stats/{key}", statistics.compute_summary())
            self._statistics[key].add_frames(values)
        return record

    def _write_tasks(self) -> None:
        """LeRobot reads this file with pandas, and expects the texts as the index."""
        tasks = self._task_indices
        table = pa.table({"task_index": list(tasks.values()), PANDAS_INDEX_COLUMN: list(tasks)})
        fields = [
            ("task_index", "task_index", "int64", "int64"),
            (None, PANDAS_INDEX_COLUMN, "unicode", "object"),
        ]
        keys = ("name", "field_name", "pandas_type", "numpy_type")
        columns = [dict(zip(keys, field, strict=True), metadata=None) for field in fields]
        pandas = {"index_columns": [PANDAS_INDEX_COLUMN], "column_indexes": [], "columns": columns}
        table = table.replace_schema_metadata({"pandas": json.dumps(pandas)})
        pq.write_table(table, self._directory / TASKS_PATH)

    def _make_info(self) -> dict[str, Any]:
        settings, episode_count = self._settings, len(self._episode_directories)
        videos = {
            key: describe_video(size, settings.fps, select_pixel_format(size, settings.crf))
            for key, size in zip(self._image_keys, settings.image_sizes.values(), strict=True)
        }
        columns = {key: describe_column(key) for key in self._statistics if key not in videos}
        return {
            "codebase_version": "v3.0",
            "robot_type": "franka",
            "total_episodes": episode_count,
            "total_frames": self._row_count,
            "total_tasks": len(self._task_indices),
            "chunks_size": _CHUNK_SIZE,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": settings.fps,
            "splits": {"train": f"0:{episode_count}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH,
            "features": videos | columns,
        }

    def _make_path(self, template: str, fields: dict[str, Any]) -> Path:
        """Creates the path's directory."""
        path = self._directory / template.format(**fields)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _read_columns(episode_directory: Path) -> dict[str, Array]:
    with np.load(episode_directory / COLUMNS_FILE) as arrays:
        return dict(arrays)


def _get_file_position(file_number: int) -> dict[str, Any]:
    return {"chunk_index": file_number // _CHUNK_SIZE, "file_index": file_number % _CHUNK_SIZE}


def _add_prefix(prefix: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in fields.items()}


def _convert_array(values: Array) -> pa.Array:
    flat = pa.array(values.ravel())
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _link_file(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # the file system has no hard links
        shutil.copyfile(source, target)
