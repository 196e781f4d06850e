"""Subscribes to a rig's sensor topics and synchronises them into observations."""

import math
import time
from collections.abc import Callable

from rclpy.node import Node

from perception.config.rig import Rig
from perception.errors import InputError
from perception.nodes.transport import QosMatchingSubscriber, is_type_available
from perception.ros_io.messages import TF, Message, format_names
from perception.sensors.joints import GRIPPER_JOINT_HINT
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.types import Observation

_STALE_TIMEOUT = 1.5  # seconds for which a fault or a message counts as current
_NO_FINGERS = (
    "The joint states have no finger joints. "
    "Add the gripper's topic, such as /franka_gripper/joint_states, to `joint_states` in the rig."
)


class SensorSubscriber:
    def __init__(
        self,
        node: Node,
        rig: Rig,
        on_observation: Callable[[Observation], None] = lambda observation: None,
        on_frame: Callable[[str, int], None] = lambda camera, stamp_ns: None,
        on_message: Callable[[Message], None] = lambda message: None,
    ) -> None:
        self._on_observation, self._message_callback = on_observation, on_message
        self.synchronizer = ObservationSynchronizer(
            rig, lambda topic: self.inputs.is_published(topic), on_frame
        )
        self.inputs: QosMatchingSubscriber = QosMatchingSubscriber(
            node, self.synchronizer.topics, self._on_message
        )
        self._receive_times: dict[str, float] = {}
        self._observation_time = self._fault_time = -math.inf
        self._fault = ""
        self._needs_fingers = rig.gripper.type != "none"

    def is_receiving_observations(self) -> bool:
        return self._observation_time > time.monotonic() - _STALE_TIMEOUT

    def find_fault(self) -> str | None:
        """The inputs' current fault and how to fix it, if any."""
        since = time.monotonic() - _STALE_TIMEOUT
        if self._fault_time > since:
            return self._fault
        stale_topics = [
            t
            for t in self.synchronizer.required_topics
            if self._receive_times.get(t, -math.inf) < since
        ]
        if stale_topics:
            return ". ".join(map(self.inputs.diagnose_missing_messages, stale_topics)) + "."
        if (finding := self.synchronizer.stamp_monitor.check_clocks()) and finding.level == "FAIL":
            return finding.text
        if self.is_receiving_observations():
            if self.synchronizer.has_gripper_state or not self._needs_fingers:
                return None
            if unread := self.synchronizer.joint_reader.list_unread_joints():
                return f"No gripper is read from {format_names(unread)}. {GRIPPER_JOINT_HINT}"
            return _NO_FINGERS
        blocker = self.synchronizer.describe_stall()
        hint = (
            " The ROS 2 wheels have no TF." if "TF" in blocker and not is_type_available(TF) else ""
        )
        return f"No frames: {blocker}.{hint}"

    def _on_message(self, message: Message) -> None:
        self._receive_times[message.topic] = now = time.monotonic()
        self._message_callback(message)
        try:
            self.synchronizer.add_message(message)
            while observation := self.synchronizer.poll_observation():
                self._observation_time = now
                self._on_observation(observation)
        except InputError as error:
            self._fault, self._fault_time = str(error), now
