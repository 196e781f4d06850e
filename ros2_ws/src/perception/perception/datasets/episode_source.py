"""The interface through which training reads an episode, whatever its storage format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from perception.config.rig import Box, ToolConfig
from perception.geometry import Array, Pose, resample_poses
from perception.types import Observation


@dataclass(frozen=True)
class EndEffectorTrajectory:
    """Poses of the tool centre point in the base frame, and gripper widths in metres."""

    start_ns: int
    times: Array  # [T] seconds after `start_ns`, increasing
    poses: Pose  # [T, 4, 4]
    widths: Array  # [T]

    def interpolate_pose(self, times: float | Array) -> Pose:
        return resample_poses(self.times, self.poses, times)

    def interpolate_width(self, times: float | Array) -> Array:
        return np.asarray(np.interp(times, self.times, self.widths))


@dataclass(frozen=True)
class EpisodeMetadata:
    """What is known without decoding the images."""

    fingerprint: str  # changes whenever the observations or the labels would; keys the cache
    has_depth: bool
    frame_count: int  # per camera; may be an estimate
    duration: float  # seconds; may be an estimate
    camera_names: tuple[str, ...] = ()  # in the order of the frames; empty if they have none
    is_calibrated: bool = True  # if False, a camera's intrinsics and pose are nominal


@dataclass(frozen=True)
class EpisodeLabels:
    measured_trajectory: EndEffectorTrajectory
    commanded_trajectory: EndEffectorTrajectory | None = None  # with the same `start_ns`
    instructions: tuple[str, ...] = ()  # those that are active while the arm moves
    defects: tuple[str, ...] = ()  # why the recording is partial, if it is
    warnings: tuple[str, ...] = ()  # for the caller to log
    # For a policy's rollout, each start and end of an operator's control, in seconds after the
    # measured trajectory's `start_ns`. Empty without a takeover, and None for a demonstration.
    correction_spans: tuple[tuple[float, float], ...] | None = None


class EpisodeReader(NamedTuple):
    """One pass over an episode. `read_labels` may consume what remains of `observations`."""

    observations: Iterator[Observation]
    read_labels: Callable[[], EpisodeLabels]


class EpisodeSource(ABC):
    """A reference to one episode. It is pickled for worker processes, so it holds no open file.

    Every method raises PerceptionError for an episode that cannot be read.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """A short name, for summaries."""

    @property
    def location(self) -> str:
        """Identifies the episode in warnings and errors."""
        return self.name

    @property
    def identity(self) -> str:
        """Equal for two sources of the same episode, of which `open_episodes` keeps one."""
        return self.location

    @abstractmethod
    def read_metadata(self) -> EpisodeMetadata: ...

    @abstractmethod
    def open_reader(self) -> EpisodeReader:
        """Starts at the first observation on every call."""

    def read_tool_offset(self) -> tuple[float, float, float]:
        """The rig's `tool.offset`, which the episode's poses include."""
        return ToolConfig().offset

    def read_workspace(self) -> Box | None:
        """The workspace of the rig that recorded the episode, if it is known."""
        return None
