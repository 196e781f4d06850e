"""The `player` node: publishes a bag's sensor topics and clock at the recorded rate."""

import time

from perception.errors import PerceptionError
from perception.nodes import topics
from perception.nodes.base import OK, BaseNode, NodeStatus
from perception.nodes.transport import (
    LATCHED,
    create_steady_timer,
    is_latched_topic,
    is_type_available,
)
from perception.ros_io.messages import (
    CLOCK,
    INSTRUCTION_TOPIC,
    make_clock_message,
    serialize_message,
)
from perception.types import SECOND

_GRACE_PERIOD = 1.5  # seconds: for DDS discovery, and for the last frames' actions


class PlayerNode(BaseNode):
    def load(self) -> None:
        assert self.options.bag is not None
        recording = self.options.open_recording()
        bag, self._topic_publishers = recording.bag, {}
        for topic, (type_name, _) in bag.topics.items():
            is_instruction = topic.endswith(INSTRUCTION_TOPIC) and not self.options.instruction
            if (topic in recording.synchronizer.topics or is_instruction) and is_type_available(
                type_name
            ):
                name = topic.lstrip("/")
                for shared in (INSTRUCTION_TOPIC, "tf", "tf_static"):
                    name = shared if topic.endswith(f"/{shared}") else name
                qos = LATCHED if is_latched_topic(topic, type_name) else 50
                self._topic_publishers[topic] = self.create_topic_publisher(name, type_name, qos)
        self._required_publishers = [
            self._topic_publishers[topic] for topic in recording.synchronizer.required_topics
        ]
        self._clock_publisher = self.create_topic_publisher(topics.CLOCK, CLOCK, 10)
        self._messages = bag.read_messages(list(self._topic_publishers))
        if (first := next(self._messages, None)) is None:
            raise PerceptionError(f"{bag.path} has no sensor messages to play.")
        self._next, self._first_ns = first, first.received_ns
        self._start_time: float | None = None
        self._end_time: float | None = None
        create_steady_timer(self, 0.005, self._publish_due_messages)

    def get_status(self) -> NodeStatus:
        return NodeStatus(OK, "playing" if self._start_time else "waiting for the stack", {})

    def _publish_due_messages(self) -> None:
        now = time.monotonic()
        if self._start_time is None:
            has_subscribers = all(
                publisher.get_subscription_count() for publisher in self._required_publishers
            )
            has_action_publisher = self.options.mode == "external" or self.count_publishers(
                self.rig.resolve_topic(topics.ACTIONS)
            )
            self._start_time = (
                now + _GRACE_PERIOD
                if self.is_active and has_subscribers and has_action_publisher
                else None
            )
            return
        now_ns = self._first_ns + round((now - self._start_time) * SECOND)
        self._clock_publisher.publish(serialize_message(make_clock_message(max(now_ns, 0))))
        while self._end_time is None and self._next.received_ns <= now_ns:
            self._topic_publishers[self._next.topic].publish(self._next.data)
            if (next_message := next(self._messages, None)) is None:
                self._end_time = now + _GRACE_PERIOD
            else:
                self._next = next_message
        self.is_finished = self._end_time is not None and now > self._end_time
