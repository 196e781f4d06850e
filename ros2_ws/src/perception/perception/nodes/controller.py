"""Sends the supervisor's trajectories to the arm's controller."""

from collections.abc import Sequence

import numpy as np

from perception.control import conversions, crisp
from perception.control.trajectory import JointTrajectory
from perception.nodes.base import BaseNode
from perception.nodes.transport import LATCHED, create_raw_subscription
from perception.ros_io.messages import JOINT_STATE, POSE, Message, serialize_message

_ACTIVE_GOAL_STATES = (1, 2, 3)  # accepted, executing and cancelling, in action_msgs/GoalStatus


class TrajectoryController:
    def __init__(self, node: BaseNode) -> None:
        self._publisher = node.create_topic_publisher(
            node.rig.controller.topic, conversions.JOINT_TRAJECTORY, 1
        )
        self.topics = [self._publisher.topic_name]
        self._has_goal = False
        status = f"{self.topics[0].rpartition('/')[0]}/follow_joint_trajectory/_action/status"
        create_raw_subscription(
            node, status, "action_msgs/msg/GoalStatusArray", self._on_goals, LATCHED
        )

    def find_competing_client(self) -> str | None:
        return (
            "the controller has a goal from a competing action client" if self._has_goal else None
        )

    def has_stalled(self, now_ns: int) -> bool:
        return False  # it has the whole trajectory

    def _on_goals(self, message: Message) -> None:
        self._has_goal = any(
            goal.status in _ACTIVE_GOAL_STATES for goal in message.decode().status_list
        )

    def send_trajectory(
        self, trajectory: JointTrajectory | None, names: Sequence[str], now_ns: int
    ) -> None:
        """Call on every tick, with a trajectory if there is a new one."""
        if trajectory:
            self._publisher.publish(
                serialize_message(conversions.build_trajectory_message(trajectory, names))
            )


class CrispController:
    """Streams targets from the active trajectory until it ends."""

    def __init__(self, node: BaseNode) -> None:
        topic, self._base_frame = node.rig.controller.topic, node.rig.base_frame
        self._robot = node.rig.robot_model
        topic_types = {topic: POSE, crisp.get_joint_topic(topic): JOINT_STATE}
        self._publishers = [
            node.create_topic_publisher(name, type_name, 1)
            for name, type_name in topic_types.items()
        ]
        self.topics = [publisher.topic_name for publisher in self._publishers]
        self._trajectory: JointTrajectory | None = None
        self._last_ns = 0

    def find_competing_client(self) -> str | None:
        return None

    def has_stalled(self, now_ns: int) -> bool:
        """Whether the next target would be discontinuous."""
        return bool(self._trajectory) and not 0 <= now_ns - self._last_ns < crisp.MAX_GAP_NS

    def send_trajectory(
        self, trajectory: JointTrajectory | None, names: Sequence[str], now_ns: int
    ) -> None:
        self._trajectory = trajectory or (None if self.has_stalled(now_ns) else self._trajectory)
        self._last_ns = now_ns
        if self._trajectory:
            q = self._trajectory.sample(np.array([now_ns]))[0]
            messages = crisp.build_target_messages(self._robot, q, now_ns, self._base_frame, names)
            for publisher, message in zip(self._publishers, messages, strict=True):
                publisher.publish(serialize_message(message))
            if now_ns >= self._trajectory.end_ns:
                self._trajectory = None


def connect_controller(node: BaseNode) -> TrajectoryController | CrispController:
    return (CrispController if node.rig.controller.type == "crisp" else TrajectoryController)(node)
