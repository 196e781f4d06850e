"""The last stage of the pipeline, which publishes action chunks."""

from collections.abc import Mapping
from typing import Any

from perception.control import conversions
from perception.nodes import topics
from perception.nodes.base import OK, WARN, NodeStatus
from perception.nodes.stage import StageNode
from perception.nodes.transport import LATCHED, create_raw_subscription
from perception.policies.hold import Hold
from perception.ros_io.messages import STRING, Message, serialize_message
from perception.types import SECOND, ActionChunk, ControlSource
from perception.utils.timing import LatencyStatistics


class ActionNode(StageNode):
    def load(self) -> None:
        self._latency, self._control_source = LatencyStatistics(), ControlSource.NONE.value
        self._publisher = self.create_topic_publisher(topics.ACTIONS, conversions.ACTIONS, 10)
        topic = self.rig.resolve_topic(topics.CONTROL_SOURCE)
        create_raw_subscription(self, topic, STRING, self._on_control_source, LATCHED)

    def on_control_change(self, is_in_control: bool, is_hand_back: bool) -> None:
        """`is_in_control` is whether the arm follows this node's chunks from now on."""
        raise NotImplementedError

    def on_stop(self) -> None:
        """The supervisor would otherwise follow the last chunk to its end."""
        if self._control_source == ControlSource.POLICY:
            self._publisher.publish(self.serialize_chunk(ActionChunk.make_hold(self.get_time_ns())))

    def serialize_chunk(self, chunk: ActionChunk) -> bytes:
        return serialize_message(conversions.build_chunk_message(chunk, self.rig.base_frame))

    def publish_chunk(self, chunk: ActionChunk) -> None:
        data = self.serialize_chunk(chunk)
        if self.is_active:  # and not warming up
            self._publisher.publish(data)
            self._latency.add_sample((self.get_time_ns() - chunk.stamp_ns) / SECOND)

    def build_status(
        self, message: str, values: Mapping[str, Any], hold: Hold | None
    ) -> NodeStatus:
        latency = self._latency.compute_percentiles()
        values = {
            **super().get_status().values,
            **{f"stamp_to_action_{key}": x for key, x in latency.items()},
            **values,
        }
        if hold:
            return NodeStatus(OK if hold.reason.is_success else WARN, f"holding: {hold}", values)
        return NodeStatus(OK, message, values)

    def _on_control_source(self, message: Message) -> None:
        previous, self._control_source = self._control_source, message.decode().data
        if previous != self._control_source:
            is_in_control = self._control_source == ControlSource.POLICY
            is_hand_back = is_in_control and previous == ControlSource.OPERATOR
            self.on_control_change(is_in_control, is_hand_back)
