"""One pass over an episode for `perception replay`, with what the report says about its data."""

from collections.abc import Iterator

import numpy as np

from perception.config.rig import CameraConfig, SensorsConfig, ToolConfig
from perception.datasets.episode_source import EndEffectorTrajectory, EpisodeSource
from perception.datasets.recording import Recording
from perception.datasets.rosbag_source import RosbagSource
from perception.ros_io.bags.writer import INCIDENT_REASON_KEY
from perception.types import Observation

CameraStatistics = dict[str, dict[str, float]]

_MAX_KINEMATIC_ERROR = 0.01  # between the elements of two poses


class EpisodeInput:
    """Any source. The labels are read first, since the policy needs the instruction."""

    clock_reset_count = 0

    def __init__(self, source: EpisodeSource, rig: SensorsConfig | None) -> None:
        """`rig` gives the gripper, with which a policy server's joint targets become poses."""
        self._source, self._metadata = source, source.read_metadata()
        self._labels = source.open_reader().read_labels()
        self._first_observation = first = next(source.open_reader().observations)
        self.name, self.expected_frame_count = source.name, self._metadata.frame_count
        self.instruction = next(iter(self._labels.instructions), "")
        self.defects = self._labels.defects
        names = self._metadata.camera_names or [f"camera_{i}" for i in range(len(first.frames))]
        cameras = {
            name: CameraConfig(color=f"color_{i}", depth=None if x.depth is None else f"depth_{i}")
            for i, (name, x) in enumerate(zip(names, first.frames, strict=True))
        }
        rig = rig or SensorsConfig(base_frame="link0", joint_states=("joints",), cameras=cameras)
        tool = ToolConfig(offset=source.read_tool_offset())
        self.sensors = rig.model_copy(update={"cameras": cameras, "tool": tool})

    def __iter__(self) -> Iterator[Observation]:
        return self._source.open_reader().observations

    def compute_trajectories(self) -> dict[int, EndEffectorTrajectory]:
        return {0: self._labels.measured_trajectory}

    def get_camera_statistics(self, frame_count: int) -> CameraStatistics:
        statistics = {"frames": frame_count, "missed": 0, "dropped": 0, "max_skew_ms": 0.0}
        return {name: dict(statistics) for name in self.sensors.cameras}

    def collect_notes(self, frame_count: int, points: str | None) -> list[str]:
        """`points` is the model's `EncoderConfig.points`, or None for a policy server."""
        notes, first = list(self._labels.warnings), self._first_observation
        if len(self._labels.instructions) > 1:
            notes.append("The episode has several instructions. Its first is the default.")
        if points not in (None, "image") and not self._metadata.is_calibrated:
            notes.append("The cameras are uncalibrated, but this model needs their calibration.")
        if points is None and (joints := first.frames[0].joints) is not None:
            pose = self.sensors.robot_model.forward_kinematics(joints) @ self.sensors.tool.pose
            if np.abs(pose - first.hand.pose).max() > _MAX_KINEMATIC_ERROR:
                notes.append(
                    "The episode has another gripper, which offsets the poses of joint-space "
                    "actions. Give a --rig with that gripper."
                )
        return notes


class BagInput:
    """A bag need not be a valid episode: its clock may jump, and its instruction may change."""

    def __init__(self, source: RosbagSource) -> None:
        self.recording = recording = Recording(source.path, source.sensors)
        self.name, self.expected_frame_count = source.name, len(recording)
        self.sensors = recording.sensors

    @property
    def instruction(self) -> str:
        return self.recording.instruction

    @property
    def clock_reset_count(self) -> int:
        return self.recording.synchronizer.clock_reset_count

    @property
    def defects(self) -> tuple[str, ...]:
        return tuple(sorted(self.recording.bag.defects))

    def __iter__(self) -> Iterator[Observation]:
        return iter(self.recording)

    def compute_trajectories(self) -> dict[int, EndEffectorTrajectory]:
        return self.recording.compute_trajectories()

    def get_camera_statistics(self, frame_count: int) -> CameraStatistics:
        return self.recording.synchronizer.get_statistics()

    def collect_notes(self, frame_count: int, points: str | None) -> list[str]:
        recording = self.recording
        notes = list(recording.warnings)
        if reason := recording.bag.custom_data.get(INCIDENT_REASON_KEY):
            notes.append(f"This bag was saved for this reason: {reason}.")
        notes += [
            f"Skipped {count} messages. {error}"
            for error, count in recording.error_counts.most_common(10)
        ]
        if frame_count < 0.9 * len(recording):
            notes.append(f"Only {frame_count} of {len(recording)} frames were usable.")
        if not recording.synchronizer.has_gripper_state:
            notes.append("The bag has no finger joints, so the gripper counts as open throughout.")
        if self.clock_reset_count:
            notes.append("Time jumps back in this bag. The memory was cleared at each jump.")
        return notes


ReplayInput = EpisodeInput | BagInput


def open_replay_input(source: EpisodeSource, rig: SensorsConfig | None) -> ReplayInput:
    return BagInput(source) if isinstance(source, RosbagSource) else EpisodeInput(source, rig)


def check_readable(source: EpisodeSource) -> None:
    """Raises PerceptionError, having read as little as it can, if `source` gives no frames."""
    if isinstance(source, RosbagSource):
        Recording(source.path, source.sensors).check_readable()
    else:
        source.read_metadata()
