"""The `blackbox` node: buffers recent messages, and saves them as a bag after a fault.

It has a process of its own, so that it outlives any other process that crashes.
"""

import math
import time
from collections import deque

from perception.control import conversions
from perception.errors import PerceptionError
from perception.nodes import topics
from perception.nodes.base import OK, WARN, BaseNode, NodeStatus
from perception.nodes.incidents import REQUESTED, save_incident
from perception.nodes.transport import QosMatchingSubscriber, create_steady_timer
from perception.ros_io import messages
from perception.ros_io.bags.latched_messages import LatchedMessageCache
from perception.ros_io.messages import Message, get_stamp_ns
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.types import SECOND
from perception.utils.files import get_incidents_directory

_BUFFER_DURATION, _POST_FAULT_DURATION = 6.0, 0.8  # seconds; the arm brakes in the second
# Seconds. At a multiple of the camera's period, every boundary could split a colour-depth pair.
_IMAGE_PERIOD = 0.093
_MAX_IMAGE_BANDWIDTH = 32e6  # bytes per second
_HEARTBEAT_TIMEOUT = 0.4  # seconds without the supervisor's heartbeat


class BlackboxNode(BaseNode):
    def load(self) -> None:
        rig = self.rig
        self._buffer: deque[tuple[float, Message]] = deque()
        self._latched_messages = LatchedMessageCache()
        self._sizes: dict[str, int] = {}  # of each topic's images, in bytes
        self._periods: dict[str, int] = {}  # period index of each topic's last buffered image
        self._heartbeat_time = math.inf  # of the supervisor, while the arm is enabled
        self._pending_save: tuple[float, str] | None = None
        self._status = NodeStatus(OK, "listening", {})
        stack_topics = {
            topics.ACTIONS: conversions.ACTIONS,
            topics.OPERATOR_ACTIONS: conversions.ACTIONS,
            topics.CONTROL_SOURCE: messages.STRING,
            topics.ENABLED: messages.BOOL,
            topics.STOPS: messages.STRING,
            messages.INSTRUCTION_TOPIC: messages.STRING,
            rig.controller.topic: conversions.get_command_type(rig.controller),
            **({rig.wrench_topic: messages.WRENCH} if rig.wrench_topic else {}),
        }
        topic_types = ObservationSynchronizer(rig).topics | {
            rig.resolve_topic(topic): type_name for topic, type_name in stack_topics.items()
        }
        QosMatchingSubscriber(self, topic_types, self._on_message)
        self.create_trigger_service(topics.SAVE, lambda: self._save_bag(REQUESTED))
        create_steady_timer(self, 0.1, self._poll_faults)

    def get_status(self) -> NodeStatus:
        return self._status

    def has_pending_work(self) -> bool:
        return self._pending_save is not None or self._heartbeat_time < math.inf

    def _on_message(self, message: Message) -> None:
        now = time.monotonic()
        if message.type in (messages.IMAGE, messages.COMPRESSED_IMAGE):
            if not self._is_image_due(message):
                return
        elif message.topic.endswith(topics.ENABLED):
            self._heartbeat_time = now if message.decode().data else math.inf
        elif message.topic.endswith(topics.STOPS):
            self._pending_save = self._pending_save or (
                now + _POST_FAULT_DURATION,
                message.decode().data,
            )
        self._latched_messages.add_message(message)
        self._buffer.append((now, message))
        while self._buffer[0][0] < now - _BUFFER_DURATION:
            self._buffer.popleft()

    def _is_image_due(self, image: Message) -> bool:
        """All topics share the same periods, so that colour and depth images stay paired."""
        self._sizes.setdefault(image.topic, len(image.data))
        seconds = max(_IMAGE_PERIOD, sum(self._sizes.values()) / _MAX_IMAGE_BANDWIDTH)
        period = get_stamp_ns(image.decode()) // round(seconds * SECOND)
        last, self._periods[image.topic] = self._periods.get(image.topic), period
        return period != last

    def _poll_faults(self) -> None:
        now = time.monotonic()
        if now - self._heartbeat_time > _HEARTBEAT_TIMEOUT:
            self._heartbeat_time, self._pending_save = (
                math.inf,
                self._pending_save or (now, "the supervisor's heartbeat timed out"),
            )
        if self._pending_save and now >= self._pending_save[0]:
            reason, self._pending_save = self._pending_save[1], None
            try:
                self._save_bag(reason)
            except PerceptionError as error:
                self._status = NodeStatus(WARN, str(error), {})
            self.publish_diagnostics()

    def _save_bag(self, reason: str) -> str:
        buffered = sorted((message for _, message in self._buffer), key=lambda m: m.received_ns)
        if not buffered:
            raise PerceptionError("cannot save a bag: no input message has been received")
        contents = [*self._latched_messages.restamp_messages(buffered[0].received_ns), *buffered]
        path = save_incident(get_incidents_directory(), self.rig, reason, contents)
        self._status = NodeStatus(OK, f"saved {path}", {})
        self._heartbeat_time += (
            time.monotonic() - self._buffer[-1][0]
        )  # no callback ran while saving
        return str(path)
