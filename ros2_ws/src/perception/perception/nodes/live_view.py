"""Publishes the live view from the `camera` node, which has the images in every process layout."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rclpy.qos import qos_profile_sensor_data

from perception.control import conversions
from perception.control.markers import MARKER_ARRAY
from perception.errors import InputError
from perception.evaluation import view_messages
from perception.evaluation.overlay import get_plan_positions
from perception.geometry import Array
from perception.nodes import topics, view_topics
from perception.nodes.base import DIAGNOSTIC_ARRAY, BaseNode
from perception.nodes.transport import (
    create_raw_subscription,
    create_steady_timer,
    is_type_available,
)
from perception.nodes.worker import WorkerThread, lower_thread_priority
from perception.ros_io.messages import IMAGE, Message, get_stamp_ns, serialize_message
from perception.ros_io.point_clouds import POINT_CLOUD
from perception.types import SECOND, ActionChunk, Observation
from perception.utils.timing import RateLimiter

_VIEW_PERIOD, _SUBSCRIBER_CHECK_PERIOD = 0.1, 0.5  # seconds
_MAX_AGE_NS = 2 * SECOND  # of a plan or a heatmap that is still shown
_OUTPUT_TYPES = {
    view_topics.IMAGE: IMAGE,
    view_topics.POINTS: POINT_CLOUD,
    view_topics.PLAN_MARKERS: MARKER_ARRAY,
}


class LiveView:
    """Subscribes to its own inputs only while needed, and draws in a thread of low priority."""

    def __init__(self, node: BaseNode) -> None:
        self._node, self._rig = node, node.rig
        self._publishers = {
            topic: node.create_topic_publisher(topic, type_name, 1)
            for topic, type_name in _OUTPUT_TYPES.items()
            if is_type_available(type_name)
        }
        self._watched_topics: set[str] = set()
        self._subscriptions: dict[str, Any] = {}
        self._messages: dict[str, Message] = {}  # the newest of each input, by resolved topic
        self._caption = ""
        self._rate_limiter = RateLimiter(_VIEW_PERIOD)
        self._worker = WorkerThread(self._publish_view, lower_thread_priority)
        create_steady_timer(node, _SUBSCRIBER_CHECK_PERIOD, self.update_subscriptions)

    def add_observation(self, observation: Observation) -> None:
        if self._watched_topics and self._rate_limiter.is_due(observation.stamp_ns):
            self._worker.put(observation)

    def close(self) -> None:
        self._worker.close()

    def update_subscriptions(self) -> None:
        watched = {topic for topic, x in self._publishers.items() if x.get_subscription_count()}
        if self._worker.failure and self._watched_topics:  # which must not stop the stack
            self._node.get_logger().error(f"The live view has stopped: {self._worker.failure!r}")
        self._watched_topics = watched = set() if self._worker.failure else watched
        has_image, has_plan = view_topics.IMAGE in watched, bool(watched - {view_topics.POINTS})
        for topic in (topics.ACTIONS, view_topics.PREVIEW):
            self._set_subscribed(has_plan, topic, conversions.ACTIONS, self._store_message)
        self._set_subscribed(has_image, view_topics.HEATMAP, IMAGE, self._store_message)
        self._set_subscribed(has_image, topics.DIAGNOSTICS, DIAGNOSTIC_ARRAY, self._on_diagnostics)

    def _set_subscribed(
        self, is_needed: bool, topic: str, type_name: str, callback: Callable[[Message], None]
    ) -> None:
        if is_needed and topic not in self._subscriptions:
            self._subscriptions[topic] = create_raw_subscription(
                self._node,
                self._rig.resolve_topic(topic),
                type_name,
                callback,
                qos_profile_sensor_data,
            )
        elif not is_needed and topic in self._subscriptions:
            self._node.destroy_subscription(self._subscriptions.pop(topic))

    def _store_message(self, message: Message) -> None:
        self._messages[message.topic] = message

    def _on_diagnostics(self, message: Message) -> None:
        prefix = self._node.get_namespace()
        with suppress(InputError):  # any node may publish here
            for status in message.decode().status:
                if status.name.startswith(prefix) and status.name.endswith(self._node.options.mode):
                    self._caption = status.message

    def _read_recent_message(self, topic: str, stamp_ns: int) -> Any:
        """Raises InputError unless `topic` has a message from about `stamp_ns`."""
        message = self._messages.get(self._rig.resolve_topic(topic))
        content = message.decode() if message else None
        if (abs(get_stamp_ns(content) - stamp_ns) if content else math.inf) > _MAX_AGE_NS:
            raise InputError(f"there is no recent message on {topic}")
        return content

    def _read_plan(self, observation: Observation) -> Array:
        chunks: list[ActionChunk] = []
        for topic in (topics.ACTIONS, view_topics.PREVIEW):
            with suppress(InputError):  # the supervisor reports an invalid chunk
                content = self._read_recent_message(topic, observation.stamp_ns)
                chunks.append(conversions.read_action_chunk(content, self._rig))
        # A preview has the stamp of the hold that replaces it.
        newest = max(chunks, key=lambda x: (x.stamp_ns, len(x.times)), default=None)
        return get_plan_positions(observation.hand.pose, newest)

    def _read_heatmaps(self, observation: Observation) -> Array | None:
        with suppress(InputError):
            content = self._read_recent_message(view_topics.HEATMAP, observation.stamp_ns)
            return view_messages.read_heatmaps(content, len(observation.frames))
        return None

    def _publish_view(self, observation: Observation) -> None:
        base_frame, plan = self._rig.base_frame, self._read_plan(observation)
        for topic in self._watched_topics:
            if topic == view_topics.IMAGE:
                heatmaps = self._read_heatmaps(observation)
                message = view_messages.build_view_image(
                    observation, base_frame, heatmaps, plan, self._caption
                )
            elif topic == view_topics.POINTS:
                message = view_messages.build_view_points(observation, base_frame)
            else:
                message = view_messages.build_plan_markers(base_frame, plan)
            self._publishers[topic].publish(serialize_message(message))
