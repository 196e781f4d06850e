"""Whether the arm's controller is active. An inactive one stays subscribed and drops commands."""

import math
import time
from importlib.util import find_spec
from typing import Any

from rclpy.node import Node

from perception.config.rig import Rig

_POLL_PERIOD, _MAX_STATE_AGE = 0.2, 2.0  # seconds


class ControllerStateMonitor:
    """Polls the controller manager's `list_controllers`, without ever blocking the supervisor."""

    def __init__(self, node: Node, rig: Rig) -> None:
        controller = rig.controller
        self.controller_name = controller.name or "".join(controller.topic.split("/")[-2:-1])
        self._is_required = controller.has_manager and not rig.simulated
        self._service = f"{rig.resolve_topic(controller.manager)}/list_controllers"
        self._client: Any = None
        self._future: Any = None
        self._states: dict[str, str] = {}
        self._request_time = -math.inf  # of the request in flight
        self.state_time = -math.inf  # when the newest answered request was sent
        if self._is_required and find_spec("controller_manager_msgs"):
            from controller_manager_msgs.srv import ListControllers

            self._client = node.create_client(ListControllers, self._service)

    def poll(self) -> None:
        elapsed = time.monotonic() - self._request_time
        if self._future and not self._future.done():
            if elapsed < _MAX_STATE_AGE:
                return
            self._client.remove_pending_request(self._future)
            self._future = None
        if self._client and elapsed > _POLL_PERIOD and self._client.service_is_ready():
            self._request_time = time.monotonic()
            self._future = self._client.call_async(self._client.srv_type.Request())
            self._future.add_done_callback(self._on_response)

    def find_fault(self) -> str | None:
        """Why the controller cannot be assumed to be active."""
        if not self._is_required:
            return None
        opt_out = "or add `manager: none` under `controller` if it is not a ros2_control one"
        if self._client is None:
            return f"controller_manager_msgs is not installed; source ros2_control, {opt_out}"
        if time.monotonic() - self.state_time > _MAX_STATE_AGE:
            return f"{self._service} does not answer; start the arm's controller, {opt_out}"
        if (state := self._states.get(self.controller_name)) is None:
            return (
                f"the controller {self.controller_name!r} is not loaded (loaded: "
                f"{', '.join(self._states) or 'none'}); spawn it, or set its `name` in the rig"
            )
        return None if state == "active" else f"the controller {self.controller_name} is {state}"

    def _on_response(self, future: Any) -> None:
        if future is self._future:
            self._states = {x.name: x.state for x in future.result().controller}
            self.state_time = self._request_time
