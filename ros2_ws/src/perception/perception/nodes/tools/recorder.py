"""`perception record`: human demonstrations, one bag each."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from rclpy.node import Node

from perception.config.rig import Rig
from perception.datasets.commanded_motion import get_command_topics, remap_command
from perception.datasets.recording import Recording
from perception.errors import PerceptionError
from perception.nodes.base import get_node_options
from perception.nodes.sensors import SensorSubscriber
from perception.nodes.session import RosSession, open_ros_session
from perception.nodes.tools.keyboard import is_key_pressed, read_key, use_cbreak_mode
from perception.nodes.transport import QosMatchingSubscriber
from perception.ros_io.bags.latched_messages import LatchedMessageCache
from perception.ros_io.bags.writer import BagWriter
from perception.ros_io.messages import (
    INSTRUCTION_TOPIC,
    STRING,
    Message,
    build_message,
    pack_message,
)

_KEYS = "[s]tart  [k]eep  [d]iscard  [q]uit"
_START_TIMEOUT = 10.0  # seconds that a start waits for frames


def record_demonstrations(rig: Rig, output_directory: Path, instruction: str) -> None:
    with suppress(KeyboardInterrupt), open_ros_session(rig) as session, use_cbreak_mode():
        recorder = EpisodeRecorder(session, rig, output_directory, instruction, _KEYS)
        print(f"Keys: {_KEYS}", flush=True)
        try:
            while True:
                session.spin_until(is_key_pressed)
                if (key := read_key()) == b"q":
                    return
                if key == b"s" and recorder.wait_for_sensors():
                    recorder.start_episode()
                elif key in (b"k", b"d"):
                    recorder.finish_episode(keep=key == b"k")
        finally:
            recorder.finish_episode(keep=True)  # only `d` discards a demonstration


def _keep_if_readable(path: Path) -> None:
    """Delete a truncated bag that has no frame, since `train` would refuse its whole directory."""
    try:
        Recording(path).check_readable()
    except PerceptionError:
        shutil.rmtree(path)
    else:
        print(f"Kept {path} as a partial recording.", flush=True)


class EpisodeRecorder:
    def __init__(
        self, session: RosSession, rig: Rig, output_directory: Path, instruction: str, prompt: str
    ) -> None:
        """`prompt` is printed after each episode."""
        output_directory.mkdir(parents=True, exist_ok=True)
        node = session.add_node(Node("recorder", **get_node_options(rig)))
        session.checks.append(self._raise_write_error)
        self._session, self._prompt = session, prompt
        self._node, self._rig, self._output_directory = node, rig, output_directory
        self._bag: BagWriter | None = None
        self._write_error: OSError | None = None
        self._latched_messages = LatchedMessageCache()
        self._sensors = SensorSubscriber(node, rig, on_message=self._on_message)
        topic = rig.resolve_topic(INSTRUCTION_TOPIC)
        if instruction:
            self._on_message(pack_message(topic, build_message(STRING, instruction), 0))
        else:
            QosMatchingSubscriber(node, {topic: STRING}, self._on_message)
        QosMatchingSubscriber(node, get_command_topics(rig), self._on_command)
        node.create_timer(2.0, self._warn_on_fault)

    @property
    def is_recording(self) -> bool:
        return self._bag is not None

    def wait_for_sensors(self) -> bool:
        """Prints the fault, and returns False, if no observations arrive."""
        if self._session.spin_until(self._sensors.is_receiving_observations, _START_TIMEOUT):
            return True
        print(f"Not recording. {self._sensors.find_fault()}", flush=True)
        return False

    def start_episode(self) -> None:
        if self._bag:
            return
        paths = (self._output_directory / f"episode_{number:04d}" for number in count(1))
        self._bag = BagWriter(next(path for path in paths if not path.exists()), self._rig)
        self._start_counts = self._get_frame_counts()
        now_ns = self._node.get_clock().now().nanoseconds
        for message in self._latched_messages.restamp_messages(now_ns):
            self.write_message(message)
        print(f"Recording {self._bag.path.name} …", flush=True)

    def _raise_write_error(self) -> None:
        """End the session after a failed write, which happened in a subscription's callback."""
        if self._write_error:
            raise self._write_error

    def finish_episode(self, keep: bool) -> None:
        bag, self._bag = self._bag, None
        if bag is None:
            return
        frames, dropped = (
            now - initial
            for now, initial in zip(self._get_frame_counts(), self._start_counts, strict=True)
        )
        bag.set_custom_data("dropped_frames", str(dropped))
        try:
            bag.close()
        except OSError as error:
            self._write_error = error
        if not keep:
            shutil.rmtree(bag.path)
            self._write_error = None
            print(f"Discarded. {self._prompt}", flush=True)
        elif self._write_error:
            _keep_if_readable(bag.path)
            raise self._write_error
        else:
            print(
                f"Kept {bag.path}: {frames} frames, {dropped} dropped. {self._prompt}", flush=True
            )

    def _get_frame_counts(self) -> tuple[int, int]:
        cameras = self._sensors.synchronizer.get_statistics().values()
        return int(sum(c["frames"] for c in cameras)), int(sum(c["missed"] for c in cameras))

    def _on_message(self, message: Message) -> None:
        self._latched_messages.add_message(message)
        self.write_message(message)

    def _on_command(self, message: Message) -> None:
        self.write_message(remap_command(message))

    def write_message(self, message: Message) -> None:
        if self._bag and not self._write_error:
            try:
                self._bag.write_message(message)
            except OSError as error:
                self._write_error = error

    def _warn_on_fault(self) -> None:
        if self._bag and (fault := self._sensors.find_fault()):
            print(f"Warning: {fault}", flush=True)
