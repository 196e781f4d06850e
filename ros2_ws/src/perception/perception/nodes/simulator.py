"""The `simulator` node: MuJoCo or Gazebo, instead of the arm and the cameras."""

import time
from typing import Any

import numpy as np
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data

from perception.control import conversions, crisp
from perception.control.trajectory import JointTrajectory
from perception.errors import InputError, PerceptionError
from perception.nodes import topics, view_topics
from perception.nodes.base import OK, WARN, BaseNode, NodeStatus
from perception.nodes.transport import LATCHED, create_raw_subscription, create_steady_timer
from perception.policies.config import PolicyConfig
from perception.ros_io import messages
from perception.ros_io.messages import (
    INSTRUCTION_TOPIC,
    Message,
    build_message,
    get_stamp_ns,
    serialize_message,
    to_nanoseconds,
)
from perception.sim import drivers
from perception.sim.gazebo.world import GazeboWorld
from perception.sim.instructions import Wording, select_wording
from perception.sim.lockstep import LockstepClock
from perception.sim.scene_replay import SceneState
from perception.sim.tasks import get_task
from perception.sim.tasks.goal_image import GoalImageTask
from perception.sim.world import ARM_JOINT_NAMES
from perception.utils.timing import LatencyStatistics

_LATCHED_DEPTH_2 = QoSProfile(depth=2, durability=DurabilityPolicy.TRANSIENT_LOCAL)
_STATE_RATE, _FRAME_RATE = 90, 30  # Hz
_MIN_REAL_TIME_FACTOR = 0.9


class SimulatorNode(BaseNode):
    def load(self) -> None:
        rig, config = self.rig, self.options.load_config()
        self._task_name, self._seed = self.options.get_simulator_task(), self.options.seed
        if rig.simulator == "gazebo" and not get_task(self._task_name).supports_gazebo:
            raise PerceptionError(f"The task {self._task_name} runs only in MuJoCo.")
        supports_paraphrases = (
            isinstance(config, PolicyConfig) and select_wording(config.language) == "unseen"
        )
        self._wording: Wording = "plain" if supports_paraphrases else "fixed"
        self._instruction_publisher = self.create_topic_publisher(
            INSTRUCTION_TOPIC, messages.STRING, _LATCHED_DEPTH_2
        )
        self._success_publisher = self.create_topic_publisher(topics.SIM_SUCCESS, messages.BOOL, 1)
        self._state_publisher = self.create_topic_publisher(
            view_topics.SCENE_STATE, messages.STRING, 10
        )
        self._topic_publishers: dict[str, Any] = {}
        self._has_received_action = self._has_operator = False
        self._timing = LatencyStatistics()
        self._lockstep, self._frame_ns = LockstepClock(time.time_ns()), 0
        self._start_episode()
        for message in (
            drivers.make_joint_state_message(self._world, rig),
            *drivers.capture_camera_messages(self._world, rig),
        ):
            self._get_publisher(message, 10)  # and the shaders are compiled by now
        type_name = conversions.JOINT_TRAJECTORY
        commands = [(rig.controller.topic, type_name, self._on_trajectory, 1)]
        if rig.controller.type == "crisp":
            topic = crisp.get_joint_topic(rig.controller.topic)
            commands = [(topic, messages.JOINT_STATE, self._on_target, 1)]
        for topic, type_name, callback, qos in [
            *commands,
            (rig.gripper.topic, messages.FLOAT, self._on_gripper, 10),
            (topics.ACTIONS, conversions.ACTIONS, self._on_action, qos_profile_sensor_data),
            (
                topics.OPERATOR_ACTIONS,
                conversions.ACTIONS,
                self._on_operator,
                qos_profile_sensor_data,
            ),
            (topics.SIM_TIME_LIMIT, conversions.TIME_REFERENCE, self._on_time_limit, 1),
        ]:
            create_raw_subscription(self, rig.resolve_topic(topic), type_name, callback, qos)
        self.create_trigger_service(topics.SIM_RESET, self._reset_episode)
        create_steady_timer(self, 1 / _STATE_RATE, self._step_simulation)

    def get_status(self) -> NodeStatus:
        level, message = OK, f"{self._task_name}, seed {self._seed}"
        factor = round(self._lockstep.real_time_factor, 2)
        if self._has_received_action and factor < _MIN_REAL_TIME_FACTOR:
            level = WARN
            message += f"; this machine cannot hold real time, so it runs in lockstep, at {factor}×"
        return NodeStatus(
            level, message, {"real_time_factor": factor, **self._timing.compute_percentiles()}
        )

    def get_time_ns(self) -> int:
        return self._lockstep.now_ns if self.rig.clock == "simulated" else super().get_time_ns()

    def destroy_node(self) -> None:
        if hasattr(self, "_world"):
            self._world.close()
        super().destroy_node()

    def _start_episode(self) -> None:
        self._task = task = get_task(self._task_name)(
            self.rig, self._seed, self.get_time_ns(), self._wording
        )
        goal_image = (
            task.render_goal_image()
            if isinstance(task, GoalImageTask) and not self.options.goal
            else None
        )
        if self.rig.simulator == "gazebo":
            task.world = GazeboWorld(task.world, self.rig)
        self._world = task.world
        # The empty one first, so that the same text also counts as a new instruction.
        for text in ("", self.options.instruction or task.instruction):
            self._instruction_publisher.publish(
                serialize_message(build_message(messages.STRING, text))
            )
        for message in drivers.make_goal_image_messages(goal_image, self.rig) if goal_image else ():
            self._get_publisher(message, LATCHED).publish(message.data)
        self._success_publisher.publish(serialize_message(build_message(messages.BOOL, False)))

    def _reset_episode(self) -> str:
        self._world.close()
        self._seed += 1
        self._start_episode()
        return f"seed {self._seed}"

    def _step_simulation(self) -> None:
        world, has_own_clock = self._world, self.rig.clock == "simulated"
        if not self.is_active or (
            has_own_clock and not self._lockstep.advance_time(time.time_ns())
        ):
            return
        if not (self._has_received_action or self._has_operator):
            # A timed cue must not expire while the stack is still starting.
            self._task.start_ns = self.get_time_ns()
        self._task.step_until(self.get_time_ns())
        if has_own_clock:
            self._lockstep.now_ns = world.now_ns  # physics takes whole steps, and stops at a frame
            clock = messages.make_clock_message(world.now_ns)
            self._publish_message(
                messages.pack_message(self.rig.resolve_topic(topics.CLOCK), clock, 0)
            )
        self._publish_message(drivers.make_joint_state_message(world, self.rig))
        if world.is_frame_due(self._frame_ns, _FRAME_RATE):
            self._frame_ns = world.now_ns
            with self._timing.measure_latency():
                for message in drivers.capture_camera_messages(world, self.rig):
                    self._publish_message(message)
            self._success_publisher.publish(
                serialize_message(build_message(messages.BOOL, self._task.check_success()))
            )
            if self._state_publisher.get_subscription_count():
                state = SceneState.from_world(world, self._seed, self._wording).to_json()
                self._state_publisher.publish(
                    serialize_message(build_message(messages.STRING, state))
                )
            if has_own_clock and self._has_received_action and self.options.mode != "external":
                self._lockstep.add_frame(world.now_ns)

    def _get_publisher(self, message: Message, qos: Any) -> Any:
        if message.topic not in self._topic_publishers:
            self._topic_publishers[message.topic] = self.create_topic_publisher(
                message.topic, message.type, qos
            )
        return self._topic_publishers[message.topic]

    def _publish_message(self, message: Message) -> None:
        self._get_publisher(message, 10).publish(message.data)

    def _on_trajectory(self, message: Message) -> None:
        try:
            self._follow_trajectory(
                conversions.read_trajectory(message.decode(), ARM_JOINT_NAMES, self.get_time_ns())
            )
        except InputError as error:
            self.get_logger().error(f"A trajectory was dropped, because {error}.")

    def _on_target(self, message: Message) -> None:
        """CRISP's own impedance is not simulated: the joint servos track its joint target."""
        self._follow_trajectory(
            JointTrajectory.from_position(self.get_time_ns(), np.array(message.decode().position))
        )

    def _follow_trajectory(self, trajectory: JointTrajectory) -> None:
        if self.rig.clock == "system":
            self._world.step_until(self.get_time_ns())
        self._world.follow_trajectory(trajectory)

    def _on_action(self, message: Message) -> None:
        self._has_received_action = True
        self._lockstep.add_action(get_stamp_ns(message.decode()))

    def _on_operator(self, message: Message) -> None:
        self._has_operator |= bool(message.decode().points)

    def _on_time_limit(self, message: Message) -> None:
        limit = message.decode()
        self._lockstep.set_supervisor_limit(get_stamp_ns(limit), to_nanoseconds(limit.time_ref))

    def _on_gripper(self, message: Message) -> None:
        self._world.target_width = message.decode().data
