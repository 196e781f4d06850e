"""A test harness for the safety supervisor."""

from math import ceil

import numpy as np

from perception.config.rig import Rig, load_rig
from perception.control import conversions
from perception.control.obstacle_map import Obstacles
from perception.control.safety_supervisor import SafetySupervisor
from perception.control.trajectory import JointTrajectory
from perception.control.watchdog import ClockReading
from perception.geometry import displace_pose
from perception.robots.franka import FR3
from perception.robots.registry import get_robot_model
from perception.ros_io.messages import pack_message
from perception.types import SECOND, ActionChunk
from support.sensor_data import ARM_JOINT_NAMES, MS, T0

HOME = FR3.forward_kinematics(FR3.home)
ALL_INPUTS = ("joints", "fingers", "camera", "obstacles", "actions", "wrench")


def make_constant_policy(translation=(0.2, 0.2, -0.2), rotation=(0, 0, 0), width=0.08):
    pose = displace_pose(HOME, np.array(translation, float), np.array(rotation, float))
    return lambda stamp: ActionChunk(
        stamp, np.array([0.1, 0.8]), np.stack([pose, pose]), np.full(2, width)
    )


def make_joint_policy(offset):
    """Its target is `offset` from the home configuration."""
    rig, times, joints = load_rig(), np.array([0.1, 0.8]), np.stack([FR3.home + offset] * 2)
    return lambda stamp: conversions.make_joint_chunk(rig, stamp, times, joints, None)


class SupervisorHarness:
    """A supervisor, and an arm that follows its messages exactly, sampled at 1 kHz."""

    def __init__(self, start=FR3.home, enable=True, **overrides):
        self.rig = Rig.model_validate(load_rig().model_dump() | overrides)
        self.supervisor, self.now_ns, self.clock_offset = SafetySupervisor(self.rig), T0, 0
        self.trajectory = JointTrajectory.from_position(T0, start)
        self.path, self.gripper_commands, self.sent_count = [start], [], 0
        self.obstacle_points, self.is_intruder = np.empty((0, 3)), False
        self.run(0.1, ActionChunk.make_hold)
        if enable:
            self.supervisor.enable(self.now)

    @property
    def now(self):
        return ClockReading(self.now_ns + self.clock_offset, (self.now_ns - T0) / SECOND)

    def run(
        self, seconds, policy, active_inputs=ALL_INPUTS, delivery_ms=0, period_ms=21, operator=None
    ):
        """`policy` and `operator` map a stamp to a chunk. `policy` may return None instead."""
        for _ in range(ceil(seconds * 1050 / period_ms - 1e-6)):
            now = self.now
            if "joints" in active_inputs:
                self.supervisor.on_joints(self.path[-1], None, now.ros_ns, now)
            if "fingers" in active_inputs:
                self.supervisor.on_joints(None, 0.08, now.ros_ns, now)
            if "wrench" in active_inputs:
                self.supervisor.on_wrench((0.1, 0, 0, 0, 0, 0), now.ros_ns, now)
            if "camera" in active_inputs:
                self.supervisor.on_camera("front", now.ros_ns, now)
            if "obstacles" in active_inputs:
                is_intruder = np.full(len(self.obstacle_points), self.is_intruder)
                obstacles = Obstacles(now.ros_ns, self.obstacle_points, is_intruder)
                self.supervisor.on_obstacles(obstacles, now)
            if "actions" in active_inputs and policy and (chunk := policy(now.ros_ns)):
                self.supervisor.on_chunk(chunk, now)
            if operator:
                self.supervisor.on_operator_chunk(operator(now.ros_ns), now)
            trajectory, width = self.supervisor.step(now)
            self.gripper_commands += [] if width is None else [width]
            self._advance_arm(delivery_ms)
            if trajectory:
                message = pack_message(
                    "/t", conversions.build_trajectory_message(trajectory, ARM_JOINT_NAMES), 0
                ).decode()
                new = conversions.read_trajectory(message, ARM_JOINT_NAMES, self.now_ns)
                self.trajectory = self.trajectory.splice_trajectory(new, self.now_ns)
                self.sent_count += 1
            self._advance_arm(period_ms - delivery_ms)  # not the knot period, so the phase varies

    def _advance_arm(self, milliseconds):
        if not milliseconds:
            return
        self.path += list(self.trajectory.sample(self.now_ns + MS * np.arange(1, milliseconds + 1)))
        self.now_ns += milliseconds * MS

    def _compute_hand_poses(self):
        """In batches that fit the CPU cache."""
        batches = (self.path[start : start + 500] for start in range(0, len(self.path), 500))
        return np.concatenate([FR3.forward_kinematics(np.array(batch)) for batch in batches])

    def compute_hand_speeds(self):
        return 1000 * np.linalg.norm(np.diff(self._compute_hand_poses()[:, :3, 3], axis=0), axis=1)

    def assert_within_limits(self):
        assert_within_limits(np.array(self.path), self.rig.robot)
        hand = (self._compute_hand_poses() @ self.rig.tool.pose)[:, :3, 3]
        box = self.rig.workspace
        assert ((hand >= np.array(box.min) - 2e-4) & (hand <= np.array(box.max) + 2e-4)).all()


def assert_within_limits(q, robot):
    """`q` is a joint path sampled at 1 kHz."""
    limits = get_robot_model(robot).limits
    velocity, acceleration, jerk = (np.diff(q, order, axis=0) * 1000**order for order in (1, 2, 3))
    assert ((q >= limits.lower) & (q <= limits.upper)).all()
    assert (np.abs(velocity) <= limits.compute_max_speed(q[1:], velocity)).all()
    assert (np.abs(acceleration) <= limits.acceleration).all()
    assert (np.abs(jerk) <= limits.jerk).all()
