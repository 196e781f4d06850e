"""Publishing and subscribing as CDR bytes, which avoids rclpy's slow conversion of each field."""

import importlib
import importlib.util
import time
from collections.abc import Callable
from typing import Any

from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

from perception.ros_io.goal_topics import GOAL_TOPIC_PREFIX
from perception.ros_io.messages import CAMERA_INFO, JOINT_STATE, STRING, TF, TYPES, Message

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)

_QUEUE_DEPTHS = {JOINT_STATE: 200, TF: 200}  # 0.2 s at 1 kHz
_DEFAULT_QUEUE_DEPTH = 10
_QOS_CHECK_PERIOD = 1.0  # seconds between QoS checks of a topic that is already subscribed


def get_message_class(name: str) -> Any:
    package, submodule, class_name = name.split("/")
    TYPES.get_msgdef(name)  # its codec is generated now, and not on the first message
    return getattr(importlib.import_module(f"{package}.{submodule}"), class_name)


def create_steady_timer(node: Node, period: float, callback: Callable[[], None]) -> Any:
    """A timer that is unaffected when the ROS clock pauses or jumps."""
    return node.create_timer(period, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))


def is_type_available(type_name: str) -> bool:
    return importlib.util.find_spec(type_name.split("/")[0]) is not None


def create_raw_subscription(
    node: Node, topic: str, type_name: str, callback: Callable[[Message], None], qos: Any
) -> Any:
    clock = node.get_clock()

    def on_data(data: bytes) -> None:
        callback(Message(topic, type_name, data, clock.now().nanoseconds))

    return node.create_subscription(get_message_class(type_name), topic, on_data, qos, raw=True)


class QosMatchingSubscriber:
    """Subscriptions that match their publishers' QoS.

    No single QoS works: a reliable reader gets nothing from a best-effort camera, and a
    best-effort reader loses a reliable camera's large frames.
    """

    def __init__(
        self, node: Node, topics: dict[str, str], callback: Callable[[Message], None]
    ) -> None:
        self._node, self._callback = node, callback
        self._topics = {
            topic: type_id for topic, type_id in topics.items() if is_type_available(type_id)
        }
        for type_id in self._topics.values():
            get_message_class(type_id)
        self._subscriptions: dict[str, tuple[QoSProfile, Any]] = {}
        self._next_check_time = 0.0
        self._timer = create_steady_timer(node, 0.1, self._match_qos)

    def is_published(self, topic: str) -> bool:
        return bool(self._node.count_publishers(topic))

    def get_reliability(self, topic: str) -> str:
        return str(self._subscriptions[topic][0].reliability.name).lower().replace("_", " ")

    def diagnose_missing_messages(self, topic: str) -> str:
        """The likely cause, for a topic on which nothing arrives."""
        offers = self._node.get_publishers_info_by_topic(topic)
        if not offers:
            type_id = self._topics[topic]
            others = [
                t for t, type_ids in self._node.get_topic_names_and_types() if type_id in type_ids
            ]
            similar = ", ".join(t for t in others if self.is_published(t)) or "none"
            return (
                f"{topic} has no publisher (topics of its type: {similar}). Start its driver with "
                "the same ROS_DOMAIN_ID; if it runs on another machine, set `network: lan`"
            )
        if offers[0].topic_type != self._topics[topic]:
            return f"{topic} is a {offers[0].topic_type}, not a {self._topics[topic]}"
        return (
            f"{topic} has a publisher but no messages. Its device may have stalled, or its frames "
            "do not fit shared memory: start the driver with the DDS profile in launch/dds"
        )

    def close(self) -> None:
        self._node.destroy_timer(self._timer)
        for _, subscription in self._subscriptions.values():
            self._node.destroy_subscription(subscription)

    def _match_qos(self) -> None:
        recheck = time.monotonic() > self._next_check_time
        if recheck:
            self._next_check_time = time.monotonic() + _QOS_CHECK_PERIOD
        for topic, type_id in self._topics.items():
            if topic in self._subscriptions and not recheck:
                continue
            publishers = self._node.get_publishers_info_by_topic(topic)
            offers = [p.qos_profile for p in publishers if p.topic_type == type_id]
            if not offers:
                continue
            qos = QoSProfile(depth=_QUEUE_DEPTHS.get(type_id, _DEFAULT_QUEUE_DEPTH))
            if any(offer.reliability != ReliabilityPolicy.RELIABLE for offer in offers):
                qos.reliability = ReliabilityPolicy.BEST_EFFORT
            elif is_latched_topic(topic, type_id) and all(
                o.durability == LATCHED.durability for o in offers
            ):
                qos.durability = LATCHED.durability
            old_qos, old = self._subscriptions.get(topic, (None, None))
            if type_id == STRING and old_qos and old_qos.durability != LATCHED.durability:
                # Returning to transient-local would redeliver a superseded instruction.
                qos.durability = old_qos.durability
            if old_qos != qos:
                if old:
                    self._node.destroy_subscription(old)
                self._subscriptions[topic] = (
                    qos,
                    create_raw_subscription(self._node, topic, type_id, self._callback, qos),
                )


def is_latched_topic(topic: str, type_id: str) -> bool:
    """Whether a message from before the subscription is still valid, unlike an image or state."""
    return (
        type_id in (CAMERA_INFO, STRING)
        or topic.endswith("/tf_static")
        or GOAL_TOPIC_PREFIX in topic
    )
