"""Recovering from a reflex, by the three steps that franka_ros2 prescribes. None moves the arm."""

import time
from collections.abc import Callable, Generator
from typing import Any

from rclpy.action import ActionClient

from perception.errors import PerceptionError
from perception.nodes.base import BaseNode
from perception.nodes.controller_state import ControllerStateMonitor

_RECOVERY_TIMEOUT = 10.0  # seconds for all three steps
_ACTIVE, _SUCCEEDED = 3, 4  # in lifecycle_msgs/State and action_msgs/GoalStatus
_BROADCASTERS = ("joint_state_broadcaster", "franka_robot_state_broadcaster")


class ErrorRecoverySequence:
    """`poll` advances it by one step, so the supervisor is never blocked."""

    def __init__(self, node: BaseNode, controller_state: ControllerStateMonitor) -> None:
        self._node, self._controller_state = node, controller_state
        self._clients: list[Any] = []
        self._steps: Generator[None] | None = None
        self.status_text = ""

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    def start(self) -> None:
        try:
            from controller_manager_msgs.srv import SetHardwareComponentState, SwitchController
            from franka_msgs.action import ErrorRecovery
        except ImportError as error:
            raise PerceptionError(f"{error.name} is missing; source franka_ros2") from error
        node, arm = self._node, self._node.rig.controller
        if not (name := self._controller_state.controller_name) or not arm.has_manager:
            raise PerceptionError("the rig's controller needs a `name` and a `manager`")
        manager = node.rig.resolve_topic(arm.manager)
        self._clients = self._clients or [
            ActionClient(node, ErrorRecovery, node.rig.resolve_topic(arm.recovery)),
            node.create_client(
                SetHardwareComponentState, f"{manager}/set_hardware_component_state"
            ),
            node.create_client(SwitchController, f"{manager}/switch_controller"),
        ]
        hardware = SetHardwareComponentState.Request(name=arm.hardware)
        hardware.target_state.id, hardware.target_state.label = _ACTIVE, "active"
        switch = SwitchController.Request(activate_controllers=[*_BROADCASTERS, name])
        switch.strictness, switch.timeout.sec = SwitchController.Request.BEST_EFFORT, 3
        self._steps = self._run_recovery_steps(ErrorRecovery.Goal(), hardware, switch)
        self._deadline, self.status_text = time.monotonic() + _RECOVERY_TIMEOUT, "recovering"

    def poll(self) -> None:
        if self._steps is None:
            return
        try:
            next(self._steps)
        except StopIteration:
            self._steps, self.status_text = None, "recovered"
        except PerceptionError as error:
            self._steps, self.status_text = None, f"recovery failed: {error}"

    def _run_recovery_steps(self, goal: Any, *requests: Any) -> Generator[None]:
        action, *services = self._clients
        name = self._node.rig.resolve_topic(self._node.rig.controller.recovery)
        yield from self._wait_until(action.server_is_ready, name)
        yield from self._wait_until((sent := action.send_goal_async(goal)).done, name)
        if sent.result().accepted:
            yield from self._wait_until((result := sent.result().get_result_async()).done, name)
        if not sent.result().accepted or result.result().status != _SUCCEEDED:
            raise PerceptionError("the robot's error persists; check Desk and the stop button")
        for service, request in zip(services, requests, strict=True):
            yield from self._wait_until(service.service_is_ready, service.srv_name)
            yield from self._wait_until(
                (call := service.call_async(request)).done, service.srv_name
            )
            if not call.result().ok:
                raise PerceptionError(f"{service.srv_name} refused")
        # With BEST_EFFORT, switch_controller reports ok after skipping a controller.
        switch_time, state = time.monotonic(), self._controller_state
        yield from self._wait_until(lambda: state.state_time > switch_time, "list_controllers")
        if fault := state.find_fault():
            raise PerceptionError(fault)

    def _wait_until(self, condition: Callable[[], bool], name: str) -> Generator[None]:
        while not condition():
            if time.monotonic() > self._deadline:
                raise PerceptionError(f"{name} does not answer")
            yield
