"""An episode that `perception export` wrote, read back with its sidecar files."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from perception.config.rig import Box
from perception.datasets.episode_source import EpisodeLabels, EpisodeMetadata, EpisodeReader
from perception.datasets.lerobot import sidecar
from perception.datasets.lerobot.features import STATE_KEY, get_image_key
from perception.datasets.lerobot.source import LeRobotSource
from perception.errors import PerceptionError
from perception.geometry import make_pose


@dataclass(frozen=True)
class ExportedSource(LeRobotSource):
    tool_offset: tuple[float, float, float] | None = None  # None keeps the recording's

    @property
    def directory(self) -> Path:
        return sidecar.get_sidecar_directory(self.dataset.directory, self.entry.episode_index)

    @property
    def name(self) -> str:
        return Path(sidecar.read_header(self.directory).name).name

    def read_metadata(self) -> EpisodeMetadata:
        header = sidecar.read_header(self.directory)
        files = [self.directory / name for name in sidecar.SIDECAR_FILES]
        return EpisodeMetadata(
            self.compute_fingerprint(self._list_image_keys(header), files, self.tool_offset),
            has_depth=header.has_depth,
            frame_count=header.observation_count,
            duration=header.duration,
            camera_names=header.camera_names,
            is_calibrated=header.is_calibrated,
        )

    def read_tool_offset(self) -> tuple[float, float, float]:
        return self.tool_offset or sidecar.read_header(self.directory).tool_offset

    def read_workspace(self) -> Box | None:
        return sidecar.read_header(self.directory).workspace

    def open_reader(self) -> EpisodeReader:
        directory, header = self.directory, sidecar.read_header(self.directory)
        states = self.dataset.read_columns(self.entry, [STATE_KEY])[STATE_KEY]
        measured = sidecar.read_trajectory(directory, "measured")
        if not measured or sidecar.compute_state_digest(states) != header.state_digest:
            raise PerceptionError(
                f"{self.location} was edited after its export, so {directory} does not match it. "
                "Export it again, or delete that directory to read it without depth or calibration."
            )
        times = sidecar.read_frame_indices(directory) / self.dataset.info.fps
        colors = [self.read_colors(key, times) for key in self._list_image_keys(header)]
        tool = make_pose(np.subtract(self.read_tool_offset(), header.tool_offset))
        observations = (
            replace(x, hand=replace(x.hand, pose=x.hand.pose @ tool))
            for x in sidecar.read_observations(directory, colors)
        )
        commanded = sidecar.read_trajectory(directory, "commanded")
        labels = EpisodeLabels(
            measured_trajectory=replace(measured, poses=measured.poses @ tool),
            commanded_trajectory=commanded and replace(commanded, poses=commanded.poses @ tool),
            instructions=self.dataset.read_instructions(self.entry),
            defects=header.defects,
            warnings=header.warnings,
            correction_spans=header.correction_spans,
        )
        return EpisodeReader(observations, lambda: labels)

    def _list_image_keys(self, header: sidecar.EpisodeHeader) -> list[str]:
        keys = list(map(get_image_key, header.camera_names))
        if missing_keys := [key for key in keys if key not in self.entry.videos]:
            raise PerceptionError(f"{self.location} lacks its video feature {missing_keys[0]}.")
        return keys
