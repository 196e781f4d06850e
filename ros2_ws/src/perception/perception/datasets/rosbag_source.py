"""A rosbag2 recording as an `EpisodeSource`."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perception.config.rig import Box, Rig, SensorsConfig, load_rig
from perception.datasets.commanded_motion import read_commanded_trajectory
from perception.datasets.corrections import read_correction_spans
from perception.datasets.episode_source import (
    EpisodeLabels,
    EpisodeMetadata,
    EpisodeReader,
    EpisodeSource,
)
from perception.datasets.recording import Recording, find_bags
from perception.errors import PerceptionError
from perception.ros_io.bags.reader import Bag
from perception.utils.files import compute_cache_key

_MAX_JOINT_STATE_GAP = 2.0  # seconds without a joint state


@dataclass(frozen=True)
class RosbagSource(EpisodeSource):
    path: Path
    sensors: SensorsConfig | None = None  # None uses the bag's rig, or else discovers the topics

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def location(self) -> str:
        return str(self.path)

    @property
    def identity(self) -> str:
        return str(self.path.resolve())

    def read_metadata(self) -> EpisodeMetadata:
        recording = Recording(self.path, self.sensors)
        bag, sensors = recording.bag, recording.sensors
        # The resolved sensors include the contents of the rig's calibration files.
        fingerprint = compute_cache_key(bag.files, sensors, sorted(bag.defects))
        duration, camera_names = recording.estimate_duration(), tuple(sensors.cameras)
        return EpisodeMetadata(
            fingerprint, sensors.has_depth, len(recording), duration, camera_names
        )

    def open_reader(self) -> EpisodeReader:
        recording = Recording(self.path, self.sensors, logs_warnings=False)
        observations = iter(recording)

        def read_labels() -> EpisodeLabels:
            deque(observations, maxlen=0)
            return _collect_labels(recording)

        return EpisodeReader(observations, read_labels)

    def read_tool_offset(self) -> tuple[float, float, float]:
        sensors = self.sensors or self._load_recorded_rig()
        return sensors.tool.offset if sensors else super().read_tool_offset()

    def read_workspace(self) -> Box | None:
        rig = self._load_recorded_rig()
        return rig.workspace if rig else None

    def _load_recorded_rig(self) -> Rig | None:
        rig_file = Bag(self.path).rig_file
        return load_rig(rig_file) if rig_file else None


def open_rosbag_episodes(path: Path, sensors: SensorsConfig | None) -> list[EpisodeSource]:
    """`path` is a bag, or a directory of bags or of bare storage files."""
    return [RosbagSource(bag_path, sensors) for bag_path in find_bags([path])]


def _collect_labels(recording: Recording) -> EpisodeLabels:
    """`recording` has been read to its end."""
    measured, *other_segments = recording.compute_trajectories().values()
    if other_segments or np.diff(measured.times).max(initial=0) > _MAX_JOINT_STATE_GAP:
        raise PerceptionError(
            f"Time jumps in {recording.bag.path}, so it is not one episode. "
            "Give each episode as its own bag."
        )
    return EpisodeLabels(
        measured_trajectory=measured,
        commanded_trajectory=read_commanded_trajectory(recording.bag, recording.sensors, measured),
        instructions=tuple(filter(None, recording.instructions or [recording.instruction])),
        defects=tuple(sorted(recording.bag.defects)),
        warnings=tuple(recording.warnings),
        correction_spans=read_correction_spans(recording.bag, measured),
    )
