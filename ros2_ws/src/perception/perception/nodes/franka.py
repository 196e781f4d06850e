"""The `franka` node: the supervisor between the actions and the arm's controller."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rclpy.qos import qos_profile_sensor_data
from std_srvs.srv import SetBool

from perception.control import conversions
from perception.control.markers import MARKER_ARRAY, SafetyMarkerBuilder
from perception.control.safety_supervisor import AT_HOME, SafetySupervisor
from perception.control.watchdog import MAX_AGE, ClockReading, SimulatedClock
from perception.errors import InputError, PerceptionError
from perception.nodes import topics
from perception.nodes.base import ERROR, OK, WARN, BaseNode, NodeStatus
from perception.nodes.controller import connect_controller
from perception.nodes.controller_state import ControllerStateMonitor
from perception.nodes.gripper import connect_gripper
from perception.nodes.recovery import ErrorRecoverySequence
from perception.nodes.transport import (
    LATCHED,
    create_raw_subscription,
    create_steady_timer,
    is_type_available,
)
from perception.robots.names import parse_robot_model
from perception.ros_io import messages
from perception.ros_io.messages import (
    Message,
    build_message,
    get_stamp_ns,
    make_header,
    serialize_message,
    to_nanoseconds,
)
from perception.ros_io.point_clouds import POINT_CLOUD
from perception.sensors.joints import JointReader
from perception.types import SECOND, ActionChunk, ControlSource
from perception.utils.timing import LatencyStatistics

_CONTROL_PERIOD, _HEARTBEAT_PERIOD = 0.01, 0.1  # seconds
_MARKER_PERIOD, _MARKER_RANGE = 0.2, 0.25  # seconds; m from the arm to the nearest obstacle
_ON_REQUEST, _DEACTIVATED = "stop requested", "the franka node was deactivated"
_NO_FAULT = (_ON_REQUEST, _DEACTIVATED, AT_HOME)


class FrankaNode(BaseNode):
    def load(self) -> None:
        rig = self.rig
        self._supervisor, self._controller_state = (
            SafetySupervisor(rig),
            ControllerStateMonitor(self, rig),
        )
        self._recovery = ErrorRecoverySequence(self, self._controller_state)
        self._gripper = connect_gripper(self)
        self._controller = connect_controller(self)
        self._enabled_publisher = self.create_topic_publisher(
            topics.ENABLED, messages.BOOL, LATCHED
        )
        self._source_publisher = self.create_topic_publisher(
            topics.CONTROL_SOURCE, messages.STRING, LATCHED
        )
        self._stop_publisher = self.create_topic_publisher(topics.STOPS, messages.STRING, 10)
        self._joints = JointReader(rig)
        self._timing = LatencyStatistics()
        self._simulated_clock = SimulatedClock() if rig.clock == "simulated" else None
        if self._simulated_clock:
            self._time_limit_publisher = self.create_topic_publisher(
                topics.SIM_TIME_LIMIT, conversions.TIME_REFERENCE, 1
            )
        self._last_time_limit = (0, 0)
        self._was_motion_allowed = self._has_run = False
        self._published_source = ControlSource.NONE
        self._auto_enable_error = ""  # why the simulated arm was not enabled automatically
        inputs = [(topic, messages.JOINT_STATE, self._on_joints) for topic in rig.joint_states]
        inputs += [(rig.wrench_topic, messages.WRENCH, self._on_wrench)] if rig.wrench_topic else []
        inputs += [
            (topics.CAMERA_HEALTH, messages.HEADER, self._on_camera),
            (topics.CAMERA_FAULT, messages.KEY_VALUE, self._on_camera_fault),
            (topics.POLICY_FAULT, messages.STRING, self._on_policy_fault),
            (topics.OBSTACLES, POINT_CLOUD, self._on_obstacles),
            (topics.ACTIONS, conversions.ACTIONS, self._on_actions),
            (topics.OPERATOR_ACTIONS, conversions.ACTIONS, self._on_operator_actions),
        ]
        # A best-effort reader matches any publisher, and the watchdog covers what is lost.
        for topic, type_name, callback in inputs:
            create_raw_subscription(
                self, rig.resolve_topic(topic), type_name, callback, qos_profile_sensor_data
            )
        self.create_service(SetBool, rig.resolve_topic(topics.ENABLE), self._on_enable)
        self.create_trigger_service(topics.HOME, self._start_homing)
        self.create_trigger_service(topics.RECOVER, self._start_recovery)
        create_steady_timer(self, _CONTROL_PERIOD, self._on_control_timer)
        create_steady_timer(self, _HEARTBEAT_PERIOD, self._publish_heartbeat)
        if is_type_available(MARKER_ARRAY):
            self._marker_builder = SafetyMarkerBuilder(rig)
            self._marker_publisher = self.create_topic_publisher(
                topics.SAFETY_MARKERS, MARKER_ARRAY, 1
            )
            create_steady_timer(self, _MARKER_PERIOD, self._publish_markers)

    def on_stop(self) -> None:
        self._supervisor.disable(_DEACTIVATED)
        self._on_control_timer()

    def get_status(self) -> NodeStatus:
        supervisor = self._supervisor
        values = {
            "enabled": supervisor.enabled,
            "control_source": supervisor.source.value,
            **self._timing.compute_percentiles(),
        }
        if supervisor.is_motion_allowed:
            return NodeStatus(OK, "enabled" if supervisor.enabled else "going home", values)
        level = ERROR if self._has_run and supervisor.reason not in _NO_FAULT else WARN
        state = "; ".join(filter(None, (supervisor.reason, self._recovery.status_text)))
        if fault := supervisor.find_setup_fault() or self._auto_enable_error:
            return NodeStatus(level, f"disabled: {state}. It cannot be enabled: {fault}.", values)
        service = self.rig.resolve_topic(topics.ENABLE)
        return NodeStatus(level, f"disabled: {state}. Call {service} to move.", values)

    def _read_clocks(self) -> ClockReading:
        now = ClockReading(self.get_time_ns(), time.monotonic())
        return self._simulated_clock(now) if self._simulated_clock else now

    def _on_joints(self, message: Message) -> None:
        state = message.decode()
        try:
            q, width = self._joints.read_state(message.topic, state)
            if width is not None:
                self._gripper.on_width(width)
            self._supervisor.on_joints(q, width, get_stamp_ns(state), self._read_clocks())
        except PerceptionError as error:
            self._supervisor.reject_joint_state(str(error))

    def _on_wrench(self, message: Message) -> None:
        stamped = message.decode()
        force, torque = stamped.wrench.force, stamped.wrench.torque
        wrench = force.x, force.y, force.z, torque.x, torque.y, torque.z
        self._supervisor.on_wrench(wrench, get_stamp_ns(stamped), self._read_clocks())

    def _on_obstacles(self, message: Message) -> None:
        try:
            obstacles = conversions.read_obstacles(message.decode(), self.rig.base_frame)
            self._supervisor.on_obstacles(obstacles, self._read_clocks())
        except InputError as error:
            self._supervisor.reject_obstacles(str(error))
        self._on_control_timer()

    def _on_camera(self, message: Message) -> None:
        health = message.decode()
        self._supervisor.on_camera(
            health.frame_id, to_nanoseconds(health.stamp), self._read_clocks()
        )

    def _on_camera_fault(self, message: Message) -> None:
        fault = message.decode()
        self._supervisor.invalidate_camera(fault.key, fault.value)

    def _on_policy_fault(self, message: Message) -> None:
        self._supervisor.on_policy_fault(message.decode().data)
        self._on_control_timer()

    def _on_actions(self, message: Message) -> None:
        start, supervisor = time.perf_counter(), self._supervisor
        try:
            supervisor.on_chunk(*self._read_chunk(message.decode()))
        except InputError as error:
            supervisor.reject_actions(str(error))
        # The operator may have enabled the simulated arm before the policy started.
        if not self._has_run or (supervisor.enabled and not supervisor.has_policy):
            self._enable_simulated_arm()
        self._on_control_timer()
        if supervisor.enabled:
            self._timing.add_sample(time.perf_counter() - start)

    def _on_operator_actions(self, message: Message) -> None:
        try:
            if conversions.is_hand_back_message(content := message.decode()):
                self._supervisor.hand_back(self._read_clocks())
            else:
                self._supervisor.on_operator_chunk(*self._read_chunk(content))
        except InputError as error:
            self._supervisor.reject_operator_actions(str(error))
        if not self._has_run:
            self._enable_simulated_arm()
        self._on_control_timer()

    def _read_chunk(self, content: Any) -> tuple[ActionChunk, ClockReading]:
        chunk, now = conversions.read_action_chunk(content, self.rig), self._read_clocks()
        if self.rig.simulated and abs(time.time_ns() - chunk.stamp_ns) < MAX_AGE * SECOND:
            # An external node may stamp with the system clock, which a simulation can lag.
            chunk = replace(chunk, stamp_ns=min(chunk.stamp_ns, now.ros_ns))
        return chunk, now

    def _enable_simulated_arm(self) -> None:
        """A real arm is never enabled automatically."""
        if self.rig.simulated:
            try:
                self._start_motion(self._supervisor.enable)
            except PerceptionError as error:
                self._auto_enable_error = str(error)

    def _on_enable(self, request: Any, response: Any) -> Any:
        try:
            if request.data:
                self._start_motion(self._supervisor.enable)
            else:
                self._has_run, self._auto_enable_error = True, ""
                self._supervisor.disable(_ON_REQUEST)
            response.success = True
            response.message = "enabled" if request.data else "disabled"
        except PerceptionError as error:
            response.success, response.message = False, str(error)
        self._on_control_timer()
        return response

    def _start_homing(self) -> str:
        self._start_motion(self._supervisor.start_homing)
        self._on_control_timer()
        return "going home"

    def _start_recovery(self) -> str:
        if self._supervisor.is_motion_allowed or self._recovery.is_running:
            raise PerceptionError("the arm is enabled, moving or being recovered")
        self._recovery.start()
        return "recovering; the result will be on /diagnostics"

    def _start_motion(self, start: Callable[[ClockReading], None]) -> None:
        if not self.is_active or self._recovery.is_running:
            raise PerceptionError("the franka node is not active, or is recovering the arm")
        if missing_arm := self._joints.describe_missing_arm():
            raise PerceptionError(missing_arm)
        names = self._joints.arm_names
        if names and (robot := parse_robot_model(names[0], self.rig.robot)) != self.rig.robot:
            raise PerceptionError(
                f"the joints are those of a {robot}, but the rig says `robot: {self.rig.robot}`"
            )
        if (
            fault := self._gripper.find_fault()
            or self._find_competing_publisher()
            or self._controller_state.find_fault()
        ):
            raise PerceptionError(fault)
        start(self._read_clocks())
        self._has_run, self._recovery.status_text, self._auto_enable_error = True, "", ""

    def _find_competing_publisher(self) -> str | None:
        action_topics = map(self.rig.resolve_topic, (topics.ACTIONS, topics.OPERATOR_ACTIONS))
        for topic in (*self._controller.topics, *action_topics):
            if self.count_publishers(topic) > 1:
                names = (x.node_name for x in self.get_publishers_info_by_topic(topic))
                return f"{topic} has a competing publisher; its publishers are {', '.join(names)}"
        return self._controller.find_competing_client()

    def _find_missing_policy(self) -> str | None:
        """A policy that has exited stops the arm before its last chunk ends."""
        topic = self.rig.resolve_topic(topics.ACTIONS)
        if self._supervisor.source == ControlSource.POLICY and not self.count_publishers(topic):
            return f"actions: {topic} has no publisher"
        return None

    def _publish_heartbeat(self) -> None:
        self._controller_state.poll()
        if self._supervisor.is_motion_allowed and (
            fault := self._find_competing_publisher()
            or self._find_missing_policy()
            or self._controller_state.find_fault()
        ):
            self._supervisor.disable(fault)
        self._recovery.poll()
        self._enabled_publisher.publish(
            serialize_message(build_message(messages.BOOL, self._supervisor.enabled))
        )
        self._publish_control_source()

    def _publish_control_source(self) -> None:
        self._published_source = source = self._supervisor.source
        self._source_publisher.publish(
            serialize_message(build_message(messages.STRING, source.value))
        )

    def _publish_markers(self) -> None:
        if self._marker_publisher.get_subscription_count():
            obstacle = self._supervisor.find_nearest_obstacle(self._read_clocks(), _MARKER_RANGE)
            markers = self._marker_builder.build_markers(obstacle)
            self._marker_publisher.publish(serialize_message(markers))

    def _on_control_timer(self) -> None:
        supervisor, now = self._supervisor, self._read_clocks()
        if supervisor.enabled and (fault := self._gripper.find_fault()):
            supervisor.disable(fault)
        if self._controller.has_stalled(now.ros_ns):
            supervisor.disable_without_braking(
                "the supervisor stalled, or its clock jumped, while it streamed targets"
            )
        is_takeover = self._published_source != supervisor.source == ControlSource.OPERATOR
        if is_takeover and self._gripper.cancel_pending_command():
            supervisor.on_gripper_command_cancelled()
        trajectory, width = supervisor.step(now)
        self._controller.send_trajectory(trajectory, self._joints.arm_names, now.ros_ns)
        if width is not None:
            self._gripper.send_command(width)
        if supervisor.source != self._published_source:
            self._publish_control_source()
        if supervisor.is_motion_allowed != self._was_motion_allowed:
            self._was_motion_allowed = supervisor.is_motion_allowed
            if not supervisor.is_motion_allowed:
                self._gripper.cancel_pending_command()
                if supervisor.reason not in _NO_FAULT:
                    self._stop_publisher.publish(
                        serialize_message(build_message(messages.STRING, supervisor.reason))
                    )
            self._publish_heartbeat()
            self.publish_diagnostics()
        self._gripper.poll()
        if self._simulated_clock:
            self._publish_time_limit(now)

    def _publish_time_limit(self, now: ClockReading) -> None:
        """For a simulator in lockstep. Published after the commands, so that they arrive first."""
        limit_ns, source = self._supervisor.get_time_limit(now)
        if (now.ros_ns, limit_ns) != self._last_time_limit and now.ros_ns > 0:
            self._last_time_limit = now.ros_ns, limit_ns
            limit = build_message(
                conversions.TIME_REFERENCE,
                make_header(now.ros_ns),
                make_header(limit_ns).stamp,
                source,
            )
            self._time_limit_publisher.publish(serialize_message(limit))
