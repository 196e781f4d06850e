"""Reads a bag as an episode: observations, the end-effector trajectory and the instruction."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from perception.config.rig import SensorsConfig, load_rig
from perception.datasets import discovery
from perception.datasets.episode_source import EndEffectorTrajectory
from perception.datasets.instructions import InstructionLog, select_instruction
from perception.datasets.joint_discovery import HEAD_LENGTH
from perception.errors import InputError, PerceptionError
from perception.geometry import Array
from perception.ros_io.bags.reader import (
    Bag,
    is_one_recording,
    list_storage_files,
    make_natural_sort_key,
    resolve_bag_path,
)
from perception.ros_io.bags.writer import INCIDENT_REASON_KEY
from perception.ros_io.errors import ConfigurationError
from perception.ros_io.messages import INSTRUCTION_TOPIC, STRING, format_names
from perception.sensors.frame_checks import check_frame
from perception.sensors.joints import GRIPPER_JOINT_HINT
from perception.sensors.pose_check import check_pose
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.types import SECOND, Observation

_log = logging.getLogger(__name__)

_TRAJECTORY_PERIOD_NS = SECOND // 60  # denser joint states add nothing to the actions
_MAX_INITIAL_ERRORS = 100  # before the first valid frame
_CLOCK_CHECK_INTERVAL = 32  # observations


def find_bags(paths: list[Path]) -> list[Path]:
    """Each path is a bag, or a directory of bags or of bare storage files."""
    bags = []
    for path in map(resolve_bag_path, paths):
        files = list_storage_files(path) if path.is_dir() else []
        if files and ((path / "metadata.yaml").exists() or is_one_recording(files)):
            bags.append(path)
        else:
            subdirectories = [
                directory for directory in path.glob("*/") if list_storage_files(directory)
            ]
            bags += sorted(files + subdirectories, key=make_natural_sort_key) or [path]
    return list({bag.resolve(): bag for bag in bags}.values())


class Recording:
    def __init__(
        self, path: Path, sensors: SensorsConfig | None = None, logs_warnings: bool = True
    ) -> None:
        """The rig is the one given, or else the one saved in the bag, or else is discovered."""
        self.bag = bag = Bag(path)
        if not bag.topics:
            raise PerceptionError(f"{bag.path} has nothing to read. {bag.describe_contents()}")
        if sensors is None and bag.rig_file:
            sensors = load_rig(bag.rig_file)
        self.sensors = (
            discovery.match_recorded_topics(sensors, bag)
            if sensors
            else discovery.discover_sensors(bag)
        )
        self.synchronizer = ObservationSynchronizer(
            self.sensors, bag.topics.__contains__, on_joints=self._on_joint_sample
        )
        self.error_counts: Counter[str] = Counter()  # messages that were skipped, by reason
        self.warnings: list[str] = []  # of the sensor checks; complete once the bag has been read
        self._logs_warnings = logs_warnings
        self._instructions = InstructionLog()
        self._arm_samples = [_SampleSeries(7)]  # one per clock reset, plus the initial one
        self._gripper_samples = [_SampleSeries(1)]
        self._first_observation: Observation | None = None
        self._observation_count = 0
        self._clock_warning: str | None = None
        self._is_read = False

    @property
    def instructions(self) -> list[str]:
        """Those under which the arm has moved so far."""
        return self._instructions.executed

    @property
    def instruction(self) -> str:
        """While the bag is streamed, the current one. Afterwards, the episode's label.

        Raises PerceptionError if the bag has been read and demonstrates several instructions.
        """
        if not self._is_read:
            return self._instructions.current
        return (
            select_instruction(str(self.bag.path), self.instructions) or self._instructions.current
        )

    def __len__(self) -> int:
        """How many observations there are, if none is dropped."""
        return min(self.bag.topics[c.color_topic].message_count for c in self.synchronizer.cameras)

    def check_readable(self) -> None:
        """Raises PerceptionError, having read as little as it can, if the bag gives no frames."""
        next(iter(Recording(self.bag.path, self.sensors)))

    def estimate_duration(self) -> float:
        """Roughly, in seconds: the count of frames times the period of the first few."""
        first = islice(self.bag.read_messages([self.synchronizer.cameras[0].color_topic]), 5)
        periods = np.diff([message.received_ns for message in first])
        return len(self) * float(np.median(periods)) / SECOND if len(periods) else 0.0

    def __iter__(self) -> Iterator[Observation]:
        """Streams the bag, once."""
        instructions = [x for x in self.bag.list_topics(STRING) if x.endswith(INSTRUCTION_TOPIC)]
        self._register_joints()
        for message in self.bag.read_messages([*self.synchronizer.topics, *instructions]):
            try:
                if message.topic in instructions:
                    self._instructions.add_text(message.decode().data)
                else:
                    self.synchronizer.add_message(message)
            except InputError as error:
                self._handle_input_error(error)
            yield from self._drain_observations(is_final=False)
        yield from self._drain_observations(is_final=True)
        self._check_clocks()
        if self._first_observation is None:
            reason = next(iter(self.error_counts), f"{self.synchronizer.describe_stall()}.")
            raise PerceptionError(f"{self.bag.path} gives no frames: {reason}")
        self._collect_warnings(self._first_observation)
        self._is_read = True

    def compute_trajectories(self) -> dict[int, EndEffectorTrajectory]:
        """The trajectories, keyed by the count of earlier clock resets. Read the bag first."""
        trajectories = {}
        for segment, (arm, fingers) in enumerate(
            zip(self._arm_samples, self._gripper_samples, strict=True)
        ):
            if arm.stamps:
                start_ns = arm.stamps[0]
                times, q = arm.to_arrays(start_ns)
                robot = self.sensors.robot_model
                widths = np.full(len(times), robot.gripper.max_width)
                if fingers.stamps:
                    finger_times, measured = fingers.to_arrays(start_ns)
                    widths = np.interp(times, finger_times, measured[:, 0])
                # In batches, since the link poses take seven times the result's memory.
                parts = np.array_split(q, len(q) // 4096 + 1)
                poses = np.concatenate(
                    [robot.forward_kinematics(x) @ self.sensors.tool.pose for x in parts]
                )
                trajectories[segment] = EndEffectorTrajectory(start_ns, times, poses, widths)
        return trajectories

    def _drain_observations(self, is_final: bool) -> Iterator[Observation]:
        while True:
            try:
                observation = self.synchronizer.poll_observation(is_final)
            except InputError as error:
                self._handle_input_error(error)
                continue
            if observation is None:
                return
            self._first_observation = self._first_observation or observation
            self._observation_count += 1
            if self._observation_count % _CLOCK_CHECK_INTERVAL == 0:
                self._check_clocks()
            self._instructions.add_hand_state(observation.hand)
            yield observation

    def _handle_input_error(self, error: InputError) -> None:
        # An incident bag must open, since such an error may be the reason that it was saved.
        if (
            isinstance(error, ConfigurationError)
            and INCIDENT_REASON_KEY not in self.bag.custom_data
        ):
            raise PerceptionError(f"{self.bag.path}: {error}")
        self.error_counts[str(error)] += 1
        if self._first_observation is None and self.error_counts.total() >= _MAX_INITIAL_ERRORS:
            self._check_clocks()
            raise PerceptionError(f"{self.bag.path} gives no frames: {error}")

    def _register_joints(self) -> None:
        """Makes the choice of joints and topics independent of which message comes first."""
        for topic in map(self.sensors.resolve_topic, self.sensors.joint_states):
            for state in self.bag.read_first_messages([topic], HEAD_LENGTH // 4):
                with suppress(InputError):  # raised again while the bag is streamed
                    self.synchronizer.joint_reader.register_state(topic, state)

    def _check_clocks(self) -> None:
        if finding := self.synchronizer.stamp_monitor.check_clocks():
            if finding.level == "FAIL" and INCIDENT_REASON_KEY not in self.bag.custom_data:
                raise PerceptionError(f"{self.bag.path}: {finding.text}")
            self._clock_warning = finding.text

    def _collect_warnings(self, observation: Observation) -> None:
        """A bag need not show the arm or the table, so an unconfirmed pose is not reported."""
        self.warnings = [self._clock_warning] if self._clock_warning else []
        if all(camera.has_pose for camera in self.synchronizer.cameras):
            for index, name in enumerate(self.sensors.cameras):
                findings = check_frame(name, observation.frames[index])
                self.warnings += [finding.text for finding in findings if finding.level != "ok"]
                finding = check_pose(name, observation, index, self.sensors.robot_model)
                if finding.level == "FAIL":
                    self.warnings.append(finding.text)
        if unread := self.synchronizer.joint_reader.list_unread_joints():
            self.warnings.append(
                f"No gripper is read, and these joints are ignored: {format_names(unread)}. "
                + GRIPPER_JOINT_HINT
            )
        if self._logs_warnings:
            for warning in self.warnings:
                _log.warning("%s: %s", self.bag.path, warning)

    def _on_joint_sample(self, stamp_ns: int, q: Array | None, width: float | None) -> None:
        while len(self._arm_samples) <= self.synchronizer.clock_reset_count:
            self._arm_samples.append(_SampleSeries(7))
            self._gripper_samples.append(_SampleSeries(1))
        if q is not None:
            self._arm_samples[-1].add(stamp_ns, q.tolist())
        if width is not None:
            self._gripper_samples[-1].add(stamp_ns, [width])


class _SampleSeries:
    def __init__(self, columns: int) -> None:
        self.stamps = array("q")
        self._values = array("d")
        self._columns = columns

    def add(self, stamp_ns: int, values: list[float]) -> None:
        if not self.stamps or stamp_ns - self.stamps[-1] >= _TRAJECTORY_PERIOD_NS:
            self.stamps.append(stamp_ns)
            self._values.extend(values)

    def to_arrays(self, start_ns: int) -> tuple[Array, Array]:
        times = (np.array(self.stamps) - start_ns) / SECOND
        return times, np.array(self._values).reshape(-1, self._columns)
