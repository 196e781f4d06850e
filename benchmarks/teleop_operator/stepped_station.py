"""The stages of `perception record --teleop joy` and of the supervisor, stepped in one process.

This takes a fifth of the live stack's CPU time. The operator's messages still cross a Joy topic.
"""

import os
import shutil
from collections import deque
from contextlib import contextmanager, suppress

from rclpy.node import Node

from benchmarks.teleop_operator.gamepad import CAMERA_AZIMUTH, TICK, GamepadStation
from perception.config.rig import load_rig
from perception.control import conversions
from perception.control.safety_supervisor import SafetySupervisor
from perception.control.teleop.device import Command
from perception.control.teleop.joy import JOY, JOY_PRESETS, JoyDevice
from perception.control.teleop.teleoperator import Teleoperator
from perception.control.watchdog import ClockReading
from perception.datasets.commanded_motion import remap_command
from perception.datasets.corrections import make_correction_message
from perception.errors import PerceptionError
from perception.nodes import topics
from perception.nodes.session import open_ros_session
from perception.nodes.transport import create_raw_subscription, get_message_class
from perception.ros_io.bags.writer import BagWriter
from perception.ros_io.messages import BOOL, build_message, pack_message
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim import drivers
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.types import SECOND

_STEP_NS = round(TICK * SECOND) // 2
_STEPS_PER_ACTION = 4  # of a policy
_STEPS_PER_RECORDED_FRAME = 8  # 5 Hz, which is all that training reads


class JoyTopic:
    def __init__(self, session):
        self._session, self._received = session, deque()
        node, topic = session.add_node(Node("operator")), f"/operator_{os.getpid()}/joy"
        self._publisher = node.create_publisher(get_message_class(JOY), topic, 10)
        create_raw_subscription(node, topic, JOY, self._received.append, 10)
        session.spin_until(self._publisher.get_subscription_count, 10)

    def transmit(self, data):
        self._publisher.publish(data)
        if not self._session.spin_until(lambda: self._received, 10):
            raise TimeoutError("A Joy message was lost.")
        return self._received.popleft().decode()


class SteppedStation(GamepadStation):
    """One episode. With a policy's `pipeline`, the start button hands control to it."""

    def __init__(self, joy_topic, episode, bag, pipeline):
        super().__init__()
        self.task, self.pipeline, self._joy_topic, self._bag = (
            episode.task,
            pipeline,
            joy_topic,
            bag,
        )
        self._rig = rig = episode.rig.model_copy(update={"stop_for_obstacles": False})
        self._supervisor, self._joy = SafetySupervisor(rig), JoyDevice(JOY_PRESETS["gamepad"])
        self._teleoperator = Teleoperator(rig, [self._joy])
        self._synchronizer = ObservationSynchronizer(rig)
        self._step_index, self._start_ns, self._was_correcting = 0, self.task.world.now_ns, None
        bag.write_message(drivers.make_camera_tf_message(rig, self._start_ns))
        bag.write_message(
            drivers.make_instruction_message(self.task.instruction, rig, self._start_ns)
        )
        if pipeline:
            pipeline.policy.set_instruction(self.task.instruction)
            pipeline.reset()

    def is_arm_enabled(self):
        return self._supervisor.enabled

    def wait(self, seconds=TICK):
        for _ in range(round(seconds * SECOND / _STEP_NS)):
            self.task.step_until(self._start_ns + self._step_index * _STEP_NS)
            now = ClockReading(now_ns := self.task.world.now_ns, now_ns / SECOND)
            self._read_sensors(now)
            self._run_teleoperator(now)
            trajectory, width = self._supervisor.step(now)
            if trajectory:
                self.task.world.follow_trajectory(trajectory)
            if width is not None:
                self.task.world.target_width = width
            self._step_index += 1

    def _read_sensors(self, now):
        world, rig, policy = self.task.world, self._rig, self.pipeline and self.pipeline.policy
        self._supervisor.on_joints(world.q, world.width, now.ros_ns, now)
        self._supervisor.on_camera(*rig.cameras, now.ros_ns, now)
        self._teleoperator.add_arm_state(world.q, world.width)
        self._bag.write_message(state := drivers.make_joint_state_message(world, rig))
        is_recorded = self._step_index % _STEPS_PER_RECORDED_FRAME == 0
        is_action_due = policy and self._step_index % _STEPS_PER_ACTION == 0
        images = []
        if is_recorded or is_action_due:
            images = [*drivers.capture_camera_messages(world, rig, jpeg=True)]
        for message in images if is_recorded else ():
            self._bag.write_message(message)
        if policy:
            self._run_policy([state, *images], now)

    def _run_policy(self, messages, now):
        for message in messages:
            self._synchronizer.add_message(message)
        if observation := self._synchronizer.poll_observation():
            policy = self.pipeline.policy
            policy.is_enabled = not self._teleoperator.has_control
            self._supervisor.on_chunk(chunk := self.pipeline(observation), now)
            self._write_command(topics.ACTIONS, self._build_message(chunk), now)

    def _run_teleoperator(self, now):
        teleoperator, supervisor, commands = self._teleoperator, self._supervisor, []
        if self._step_index % 2 == 0:
            joy = self._joy_topic.transmit(self.serialize_state())
            commands = self._joy.add_message(joy, now.ros_ns)
        if Command.TOGGLE_GRIPPER in commands:
            teleoperator.apply_gripper_command(Command.TOGGLE_GRIPPER, now.ros_ns)
        if Command.START in commands or teleoperator.is_new_press:
            with suppress(PerceptionError):  # the operator presses again
                supervisor.enable(now)
        if Command.START in commands and self.pipeline:
            teleoperator.hand_back()
            self.pipeline.policy.request_resume()
        teleoperator.is_arm_enabled = supervisor.enabled
        self._write_command(topics.ENABLED, build_message(BOOL, supervisor.enabled), now)
        if chunk := teleoperator.step(now.ros_ns):
            supervisor.on_operator_chunk(chunk, now)
            content = self._build_message(chunk)
        else:
            supervisor.hand_back(now)
            content = conversions.build_hand_back_message(now.ros_ns)
        self._write_command(topics.OPERATOR_ACTIONS, content, now)
        if self.pipeline and self._was_correcting != teleoperator.is_correcting:
            self._was_correcting = teleoperator.is_correcting
            self._bag.write_message(make_correction_message(self._was_correcting, now.ros_ns))

    def _build_message(self, chunk):
        return conversions.build_chunk_message(chunk, self._rig.base_frame)

    def _write_command(self, topic, content, now):
        message = pack_message(self._rig.resolve_topic(topic), content, now.ros_ns)
        self._bag.write_message(remap_command(message))


def record_episodes(directory, task, first_seed, episode_count, operate, pipeline=None):
    """Keeps the episodes for which `operate(station, seed)` is true. Resumes in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    seeds = sorted(int(bag.name) for bag in directory.iterdir())
    seed, staging_path = max(seeds, default=first_seed - 1), directory.with_suffix(".unfinished")
    with _open_joy_topic() as joy_topic:
        while len(seeds) < episode_count:
            shutil.rmtree(staging_path, ignore_errors=True)
            episode = SimEpisode(EpisodeConfig(task, CAMERA_AZIMUTH), seed := seed + 1)
            with BagWriter(staging_path, episode.rig, compress=True) as bag:
                station = SteppedStation(joy_topic, episode, bag, pipeline)
                station.wait()
                is_kept = operate(station, seed)
            episode.task.world.close()
            print(f"Seed {seed}: {episode.task.elapsed:.1f} s, kept: {is_kept}", flush=True)
            if is_kept:
                staging_path.rename(directory / str(seed))
                seeds.append(seed)
    print(f"{directory} has {len(seeds)} episodes, of {seed + 1 - first_seed} attempts.")
    return directory


@contextmanager
def _open_joy_topic():
    with open_ros_session(load_rig(), []) as session:
        yield JoyTopic(session)
