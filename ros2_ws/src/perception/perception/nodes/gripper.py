"""Commands the gripper, without ever blocking the arm."""

import importlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rclpy.action import ActionClient

from perception.control.hand_goals import GOAL_TIMEOUT, HandGoalScheduler
from perception.errors import PerceptionError
from perception.nodes.base import BaseNode
from perception.ros_io.messages import FLOAT, build_message, serialize_message

_FINGER_SPEED = 0.1  # m/s
_STATUS_SUCCEEDED = 4  # in action_msgs/GoalStatus
_GOAL_FAULT = "the gripper at {} rejected a goal, or failed to complete it"


class GripperClient:
    """`type: none`, and the interface of the others."""

    def send_command(self, width: float) -> None:
        """`width` is in metres. At 0, or on an object, the fingers hold with the grasp force."""

    def on_width(self, width: float) -> None:
        """Called with each measured width."""

    def poll(self) -> None:
        """Called on every tick."""

    def cancel_pending_command(self) -> bool:
        """Drop a queued command, and return whether there was one. No object is released."""
        return False

    def find_fault(self) -> str | None:
        return None


class TopicGripperClient(GripperClient):
    def __init__(self, node: BaseNode) -> None:
        self._publisher = node.create_topic_publisher(node.rig.gripper.topic, FLOAT, 10)

    def send_command(self, width: float) -> None:
        self._publisher.publish(serialize_message(build_message(FLOAT, width)))


class FrankaHandClient(GripperClient):
    def __init__(self, node: BaseNode) -> None:
        from franka_msgs.action import Grasp, Move

        self._name = node.rig.resolve_topic(node.rig.gripper.topic)
        max_width = node.rig.robot_model.gripper.max_width
        force = float(node.rig.gripper.force)
        self._grasp_goal = grasp = Grasp.Goal(width=0.0, speed=_FINGER_SPEED, force=force)
        grasp.epsilon.inner = grasp.epsilon.outer = max_width  # any object's width is a success
        self._move_goal_type = Move.Goal
        self._grasp_client = ActionClient(node, Grasp, f"{self._name}/grasp")
        self._move_client = ActionClient(node, Move, f"{self._name}/move")
        self._scheduler = HandGoalScheduler(max_width)
        self._response: Any = None  # the future of the latest goal's handle

    def send_command(self, width: float) -> None:
        self._scheduler.request_width(width, time.monotonic())

    def on_width(self, width: float) -> None:
        self._scheduler.add_measurement(width, time.monotonic())

    def poll(self) -> None:
        now = time.monotonic()
        if (width := self._scheduler.poll_goal(now)) is not None:
            if width == 0:
                self._response = self._grasp_client.send_goal_async(self._grasp_goal)
            else:
                goal = self._move_goal_type(width=width, speed=_FINGER_SPEED)
                self._response = self._move_client.send_goal_async(goal)
            self._response.add_done_callback(self._on_goal_response)
        elif self._response and self._response.done() and self._scheduler.poll_cancellation(now):
            self._response.result().cancel_goal_async()

    def cancel_pending_command(self) -> bool:
        return self._scheduler.cancel_request()

    def find_fault(self) -> str | None:
        if self._scheduler.poll_failure(time.monotonic()):
            return _GOAL_FAULT.format(self._name)
        if not (self._grasp_client.server_is_ready() and self._move_client.server_is_ready()):
            return f"the gripper's grasp and move actions are not at {self._name}"
        return None

    def _on_goal_response(self, response: Any) -> None:
        if response.result().accepted:
            result = response.result().get_result_async()
            result.add_done_callback(partial(self._on_result, response))
        elif response is self._response:
            self._scheduler.on_rejection()

    def _on_result(self, response: Any, result: Any) -> None:
        if response is self._response:  # and not one that has timed out
            self._scheduler.on_result(result.result().result.success, time.monotonic())


class GripperCommandClient(GripperClient):
    """A `control_msgs/GripperCommand` action, whose position is that of the gripper's joint.

    Each goal preempts the last, so only the latest one's outcome counts. A stall is a grasp,
    although ros2_control aborts such a goal unless `allow_stalling` is set.
    """

    action_name = "GripperCommand"

    def __init__(self, node: BaseNode) -> None:
        try:
            action_type = getattr(importlib.import_module("control_msgs.action"), self.action_name)
        except (ImportError, AttributeError) as error:
            raise PerceptionError(
                f"`gripper.type: {node.rig.gripper.type}` needs control_msgs/action/"
                f"{self.action_name}. Install ros-jazzy-control-msgs, and source ROS 2."
            ) from error
        self._name = node.rig.resolve_topic(node.rig.gripper.topic)
        self._joint, self._force = node.rig.finger_joint, float(node.rig.gripper.force)
        self._goal_type = action_type.Goal
        self._client = ActionClient(node, action_type, self._name)
        self._response: Any = None  # the future of the latest goal's handle
        self._deadline: float | None = None  # of the earliest goal that has had no response
        self._has_failed = False

    def fill_command(self, command: Any, position: float) -> None:
        command.position, command.max_effort = position, self._force

    def send_command(self, width: float) -> None:
        goal = self._goal_type()
        self.fill_command(goal.command, float(self._joint.compute_position(width)))
        self._deadline = self._deadline or time.monotonic() + GOAL_TIMEOUT
        self._response = self._client.send_goal_async(goal)
        self._response.add_done_callback(self._on_goal_response)

    def find_fault(self) -> str | None:
        if self._has_failed or (self._deadline and time.monotonic() > self._deadline):
            self._deadline, self._has_failed = None, False
            return _GOAL_FAULT.format(self._name)
        if not self._client.server_is_ready():
            return (
                f"there is no control_msgs/{self.action_name} action at {self._name}; check "
                "`gripper.topic` and `gripper.type` against `ros2 action list -t`"
            )
        return None

    def _on_goal_response(self, response: Any) -> None:
        self._deadline = None
        if response.result().accepted:
            result = response.result().get_result_async()
            result.add_done_callback(partial(self._on_result, response))
        else:
            self._has_failed = True

    def _on_result(self, response: Any, future: Any) -> None:
        status, result = future.result().status, future.result().result
        is_success = status == _STATUS_SUCCEEDED or result.stalled or result.reached_goal
        self._has_failed |= response is self._response and not is_success


class ParallelGripperCommandClient(GripperCommandClient):
    action_name = "ParallelGripperCommand"

    def fill_command(self, command: Any, position: float) -> None:
        command.name = [self._joint.name]
        command.position, command.effort = [position], [self._force]


# By the rig's `gripper.type`.
_CLIENTS: dict[str, Callable[[BaseNode], GripperClient]] = {
    "none": lambda node: GripperClient(),
    "topic": TopicGripperClient,
    "franka_hand": FrankaHandClient,
    "gripper_command": GripperCommandClient,
    "parallel_gripper_command": ParallelGripperCommandClient,
}


def connect_gripper(node: BaseNode) -> GripperClient:
    return _CLIENTS[node.rig.gripper.type](node)
