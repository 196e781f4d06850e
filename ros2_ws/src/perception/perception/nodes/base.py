"""The base class of the stack's nodes: lifecycle and diagnostics."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn
from std_srvs.srv import Trigger

from perception.config.rig import Rig
from perception.errors import PerceptionError
from perception.nodes import topics
from perception.nodes.graph import LaunchOptions
from perception.nodes.parameters import declare_read_only_parameters
from perception.nodes.transport import create_steady_timer, get_message_class
from perception.ros_io.messages import KEY_VALUE, build_message, make_header, serialize_message

DIAGNOSTIC_ARRAY = "diagnostic_msgs/msg/DiagnosticArray"
OK, WARN, ERROR = range(3)

_MEASUREMENT = re.compile(r"[\d.]+(×| (s|ms|mm)\b)")


class NodeStatus(NamedTuple):
    level: int
    message: str
    values: Mapping[str, object]


def get_node_options(rig: Rig) -> dict[str, Any]:
    """The keyword arguments that put a node in the rig's namespace and on its clock."""
    clock = ["-p", "use_sim_time:=true", "-r", f"/clock:={rig.resolve_topic(topics.CLOCK)}"]
    arguments = ["--ros-args", *clock] if rig.clock == "simulated" else None
    return {"namespace": rig.resolve_topic(topics.NODE_NAMESPACE), "cli_args": arguments}


class BaseNode(LifecycleNode):  # type: ignore[misc]
    """Configuring calls `load`. A node does its work only while it is active."""

    def __init__(self, name: str, rig: Rig, options: LaunchOptions) -> None:
        super().__init__(name, **get_node_options(rig))
        self.role = name  # unlike `get_name()`, unaffected by remapping
        self.rig, self.options = rig, options
        declare_read_only_parameters(self, options.to_parameters([name]))
        self.is_active = False
        self.is_finished = False  # its work is done, and its process may end
        self._is_loaded = False
        self._failure: Exception | None = None
        self._last_logged = ""
        self._diagnostics = self.create_topic_publisher(topics.DIAGNOSTICS, DIAGNOSTIC_ARRAY, 10)
        create_steady_timer(self, 1.0, self.publish_diagnostics)

    def load(self) -> None:
        """Load models, and connect to topics."""
        raise NotImplementedError

    def get_status(self) -> NodeStatus:
        raise NotImplementedError

    def on_stop(self) -> None:
        """Called when the node stops being active."""

    def has_pending_work(self) -> bool:
        """Whether the process should keep spinning briefly after a shutdown request."""
        return False

    def create_trigger_service(self, name: str, handler: Callable[[], str]) -> None:
        """A Trigger service. `handler` returns the response text or raises PerceptionError."""

        def on_request(request: Any, response: Any) -> Any:
            try:
                response.message, response.success = handler(), True
            except PerceptionError as error:
                response.message, response.success = str(error), False
            return response

        self.create_service(Trigger, self.rig.resolve_topic(name), on_request)

    def create_topic_publisher(self, topic: str, type_name: str, qos: Any) -> Any:
        return self.create_publisher(
            get_message_class(type_name), self.rig.resolve_topic(topic), qos
        )

    def count_publishers(self, topic_name: str) -> int:
        """rclpy's version ignores remappings."""
        return int(super().count_publishers(self.resolve_topic_name(topic_name)))

    def get_time_ns(self) -> int:
        return int(self.get_clock().now().nanoseconds)

    def configure_or_raise(self) -> None:
        """`trigger_configure`, but with the cause of a failure, which rclpy would swallow."""
        self.trigger_configure()
        if self._failure:
            raise self._failure

    def publish_diagnostics(self) -> None:
        level, message, values = (
            self.get_status() if self.is_active else NodeStatus(WARN, "inactive", {})
        )
        # A message that changes only in a measured value is not logged again.
        if self.is_active and (summary := _MEASUREMENT.sub("", message)) != self._last_logged:
            self._last_logged = summary
            if level == OK:  # rclpy allows one severity for each line of code
                self.get_logger().info(message)
            else:
                self.get_logger().warning(message)
        pairs = [build_message(KEY_VALUE, key, str(x)) for key, x in values.items()]
        name = self.get_fully_qualified_name()
        status = build_message(
            "diagnostic_msgs/msg/DiagnosticStatus", level, name, message, "", pairs
        )
        self._diagnostics.publish(
            serialize_message(
                build_message(DIAGNOSTIC_ARRAY, make_header(self.get_time_ns()), [status])
            )
        )

    def on_configure(self, state: Any) -> Any:
        try:
            if not self._is_loaded:
                self.load()
        except Exception as error:
            self._failure = error
            return TransitionCallbackReturn.FAILURE
        self._is_loaded = True
        return TransitionCallbackReturn.SUCCESS

    def on_activate(self, state: Any) -> Any:
        self.is_active = True
        self.publish_diagnostics()
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, state: Any) -> Any:
        if self.is_active:
            self.is_active = False
            self.on_stop()
        return TransitionCallbackReturn.SUCCESS

    on_shutdown = on_deactivate
