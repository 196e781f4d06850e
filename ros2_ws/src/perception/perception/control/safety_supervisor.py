"""Decides whether the arm may move, and turns action chunks into its commands."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perception.config.rig import Rig
from perception.control.chunk_follower import ChunkFollower, find_chunk_defect
from perception.control.collision import NearestObstacle
from perception.control.gripper_filter import GripperCommandFilter
from perception.control.motion_planner import REPLAN_NS, MotionPlanner
from perception.control.obstacle_map import Obstacles
from perception.control.setup_checks import find_action_timing_fault
from perception.control.tracking import TrackingMonitor
from perception.control.trajectory import JointTrajectory
from perception.control.watchdog import MAX_ACTION_AGE, MAX_AGE, ClockReading, Watchdog
from perception.errors import PerceptionError
from perception.geometry import Array, Pose, make_pose
from perception.types import SECOND, ActionChunk, ControlSource

AT_HOME = "the arm is at home"

_MAX_START_LAG = 0.02  # rad; with a larger tracking error, a plan from rest starts at measured q
_FINGER_TIMEOUT = 0.5  # seconds; the Franka Hand reports at 15 to 30 Hz
_BRAKE_FRACTION = 0.75  # of an input's timeout, after which the arm brakes but stays enabled
_BLOCKED_TIMEOUT = 2.0  # seconds for which every plan may be rejected
_STREAM_BRAKE_TIME = 0.15  # seconds after the last chunk of an operator or a streaming policy
_MAX_CLOCK_STEP = 0.1  # seconds that the ROS clock may gain or lose between two ticks
_HOMING_LIFT, _LIFT_TOLERANCE = 0.1, 0.01  # m of vertical motion at the start of homing
_HOME_TOLERANCE = 0.002  # rad
_LOCKSTEP_FRACTION = 0.7  # of an input's timeout, that simulated time may pass without it

_JOINTS, _FINGERS, _WRENCH, _ACTIONS = "joint states", "finger joint states", "wrench", "actions"
_OBSTACLES, _OPERATOR = "obstacle points", "operator actions"
_UNUSED_FOR_HOMING = ("camera", _OBSTACLES, _ACTIONS, _OPERATOR)
_UNUSED_BY_SOURCE = {
    ControlSource.NONE: (_ACTIONS, _OPERATOR),
    ControlSource.POLICY: (_OPERATOR,),
    ControlSource.OPERATOR: (_ACTIONS,),
}


class SupervisorCommand(NamedTuple):
    trajectory: JointTrajectory | None = None
    gripper_width: float | None = None  # m; 0 grasps with force, and None sends no command


class SafetySupervisor:
    """Starts disabled. Any fault brakes the arm and disables it until `enable` is called again."""

    def __init__(self, rig: Rig) -> None:
        self._rig, self._planner = rig, MotionPlanner(rig)
        inputs = [_JOINTS, *(f"camera {name}" for name in rig.cameras)]
        inputs += [_OBSTACLES] if rig.stop_for_obstacles and rig.has_depth else []
        timeouts = dict.fromkeys(inputs + [_WRENCH] * bool(rig.wrench_topic), rig.timeout)
        if rig.gripper.type != "none":
            timeouts[_FINGERS] = max(rig.timeout, _FINGER_TIMEOUT)
        timeouts |= {_ACTIONS: rig.action_timeout, _OPERATOR: rig.timeout}
        self._watchdog, self._tracking = Watchdog(timeouts), TrackingMonitor(rig)
        self._gripper = GripperCommandFilter(rig.robot_model.gripper.max_width)
        self._q = np.full(rig.robot_model.joint_count, np.nan)
        self._q_stamp_ns = 0
        self._unchecked_ns: int | None = None  # stamp of `_q`, until its tracking is checked
        self._force = 0.0
        self._follower: ChunkFollower | None = None
        self.has_policy = False  # whether one was publishing when `enable` was called
        self._min_stamp_ns = 0  # of a policy's chunk: when the arm last came to rest without it
        self.source = ControlSource.NONE
        self._lift_pose: Pose | None = None  # the hand's target in the first phase of homing
        self._replan_ns = 0
        self._clock_offset, self._blocked_since = 0.0, math.inf
        self._must_brake = self._must_release = self._is_input_late = False
        self.enabled = self.is_homing = False  # actions are ignored during homing
        self.reason = "not enabled yet"

    @property
    def is_motion_allowed(self) -> bool:
        return self.enabled or self.is_homing

    def on_joints(
        self, q: Array | None, width: float | None, stamp_ns: int, now: ClockReading
    ) -> None:
        if q is not None and self._watchdog.record_heartbeat(_JOINTS, stamp_ns, now):
            self._q, self._q_stamp_ns, self._unchecked_ns = q, stamp_ns, stamp_ns
        if width is not None:
            self._watchdog.record_heartbeat(_FINGERS, stamp_ns, now)
            self._gripper.add_measurement(width, now.monotonic)

    def reject_joint_state(self, reason: str) -> None:
        self._watchdog.invalidate(_JOINTS, reason.removesuffix("."))

    def on_camera(self, name: str, stamp_ns: int, now: ClockReading) -> None:
        self._watchdog.record_heartbeat(f"camera {name}", stamp_ns, now)

    def invalidate_camera(self, name: str, reason: str) -> None:
        self._watchdog.invalidate(f"camera {name}", reason)

    def on_obstacles(self, obstacles: Obstacles, now: ClockReading) -> None:
        if self._watchdog.record_heartbeat(_OBSTACLES, obstacles.stamp_ns, now):
            self._planner.collision_monitor.obstacles = obstacles
            if self.is_motion_allowed and self._planner.is_too_fast_for_obstacles(now.ros_ns):
                self._replan_ns = now.ros_ns

    def reject_obstacles(self, reason: str) -> None:
        self._watchdog.record_rejection(_OBSTACLES, f"the last cloud was refused, because {reason}")

    def on_wrench(self, wrench: Sequence[float], stamp_ns: int, now: ClockReading) -> None:
        """`wrench` is the force and then the torque."""
        if not any(wrench):
            self._watchdog.record_rejection(
                _WRENCH, "it is all zeros, as libfranka sends near a singularity"
            )
        elif all(map(math.isfinite, wrench)) and self._watchdog.record_heartbeat(
            _WRENCH, stamp_ns, now
        ):
            self._force = math.hypot(*wrench[:3])
            if fault := self._find_force_fault():  # an impact may end before the next tick
                self._stop_and_release(fault)

    def on_chunk(self, chunk: ActionChunk, now: ClockReading) -> None:
        """A policy's chunk. It is followed until it ends, for up to 3/4 of `action_timeout`,
        or of `timeout` if the policy streams its chunks."""
        if defect := find_chunk_defect(chunk):
            self.reject_actions(defect)
        elif (
            self._watchdog.record_heartbeat(_ACTIONS, chunk.stamp_ns, now, MAX_ACTION_AGE)
            and self.source == ControlSource.POLICY
            and chunk.stamp_ns >= self._min_stamp_ns
        ):
            self._follower = ChunkFollower(chunk, now.ros_ns, self._follower, self._is_input_late)
            self._replan_ns = now.ros_ns

    def on_operator_chunk(self, chunk: ActionChunk, now: ClockReading) -> None:
        """Any chunk takes control, a hold too, and keeps it until `hand_back` is called."""
        if defect := find_chunk_defect(chunk):
            self.reject_operator_actions(defect)
            return
        is_fresh = self._watchdog.record_heartbeat(_OPERATOR, chunk.stamp_ns, now)
        if not is_fresh:
            if len(chunk.times) and self.source == ControlSource.OPERATOR:
                return
            chunk = ActionChunk.make_hold(chunk.stamp_ns)  # a stale takeover or hold still brakes
        if self.enabled:
            self.source, self._follower = ControlSource.OPERATOR, ChunkFollower(chunk, now.ros_ns)
            self._replan_ns = now.ros_ns

    def hand_back(self, now: ClockReading) -> None:
        """Brake, then follow the policy's chunks for frames that show the arm at rest."""
        self._watchdog.invalidate(_OPERATOR, "the operator has handed control back")
        if self.source == ControlSource.OPERATOR:
            self._follower, self._must_brake, self._blocked_since = None, True, math.inf
            self._min_stamp_ns = max(now.ros_ns, self._planner.trajectory.end_ns)
            self.source = ControlSource.POLICY if self.has_policy else ControlSource.NONE
            if self.has_policy:  # which need not publish during a takeover
                self._watchdog.restart_timeout(_ACTIONS, now)

    def on_gripper_command_cancelled(self) -> None:
        """The next width is commanded even if it equals the cancelled one."""
        self._gripper.reset()

    def on_policy_fault(self, reason: str) -> None:
        if self.source == ControlSource.POLICY:
            self.disable(reason)

    def reject_actions(self, reason: str) -> None:
        self._watchdog.invalidate(_ACTIONS, f"the last one was refused, because {reason}")
        if self.has_policy:
            self.disable(f"an action was refused, because {reason}")

    def reject_operator_actions(self, reason: str) -> None:
        self._watchdog.invalidate(_OPERATOR, f"the last one was refused, because {reason}")
        if self.enabled:
            self.disable(f"an operator action was refused, because {reason}")

    def enable(self, now: ClockReading) -> None:
        """Raises PerceptionError, with the reason, if the arm may not move.

        If only the operator is publishing, a policy that starts later needs another call.
        """
        if self.is_homing:
            raise PerceptionError("the arm is homing")
        if self.has_policy:
            return
        has_operator = self.source == ControlSource.OPERATOR
        has_operator |= not self._watchdog.has_timed_out(_OPERATOR, now)
        has_policy = not (has_operator and self._watchdog.has_timed_out(_ACTIONS, now))
        source = ControlSource.OPERATOR if has_operator else ControlSource.POLICY
        if has_policy and (fault := self.find_setup_fault()):
            raise PerceptionError(fault)
        if fault := self._watchdog.find_timeout(now, _UNUSED_BY_SOURCE[source]):
            raise PerceptionError(fault)
        if has_policy and not (self._rig.simulated or self._watchdog.get_timing(_ACTIONS)):
            raise PerceptionError("too few actions have arrived to measure their rate")
        if not self.enabled:
            rest_ns = min(now.ros_ns, self._planner.trajectory.end_ns)
            self._start_motion(now)
            self._gripper.reset()
            self._min_stamp_ns = rest_ns
        self.enabled, self.has_policy, self.source = True, has_policy, source

    def find_setup_fault(self) -> str | None:
        """A persistent reason why a real arm cannot be enabled, known before `enable` is called."""
        if self._rig.simulated:
            return None
        timing, joints = map(self._watchdog.get_timing, (_ACTIONS, _JOINTS))
        is_clock_valid = joints and abs(joints.latency) < MAX_AGE
        fault = find_action_timing_fault(self._rig, timing) if timing and is_clock_valid else None
        return fault or find_wrench_fault(self._rig)

    def find_nearest_obstacle(self, now: ClockReading, limit: float) -> NearestObstacle | None:
        """Within `limit` metres of the measured arm. None if either input has timed out."""
        if any(self._watchdog.has_timed_out(source, now) for source in (_JOINTS, _OBSTACLES)):
            return None
        return self._planner.collision_monitor.find_nearest_obstacle(self._q, limit)

    def get_time_limit(self, now: ClockReading) -> tuple[int, str]:
        """The stamp that a simulator in lockstep may advance to, and the input that limits it."""
        ignored = _UNUSED_BY_SOURCE[self.source] if self.enabled else (_OPERATOR,)
        seconds, source = self._watchdog.find_next_expiry(now, ignored, _LOCKSTEP_FRACTION)
        return now.ros_ns + round(min(seconds, self._rig.timeout) * SECOND), source

    def start_homing(self, now: ClockReading) -> None:
        """Lift the hand, move to the rig's `home` and disable. Raises as `enable` does."""
        if self.is_motion_allowed:
            raise PerceptionError("the arm is moving or enabled; disable it first")
        home = np.array(self._rig.home)
        if violation := self._planner.constraints.find_violation(home[None]):
            raise PerceptionError(f"at the rig's `home`, {violation}")
        if fault := self._watchdog.find_timeout(now, _UNUSED_FOR_HOMING):
            raise PerceptionError(fault)
        self._start_motion(now)
        hand = self._planner.compute_hand_pose(self._q)
        lift = np.clip(self._planner.compute_hand_pose(home)[2, 3] - hand[2, 3], 0, _HOMING_LIFT)
        self._lift_pose = make_pose((0, 0, lift)) @ hand
        self._replan_ns = 0
        self.is_homing = True

    def disable(self, reason: str) -> None:
        if self.is_motion_allowed:
            self.enabled, self.is_homing, self.reason = False, False, reason
            self.source, self.has_policy = ControlSource.NONE, False
            self._follower, self._must_brake = None, True

    def disable_without_braking(self, reason: str) -> None:
        """For when a new trajectory cannot be spliced onto the active one, which ends at rest."""
        self.disable(reason)
        self._must_brake = self._must_release = False

    def step(self, now: ClockReading) -> SupervisorCommand:
        """Call at 50 Hz or more, and after each chunk."""
        if self.is_motion_allowed:
            self._check_inputs(now)
        if self._must_brake:
            self._must_brake = False
            return SupervisorCommand(self._planner.plan_stop(now.ros_ns))
        if self._must_release and self._planner.trajectory.end_ns <= now.ros_ns:
            self._must_release = False
            is_near = (
                np.abs(self._get_commanded_position(now) - self._q).max() < 2 * self._rig.max_lag
            )
            if is_near and not self._watchdog.has_timed_out(_JOINTS, now):
                return SupervisorCommand(self._planner.plan_release(now.ros_ns, self._q))
        if now.ros_ns < self._replan_ns or self._is_input_late:
            return SupervisorCommand()
        if self.is_homing:
            command = SupervisorCommand(self._plan_homing(now))
        else:
            follower = self._follower
            command = self._follow_chunk(follower, now) if follower else SupervisorCommand()
        return self.step(now) if self._must_brake else command

    def _stop_and_release(self, reason: str) -> None:
        """Disable, brake, then move the command to the measured position. Otherwise the controller
        would keep pushing, and the arm would jump forward when the obstacle is removed."""
        self._must_release |= self.is_motion_allowed
        self.disable(reason)

    def _start_motion(self, now: ClockReading) -> None:
        if fault := self._find_force_fault() or find_wrench_fault(self._rig):
            raise PerceptionError(fault)
        if violation := self._planner.constraints.find_violation(self._q[None]):
            raise PerceptionError(f"{violation}; hand-guide the arm to a valid configuration")
        # A joint state from before the end of braking would restart the command with a step.
        trajectory = self._planner.trajectory
        if len(trajectory.stamps_ns) > 1 and 0 < trajectory.end_ns - self._q_stamp_ns < 2 * SECOND:
            raise PerceptionError("the arm is still braking")
        self._planner.reset(now.ros_ns, self._q)
        self._clock_offset = now.ros_ns / SECOND - now.monotonic
        self._blocked_since = math.inf
        self._tracking.reset(self._q)
        self._must_brake, self._must_release, self.reason = False, False, ""

    def _follow_chunk(self, follower: ChunkFollower, now: ClockReading) -> SupervisorCommand:
        if follower.has_ended(now.ros_ns):
            self._follower, self._blocked_since = None, math.inf
            return SupervisorCommand(self._planner.plan_stop(now.ros_ns))
        is_at_rest = self._planner.trajectory.end_ns <= now.ros_ns
        if (
            is_at_rest
            and np.abs(self._get_commanded_position(now) - self._q).max() > _MAX_START_LAG
        ):
            self._planner.reset(now.ros_ns, self._q)
        chunk, planner = follower.chunk, self._planner
        servo = planner.servo_to_pose if chunk.joints is None else planner.servo_to_joints
        switch_ns = planner.get_switch_time_ns(now.ros_ns)
        trajectory = servo(
            now.ros_ns, follower.sample_target(switch_ns), follower.get_start_delay(switch_ns)
        )
        self._check_plan_result(now)
        if not self.enabled or (width := follower.get_due_width(now.ros_ns)) is None:
            return SupervisorCommand(trajectory)
        return SupervisorCommand(
            trajectory, self._gripper.update(width, chunk.is_width_continuous, now.monotonic)
        )

    def _plan_homing(self, now: ClockReading) -> JointTrajectory | None:
        if self._watchdog.has_timed_out(_OBSTACLES, now):  # homing needs no camera
            self._planner.collision_monitor.obstacles = None
        q, home = self._get_commanded_position(now), np.array(self._rig.home)
        if (
            self._lift_pose is not None
            and (self._lift_pose - self._planner.compute_hand_pose(q))[2, 3] > _LIFT_TOLERANCE
        ):
            trajectory = self._planner.servo_to_pose(now.ros_ns, self._lift_pose)
        elif np.abs(q - home).max() > _HOME_TOLERANCE:
            self._lift_pose = None
            trajectory = self._planner.servo_slowly_to_joints(now.ros_ns, home)
        else:
            self.disable(AT_HOME)
            return None
        self._check_plan_result(now)
        return trajectory

    def _check_plan_result(self, now: ClockReading) -> None:
        self._replan_ns = now.ros_ns + REPLAN_NS
        since = min(self._blocked_since, now.monotonic)
        self._blocked_since = since if self._planner.violation else math.inf
        if self._planner.obstacle_stop:
            self.disable(self._planner.obstacle_stop)
        elif now.monotonic - self._blocked_since > _BLOCKED_TIMEOUT:
            self.disable(f"the path is blocked: in the next plan, {self._planner.violation}")

    def _check_inputs(self, now: ClockReading) -> None:
        offset = now.ros_ns / SECOND - now.monotonic
        step, self._clock_offset = offset - self._clock_offset, offset
        ignored = _UNUSED_FOR_HOMING if self.is_homing else _UNUSED_BY_SOURCE[self.source]
        if abs(step) > _MAX_CLOCK_STEP:
            self.disable_without_braking(f"the clock jumped by {step:+.2f} s")
        elif fault := self._watchdog.find_timeout(now, ignored):
            # Inputs are listed upstream first, so this names a dead camera and not its points.
            self.disable(self._watchdog.find_timeout(now, ignored, _BRAKE_FRACTION) or fault)
        elif tracking_fault := self._find_tracking_fault(now):
            self._stop_and_release(tracking_fault)
        else:
            was_late = self._is_input_late
            self._is_input_late = bool(self._watchdog.find_timeout(now, ignored, _BRAKE_FRACTION))
            self._is_input_late |= self._is_stream_late(now)
            self._must_brake |= self._is_input_late and not was_late

    def _is_stream_late(self, now: ClockReading) -> bool:
        if self._follower is None:
            return False
        age = (now.ros_ns - self._follower.arrival_ns) / SECOND
        if self.source == ControlSource.OPERATOR:
            return age > _STREAM_BRAKE_TIME
        max_age = max(_STREAM_BRAKE_TIME, _BRAKE_FRACTION * self._rig.timeout)
        return age > max_age and self._follower.is_streamed()

    def _find_tracking_fault(self, now: ClockReading) -> str | None:
        if self._unchecked_ns is None:
            return None
        age, self._unchecked_ns = (now.ros_ns - self._unchecked_ns) / SECOND, None
        return self._tracking.find_fault(self._get_commanded_position(now), self._q, age)

    def _find_force_fault(self) -> str | None:
        is_exceeded = self._force > self._rig.max_force
        return (
            f"the external force is {self._force:.0f} N, past `max_force`" if is_exceeded else None
        )

    def _get_commanded_position(self, now: ClockReading) -> Array:
        return np.asarray(self._planner.trajectory.sample(np.array([now.ros_ns]))[0])


def find_wrench_fault(rig: Rig) -> str | None:
    if rig.simulated or rig.wrench:
        return None
    return (
        "the rig has no `wrench`, so contact forces would go unnoticed; add "
        "`wrench: /franka_robot_state_broadcaster/external_wrench_in_base_frame`, "
        "or `wrench: none` if the arm has no such topic"
    )
