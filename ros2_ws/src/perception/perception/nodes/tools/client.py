"""A client for a running stack's services and diagnostics."""

import time
from collections.abc import Callable
from typing import Any

from rclpy.node import Node
from std_srvs.srv import SetBool, Trigger

from perception.config.rig import Rig
from perception.errors import PerceptionError
from perception.nodes import topics
from perception.nodes.base import DIAGNOSTIC_ARRAY, get_node_options
from perception.nodes.session import RosSession
from perception.nodes.transport import create_raw_subscription
from perception.ros_io.messages import Message
from perception.types import SECOND

_MAX_SLOWDOWN = 50  # of simulated time, past which `wait_for_duration` returns anyway
_SERVICE_TIMEOUT = 60.0  # seconds
STARTUP_TIMEOUT = 600.0  # seconds; the first start fetches the encoder and builds the engines


class StackClient:
    def __init__(self, session: RosSession, rig: Rig) -> None:
        self.session, self.rig = session, rig
        self.node = session.add_node(Node("console", **get_node_options(rig)))
        self.statuses: dict[str, Any] = {}
        self._clients: dict[str, Any] = {}
        create_raw_subscription(
            self.node, topics.DIAGNOSTICS, DIAGNOSTIC_ARRAY, self._on_diagnostics, 100
        )

    def get_status(self, node: str) -> str:
        return str(self.statuses[node].message) if node in self.statuses else "no answer"

    def get_status_values(self, node: str) -> dict[str, str]:
        return {pair.key: pair.value for pair in getattr(self.statuses.get(node), "values", [])}

    def wait_for_duration(self, seconds: float) -> None:
        """On the rig's clock, which a simulation in lockstep may slow down."""
        end_ns, deadline = self.get_time_ns() + seconds * SECOND, _MAX_SLOWDOWN * seconds
        self.session.spin_until(lambda: self.get_time_ns() >= end_ns, deadline)

    def get_time_ns(self) -> int:
        return int(self.node.get_clock().now().nanoseconds)

    def has_supervisor(self) -> bool:
        return bool(self._get_client(SetBool, topics.ENABLE).service_is_ready())

    def is_homing(self) -> bool:
        return self.get_status("franka") == "going home"

    def set_enabled(self, is_enabled: bool = True, timeout: float = _SERVICE_TIMEOUT) -> Any:
        client = self._get_client(SetBool, topics.ENABLE)
        return self.session.call_service(client, SetBool.Request(data=is_enabled), timeout)

    def request_enabled(
        self, is_enabled: bool, on_response: Callable[[Any], None] = lambda response: None
    ) -> None:
        """Does not wait, so a callback may call it."""
        client = self._get_client(SetBool, topics.ENABLE)
        future = client.call_async(SetBool.Request(data=is_enabled))
        future.add_done_callback(lambda done: on_response(done.result()))

    def call_trigger(self, service: str) -> Any:
        client = self._get_client(Trigger, service)
        return self.session.call_service(client, Trigger.Request(), _SERVICE_TIMEOUT)

    def start_trial(self, timeout: float = 5.0) -> None:
        """Clears the memory and enables the arm. Raises PerceptionError after `timeout` seconds."""
        self.call_trigger(topics.FORGET)
        self.wait_for_duration(0.3)  # it disables the arm asynchronously
        self.enable_arm(timeout)

    def enable_arm(self, timeout: float) -> None:
        """Retries while the supervisor refuses. Raises PerceptionError after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while not (response := self.set_enabled()).success:
            if time.monotonic() > deadline:
                raise PerceptionError(f"The arm cannot be enabled: {response.message}.")
            self.wait_for_duration(0.1)
        self.session.spin_until(lambda: self.get_status("franka") == "enabled", 2)

    def _get_client(self, service_type: Any, name: str) -> Any:
        if name not in self._clients:
            self._clients[name] = self.node.create_client(
                service_type, self.rig.resolve_topic(name)
            )
        return self._clients[name]

    def _on_diagnostics(self, message: Message) -> None:
        prefix = self.rig.resolve_topic("perception/")
        for status in message.decode().status:
            if status.name.startswith(prefix):
                self.statuses[status.name.removeprefix(prefix)] = status
