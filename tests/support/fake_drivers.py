"""Fake drivers of a real rig: a camera, and an arm that follows its commands."""

import time

import numpy as np
import pytest

from perception.control import conversions
from perception.control.trajectory import JointTrajectory
from perception.geometry import displace_pose
from perception.nodes import topics
from perception.nodes.transport import create_raw_subscription, create_steady_timer
from perception.robots.franka import FR3
from perception.ros_io.messages import (
    WRENCH,
    build_message,
    get_stamp_ns,
    make_clock_message,
    make_header,
    pack_message,
    to_nanoseconds,
)
from perception.ros_io.point_clouds import POINT_CLOUD
from perception.sim.lockstep import LockstepClock
from perception.types import SECOND, ActionChunk
from support import sensor_data as test_messages
from support.live import WAIT_TIMEOUT
from support.sensor_data import ARM_JOINT_NAMES, MS
from support.supervisor_harness import assert_within_limits

REAL_RIG = {
    "simulated": False,
    "timeout": 0.2,
    "action_timeout": 0.2,
    "speed": 0.015,
    "gripper": {"type": "none"},
}
STAGES = ("camera", "encoder", "tokens")
TARGET = displace_pose(FR3.forward_kinematics(FR3.home), np.array([0.45, 0, -0.3]), np.zeros(3))


class FakeDrivers:
    """`faults` maps an input to its injected fault; `last_valid_stamps` has its last valid stamp.

    With `clock: simulated` it also publishes the clock, in lockstep with the stack.
    """

    def __init__(self, probe, sources=("joints", "wrench", "camera", "actions")):
        self._sources = sources
        self.probe, self.faults, self.last_valid_stamps, self._stamps = probe, {}, {}, {}
        self._noise = 0
        self.commands = [(0, JointTrajectory.from_position(0, FR3.home))]
        topic = probe.rig.resolve_topic(probe.rig.controller.topic)
        create_raw_subscription(
            probe.node, topic, conversions.JOINT_TRAJECTORY, self._on_trajectory, 10
        )
        self.clock, self.clock_offset_ns = None, 0
        self.has_obstacle_source = False
        self._tokens_ns = self._deadline = 0
        if probe.rig.clock == "simulated":
            self.clock = LockstepClock(time.time_ns())
            for name, type_name, callback in (
                (topics.SIM_TIME_LIMIT, conversions.TIME_REFERENCE, self._on_time_limit),
                (topics.OBSTACLES, POINT_CLOUD, self._on_obstacles),
                (topics.TOKENS, POINT_CLOUD, self._on_tokens),
            ):
                create_raw_subscription(
                    probe.node, probe.rig.resolve_topic(name), type_name, callback, 1
                )
        create_steady_timer(probe.node, 1 / 30, self._publish_inputs)

    @property
    def now_ns(self):
        return self.clock.now_ns if self.clock else time.time_ns()

    def run_for(self, seconds):
        end_ns = self.now_ns + seconds * SECOND
        self.probe.wait_until(lambda: self.now_ns >= end_ns)

    def _on_time_limit(self, message):
        limit = message.decode()
        supervisor_ns = get_stamp_ns(limit) if self.clock_offset_ns == 0 else self.now_ns
        if abs(supervisor_ns - self.now_ns) < SECOND:
            limit_ns = supervisor_ns + SECOND if self.faults else to_nanoseconds(limit.time_ref)
            self.clock.set_supervisor_limit(supervisor_ns, limit_ns)

    def _on_tokens(self, message):
        self._tokens_ns = get_stamp_ns(message.decode())

    def _on_obstacles(self, message):
        self.has_obstacle_source = True
        self.clock.add_action(get_stamp_ns(message.decode()) + 50 * MS)

    def sample_path(self, start_ns, end_ns):
        """At 1 kHz, as the controller would have sampled it."""
        stamps = np.arange(start_ns, end_ns, MS)
        active_indices = np.searchsorted([since for since, _ in self.commands], stamps, "right") - 1
        parts = (
            self.commands[i][1].sample(stamps[active_indices == i])
            for i in np.unique(active_indices)
        )
        return np.concatenate(list(parts))

    def _on_trajectory(self, message):
        # As of its own start, so that a busy test machine does not count as a slow network.
        new = conversions.read_trajectory(message.decode(), ARM_JOINT_NAMES, 0)
        self.commands.append((max(int(new.stamps_ns[0]), self.commands[-1][0]), new))

    def _publish_inputs(self):
        if self.clock:
            # A frozen image is detected from the frames themselves, so none may be skipped.
            is_frame_pending = self._tokens_ns < self.now_ns and time.monotonic() < self._deadline
            if self.faults.get("camera") == "stuck" and is_frame_pending:
                return
            self._deadline = time.monotonic() + 4
            if self.faults.keys() & {"camera", "joints", "stages", "clock"}:
                self.clock.add_action(self.now_ns + SECOND)
            if not self.clock.advance_time(time.time_ns()):
                return
            self.probe.publish_message(
                pack_message(
                    topics.CLOCK, make_clock_message(self.now_ns + self.clock_offset_ns), 0
                )
            )
            if self.has_obstacle_source:  # the map is updated at every second frame or so
                self.clock.add_frame(self.now_ns + 50 * MS)
        now = self.now_ns
        for source in self._sources:
            fault = self.faults.get(source)
            stamp = {"frozen": self._stamps.get(source), "late": now - 700 * MS}.get(fault, now)
            stamp += 60 * SECOND * (fault == "jumped")
            if fault is None:
                self.last_valid_stamps[source] = self._stamps[source] = now
            for message in (
                () if fault == "dead" else self._build_messages(source, stamp, fault, now)
            ):
                self.probe.publish_message(message)

    def _build_messages(self, source, stamp, fault, now):
        corruption = np.nan if fault == "NaN" else 0.0
        if source == "joints":
            q = self.sample_path(now, now + 1)[0] + corruption
            return [test_messages.make_joint_state(stamp, q, topic="joint_states")]
        if source == "wrench":
            force, torque = (
                build_message("geometry_msgs/msg/Vector3", x, 0, 0)
                for x in {None: (0.5, 0.0), "pushed": (50.0, 0.0), "zeros": (0.0, 0.0)}[fault]
            )
            wrench = build_message(
                WRENCH, make_header(stamp), build_message("geometry_msgs/msg/Wrench", force, torque)
            )
            return [pack_message("wrench", wrench, 0)]
        if source == "health":  # for a supervisor that runs without the camera node
            return [pack_message(topics.CAMERA_HEALTH, make_header(stamp, "front"), 0)]
        if source == "camera":
            self._noise = (self._noise + (fault != "stuck")) % 256
            return [
                test_messages.make_camera_info(stamp, topic="camera/color/camera_info"),
                test_messages.make_color_image(
                    stamp, test_messages.COLOR ^ np.uint8(self._noise)
                )._replace(topic="camera/color/image_raw"),
                test_messages.make_depth_image(stamp)._replace(
                    topic="camera/aligned_depth_to_color/image_raw"
                ),
            ]
        chunk = ActionChunk(stamp, np.array([0.5]), TARGET[None], np.array([0.04 + corruption]))
        return [
            pack_message(
                "perception/actions", conversions.build_chunk_message(chunk, "fr3_link0"), 0
            )
        ]


def start_motion(drivers):
    probe = drivers.probe
    for _ in range(10):  # a busy machine may stall an input, which correctly stops the arm
        deadline = time.monotonic() + WAIT_TIMEOUT
        while not (response := probe.set_enabled()).success:
            assert time.monotonic() < deadline, response.message
            drivers.run_for(0.2)
        drivers.run_for(0.5)
        if probe.is_arm_enabled() and drivers.commands[-1][0] > drivers.now_ns - 150 * MS:
            return
    pytest.fail(str(probe.statuses.get("franka")))


def assert_stopped(drivers, last_valid_ns, releases=False):
    """The arm brakes in time and within its limits, and stays at rest once the faults clear."""
    drivers.faults = {name: fault for name, fault in drivers.faults.items() if fault == "killed"}
    drivers.run_for(0.8)
    joint_path = drivers.sample_path(last_valid_ns - 200 * MS, drivers.now_ns)
    speeds = np.linalg.norm(np.diff(FR3.forward_kinematics(joint_path)[:, :3, 3], axis=0), axis=1)
    print(f"braking from {np.flatnonzero(speeds > 0.95 * speeds[:200].max())[-1] - 200} ms")
    assert speeds[:200].max() > 0.005 / 1000
    assert speeds[450:].max() < 0.95 * speeds[:200].max()
    assert speeds[650:].sum() <= 0.002 * releases  # back to where the arm was measured
    assert_within_limits(joint_path, "fr3")
