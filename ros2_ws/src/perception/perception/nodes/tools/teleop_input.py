"""Connects an operator's devices to the safety supervisor."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rclpy.qos import qos_profile_sensor_data

from perception.control import conversions
from perception.control.teleop.config import TeleopConfig
from perception.control.teleop.device import Command, InputDevice
from perception.control.teleop.joy import JOY, JoyDevice
from perception.control.teleop.keyboard import DEAD_MAN_KEYS, JOG_KEYS, KeyboardDevice
from perception.control.teleop.leader import FLOAT32, LeaderFollower
from perception.control.teleop.teleoperator import GRIPPER_COMMANDS, Teleoperator
from perception.errors import InputError, PerceptionError
from perception.nodes import topics
from perception.nodes.tools.client import StackClient
from perception.nodes.tools.keyboard import is_key_pressed, read_input
from perception.nodes.transport import (
    LATCHED,
    QosMatchingSubscriber,
    create_raw_subscription,
    create_steady_timer,
    get_message_class,
)
from perception.ros_io.messages import BOOL, JOINT_STATE, STRING, Message, serialize_message
from perception.sensors.joints import JointReader
from perception.types import SECOND, ActionChunk

_POLL_PERIOD, _DEVICE_CHECK_PERIOD, _CLOSE_TIMEOUT = 0.01, 2.0, 1.0  # seconds
_CHUNK_PERIOD_NS = 25 * SECOND // 1000  # on the rig's clock


class TeleopInput:
    """Publishes the operator's chunks from a timer, and queues the episode commands."""

    def __init__(
        self, client: StackClient, config: TeleopConfig, on_step: Callable[[], None]
    ) -> None:
        node, rig = client.node, client.rig
        self._client, self._on_step = client, on_step
        self.commands: deque[Command] = deque()
        keys = {"keyboard": JOG_KEYS, "leader": DEAD_MAN_KEYS}.get(config.device, {})
        self._keyboard = KeyboardDevice(keys)
        self._joy = JoyDevice(config.joy) if config.joy else None
        self._leader = LeaderFollower(rig.robot_model) if config.device == "leader" else None
        devices: list[InputDevice] = [self._keyboard, *([self._joy] if self._joy else [])]
        self.teleoperator = Teleoperator(rig, devices, self._leader)
        self._device_topics: dict[str, JoyDevice | LeaderFollower] = {}
        types = {}
        if config.joy and self._joy:
            types[topic := rig.resolve_topic(config.joy.topic)] = JOY
            self._device_topics[topic] = self._joy
        if self._leader:
            types[topic := rig.resolve_topic(config.leader_topic)] = JOINT_STATE
            types[rig.resolve_topic(config.leader_gripper_topic)] = FLOAT32
            self._device_topics[topic] = self._leader
        self._subscriber = QosMatchingSubscriber(node, types, self._on_device_message)
        self._ambiguous_topics: set[str] = set()
        self._device_errors: dict[str, str] = {}  # of each topic's last message
        self._warnings: dict[str, str | None] = {}  # the last that was printed, by subject
        self._joint_reader, self._joint_states = JointReader(rig), dict[str, Message]()
        self._last_step_ns, self._is_input_closed, self._is_held = 0, False, False
        self._publisher = node.create_publisher(
            get_message_class(conversions.ACTIONS), rig.resolve_topic(topics.OPERATOR_ACTIONS), 10
        )
        for topic, type_name, callback, qos in [
            *((x, JOINT_STATE, self._on_joints, qos_profile_sensor_data) for x in rig.joint_states),
            (topics.ENABLED, BOOL, self._on_enabled, LATCHED),
            (topics.STOPS, STRING, self._on_stop, 10),
        ]:
            create_raw_subscription(node, rig.resolve_topic(topic), type_name, callback, qos)
        self._timer = create_steady_timer(node, _POLL_PERIOD, self._poll)
        create_steady_timer(node, _DEVICE_CHECK_PERIOD, self._check_devices)

    def close(self) -> None:
        """Brakes and disables the arm, also under a policy. Works after an interrupt."""
        self._timer.cancel()
        hold = ActionChunk.make_hold(self._client.get_time_ns())
        self._publish(conversions.build_chunk_message(hold, self._client.rig.base_frame))
        responses, deadline = list[Any](), time.monotonic() + _CLOSE_TIMEOUT
        self._client.request_enabled(False, responses.append)
        while not responses and time.monotonic() < deadline:
            self._client.session.executor.spin_once(_POLL_PERIOD)

    def _publish(self, content: Any) -> None:
        self._publisher.publish(serialize_message(content))

    def _poll(self) -> None:
        now_ns, teleoperator = self._client.get_time_ns(), self.teleoperator
        if not self._is_input_closed and is_key_pressed():
            self._is_input_closed = not (data := read_input())
            self._add_commands(self._keyboard.add_input(data, now_ns), now_ns)
        was_held, self._is_held = self._is_held, teleoperator.is_dead_man_held(now_ns)
        if abs(now_ns - self._last_step_ns) < _CHUNK_PERIOD_NS and was_held == self._is_held:
            return
        self._last_step_ns = now_ns
        self._read_arm_state()
        if self._joy and not teleoperator.has_control and not self._joy.is_connected(now_ns):
            teleoperator.has_control = True
            print("Holding: without the device, you could not take over.", flush=True)
        if chunk := teleoperator.step(now_ns):
            content = conversions.build_chunk_message(chunk, self._client.rig.base_frame)
        else:
            content = conversions.build_hand_back_message(now_ns)
        self._publish(content)
        if teleoperator.is_new_press and not teleoperator.is_arm_enabled:
            self._client.request_enabled(not self._client.is_homing(), self._on_enable_response)
        self._warn_once("refusal", teleoperator.refusal and f"Holding: {teleoperator.refusal}.")
        self._on_step()

    def _read_arm_state(self) -> None:
        """Only the newest messages are decoded, since the arm publishes at up to 1 kHz."""
        states, self._joint_states = self._joint_states, {}
        for topic, message in states.items():
            try:
                state = self._joint_reader.read_state(topic, message.decode())
            except PerceptionError:
                continue  # the supervisor stops the arm, and reports why
            self.teleoperator.add_arm_state(*state)

    def _add_commands(self, commands: list[Command], now_ns: int) -> None:
        for command in commands:
            if command in GRIPPER_COMMANDS:
                self.teleoperator.apply_gripper_command(command, now_ns)
            else:
                self.commands.append(command)

    def _on_device_message(self, message: Message) -> None:
        if message.topic in self._ambiguous_topics:
            return
        try:
            content, now_ns = message.decode(), message.received_ns
            if message.type == JOY and self._joy:
                self._add_commands(self._joy.add_message(content, now_ns), now_ns)
            elif message.type == JOINT_STATE and self._leader:
                self._leader.add_joint_state(content, now_ns)
            elif self._leader:
                self._leader.add_gripper_fraction(content.data, now_ns)
            self._device_errors.pop(message.topic, None)
        except InputError as error:
            self._device_errors[message.topic] = f"{message.topic} is ignored, because {error}"

    def _check_devices(self) -> None:
        node, now_ns = self._client.node, self._client.get_time_ns()
        self._ambiguous_topics = {x for x in self._device_topics if node.count_publishers(x) > 1}
        for topic in {*self._device_topics, *self._device_errors}:
            fault, device = self._device_errors.get(topic), self._device_topics.get(topic)
            if topic in self._ambiguous_topics:
                fault = f"{topic} is ignored, because it has more than one publisher"
            elif not fault and device and not device.is_connected(now_ns):
                is_published = self._subscriber.is_published(topic)
                fault = (
                    f"{topic} has a publisher but no messages. Plug in its device"
                    if is_published
                    else self._subscriber.diagnose_missing_messages(topic)
                )
            self._warn_once(topic, fault and f"Warning: {fault}.")

    def _warn_once(self, subject: str, text: str | None) -> None:
        if text and text != self._warnings.get(subject):
            print(text, flush=True)
        self._warnings[subject] = text

    def _on_joints(self, message: Message) -> None:
        self._joint_states[message.topic] = message

    def _on_enabled(self, message: Message) -> None:
        self.teleoperator.is_arm_enabled = message.decode().data

    def _on_enable_response(self, response: Any) -> None:
        if not response.success:
            print(f"The arm cannot be enabled: {response.message}.", flush=True)

    def _on_stop(self, message: Message) -> None:
        hint = "Release the dead-man control for a second, and press it again"
        print(f"Stopped: {message.decode().data}. {hint}.", flush=True)
