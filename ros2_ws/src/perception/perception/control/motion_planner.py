"""Short joint trajectories that servo to a target, respect every limit and end at rest."""

import numpy as np
import ruckig

from perception.config.rig import Rig
from perception.control.collision import CollisionMonitor
from perception.control.constraints import ConstraintChecker
from perception.control.trajectory import JointTrajectory
from perception.geometry import (
    Array,
    Pose,
    compute_rotation_vector,
    displace_pose,
    interpolate_pose,
)
from perception.types import SECOND

LOOKAHEAD = 0.2  # seconds in which a plan aims to reach its target
REPLAN_NS = SECOND // 10  # plan this often, or the arm starts to brake
ANGULAR_SPEED_RATIO = 4.0  # the hand's angular speed limit, in rad/s for each m/s of `speed`

_KNOT_NS = SECOND // 50
_LEAD_NS = SECOND // 50  # a new plan repeats the old one this long, to cover its own delivery
_MOTION_KNOT_COUNT = 7  # before a plan starts to brake

# Fractions of the arm's limits, which leave a margin for the controller's quintic interpolation.
_VELOCITY_FRACTION = 0.5
_ACCELERATION_FRACTION = 0.5
_JERK = 100.0  # rad/s³
_MAX_SPEED_RATIO = 1.22  # of `speed`, allowed for the hand while the joints accelerate
_JOINT_SPACE_SPEED = 0.5  # rad/s, over all joints
_SPEED_SEGMENT_COUNT = 4  # of a joint-space step, over each of which the links' speed is limited
_JOINT_MARGIN = 0.05  # rad
_WORKSPACE_MARGIN = 0.003  # m


class MotionPlanner:
    """Holds the active trajectory. A plan that fails its check is never sent: the previous one,
    which was checked and ends at rest, runs to completion instead."""

    def __init__(self, rig: Rig) -> None:
        self._robot = rig.robot_model
        self._limits = self._robot.limits
        self._workspace = np.array([rig.workspace.min, rig.workspace.max])
        self._speed, self._tool = rig.speed, rig.tool.pose
        self.constraints = ConstraintChecker(rig)
        self.collision_monitor = CollisionMonitor(rig)
        self.violation: str | None = None  # why the last plan was rejected
        self.obstacle_stop: str | None = None  # why the last plan was a stop before an obstacle
        self.trajectory = JointTrajectory.from_position(0, self._robot.home)

    def compute_hand_pose(self, q: Array) -> Pose:
        """The pose of the controlled point: the TCP with the tool offset."""
        return np.asarray(self._robot.forward_kinematics(q) @ self._tool)

    def reset(self, now_ns: int, q: Array) -> None:
        """Assume that the arm is at rest at `q`."""
        self.trajectory = JointTrajectory.from_position(now_ns, q)

    def get_switch_time_ns(self, now_ns: int) -> int:
        """When a plan made now takes over. All plans share one grid of knots, so that the
        controller interpolates the old and the new one alike until then."""
        return -(-(now_ns + _LEAD_NS) // _KNOT_NS) * _KNOT_NS

    def servo_to_pose(
        self, now_ns: int, target: Pose, duration: float = 0.0
    ) -> JointTrajectory | None:
        """Arrive no sooner than `duration` seconds after the plan takes over."""
        stamps, states = self._get_knots_until_switch(now_ns)
        if duration > LOOKAHEAD:
            target = interpolate_pose(
                self.compute_hand_pose(states[-1, 0]), target, LOOKAHEAD / duration
            )
        return self._plan_motion(
            stamps[0], states, self._compute_joint_target(states[-1, 0], target)
        )

    def servo_to_joints(
        self, now_ns: int, target_q: Array, duration: float = 0.0
    ) -> JointTrajectory | None:
        """As `servo_to_pose`, linearly in joint space, with no link faster than `speed`."""
        stamps, states = self._get_knots_until_switch(now_ns)
        q, lower, upper = states[-1, 0], self._limits.lower, self._limits.upper
        step = target_q.clip(lower + _JOINT_MARGIN, upper - _JOINT_MARGIN) - q
        goal = q + self._limit_joint_step(q, step * LOOKAHEAD / max(duration, LOOKAHEAD))
        hand = self.compute_hand_pose(goal)
        if ((position := self._clip_to_workspace(hand[:3, 3])) != hand[:3, 3]).any():
            hand[:3, 3] = position
            goal = q + self._limit_joint_step(q, self._solve_ik(hand, goal) - q)
        return self._plan_motion(stamps[0], states, goal)

    def servo_slowly_to_joints(self, now_ns: int, target_q: Array) -> JointTrajectory | None:
        """Move linearly in joint space, with the hand at up to half of the rig's `speed`."""
        stamps, states = self._get_knots_until_switch(now_ns)
        q = states[-1, 0]
        step = clip_norm(target_q - q, _JOINT_SPACE_SPEED * LOOKAHEAD)
        travel = np.linalg.norm(
            (self.compute_hand_pose(q + step) - self.compute_hand_pose(q))[:3, 3]
        )
        max_distance = self._speed * LOOKAHEAD / 2
        return self._plan_motion(
            stamps[0], states, q + step * max_distance / max(max_distance, float(travel))
        )

    def is_too_fast_for_obstacles(self, now_ns: int) -> bool:
        """Whether the active trajectory must be replaced, given the newest obstacles."""
        if self.trajectory.end_ns <= self.get_switch_time_ns(now_ns):
            return False
        q, velocity, _ = self._get_knots_until_switch(now_ns)[1][-1]
        return self.collision_monitor.compute_speed_limit(q, velocity).scale < 1

    def plan_stop(self, now_ns: int) -> JointTrajectory | None:
        if self.trajectory.end_ns <= self.get_switch_time_ns(now_ns):
            return None
        stamps, states = self._get_knots_until_switch(now_ns)
        return self._finalize_plan(stamps[0], states)

    def plan_release(self, now_ns: int, q: Array) -> JointTrajectory:
        """Move the command slowly from rest to the measured `q`, which needs no check."""
        stamps, states = self._get_knots_until_switch(now_ns)
        seconds = 0.3 + 2 * np.abs(q - states[-1, 0]).max() / _JOINT_SPACE_SPEED
        later = stamps[-1] + _KNOT_NS * np.arange(1, round(seconds * SECOND / _KNOT_NS) + 1)
        transition = JointTrajectory.from_position(0, states[-1, 0]).splice_trajectory(
            JointTrajectory.from_position(later[-1], q), stamps[-1]
        )
        knots = np.stack([transition.sample(later, order) for order in range(3)], axis=1)
        knots[-1, 1:] = 0
        self.trajectory = JointTrajectory(np.r_[stamps, later], np.concatenate([states, knots]))
        return self.trajectory

    def _get_knots_until_switch(self, now_ns: int) -> tuple[Array, Array]:
        stamps = np.arange(
            now_ns // _KNOT_NS * _KNOT_NS, self.get_switch_time_ns(now_ns) + 1, _KNOT_NS
        )
        old = self.trajectory
        knots = np.searchsorted(old.stamps_ns, stamps).clip(max=len(old.stamps_ns) - 1)
        return stamps, old.states[knots]

    def _compute_joint_target(self, q: Array, target: Pose) -> Array:
        """The joint configuration to reach after LOOKAHEAD."""
        hand = self.compute_hand_pose(q)
        position = self._clip_to_workspace(target[:3, 3])
        max_distance = self._speed * LOOKAHEAD
        translation = clip_norm(position - hand[:3, 3], max_distance)
        rotation = clip_norm(
            compute_rotation_vector(hand, target), max_distance * ANGULAR_SPEED_RATIO
        )
        return self._solve_ik(displace_pose(hand, translation, rotation), q)

    def _clip_to_workspace(self, position: Array) -> Array:
        lower, upper = self._workspace
        return np.asarray(position.clip(lower + _WORKSPACE_MARGIN, upper - _WORKSPACE_MARGIN))

    def _solve_ik(self, hand: Pose, seed: Array) -> Array:
        tcp_pose = hand @ np.linalg.inv(self._tool)
        return self._robot.inverse_kinematics(
            tcp_pose, seed, iterations=2, joint_margin=_JOINT_MARGIN
        )

    def _limit_joint_step(self, q: Array, step: Array) -> Array:
        """Shorten a step of LOOKAHEAD seconds to the linear and angular speed limits."""
        max_distance = self._speed * LOOKAHEAD
        max_angle = max_distance * ANGULAR_SPEED_RATIO
        step = step / max(1.0, np.abs(step).max() / max_angle)
        path = q + np.linspace(0, 1, _SPEED_SEGMENT_COUNT + 1)[:, None] * step
        hands = self.compute_hand_pose(path)
        poses = np.concatenate([self._robot.compute_link_poses(path), hands[:, None]], axis=1)
        distance = np.linalg.norm(np.diff(poses[..., :3, 3], axis=0), axis=-1).max()
        angle = np.linalg.norm(compute_rotation_vector(hands[0], hands[1]))
        ratio = _SPEED_SEGMENT_COUNT * max(distance / max_distance, angle / max_angle)
        return np.asarray(step / max(1.0, ratio))

    def _plan_motion(self, start_ns: int, states: Array, goal: Array) -> JointTrajectory | None:
        velocity = (goal - states[-1, 0]) / LOOKAHEAD
        allowed = _VELOCITY_FRACTION * self._limits.compute_max_speed(goal, velocity) + 1e-9
        # One factor for all joints keeps the hand's direction.
        velocity /= max(1.0, (np.abs(velocity) / allowed).max())
        scale, self.obstacle_stop = self.collision_monitor.compute_speed_limit(
            states[-1, 0], velocity
        )
        if self.obstacle_stop:
            return None
        motion = self._ramp_velocity(states[-1], scale * velocity, _MOTION_KNOT_COUNT)
        return self._finalize_plan(start_ns, np.concatenate([states, motion]))

    def _ramp_velocity(self, state: Array, velocity: Array, knot_count: int | None = None) -> Array:
        """The knots after `state`: `knot_count` of them, or until `velocity` is reached."""
        joint_count = self._robot.joint_count
        # Never give Ruckig intermediate waypoints: it sends such problems to its vendor's cloud.
        problem, profile = ruckig.InputParameter(joint_count), ruckig.Trajectory(joint_count)
        problem.control_interface = ruckig.ControlInterface.Velocity
        problem.synchronization = ruckig.Synchronization.Phase
        problem.max_acceleration = (_ACCELERATION_FRACTION * self._limits.acceleration).tolist()
        problem.max_jerk = [_JERK] * joint_count
        problem.current_position = state[0].tolist()
        problem.current_velocity = state[1].tolist()
        problem.current_acceleration = state[2].tolist()
        problem.target_velocity = velocity.tolist()
        ruckig.Ruckig(joint_count).calculate(problem, profile)
        period = _KNOT_NS / SECOND
        count = knot_count or int(profile.duration / period) + 1
        return np.array([profile.at_time(knot * period) for knot in range(1, count + 1)])

    def _finalize_plan(self, start_ns: int, states: Array) -> JointTrajectory | None:
        braking = self._ramp_velocity(states[-1], np.zeros(self._robot.joint_count))
        states = np.concatenate([states, braking])
        states[-1, 1:] = 0  # exactly: the controller drops a trajectory that ends in motion
        q, velocity = states[:, 0], states[:, 1]
        self.violation = self.constraints.find_violation(q)
        if not (np.abs(velocity) <= self._limits.compute_max_speed(q, velocity)).all():
            self.violation = "a joint exceeds its position-dependent velocity limit"
        step_lengths = np.linalg.norm(np.diff(self.compute_hand_pose(q)[:, :3, 3], axis=0), axis=1)
        if step_lengths.max() > _MAX_SPEED_RATIO * self._speed * _KNOT_NS / SECOND:
            self.violation = "the hand exceeds the rig's `speed`"
        if self.violation:
            return None
        self.trajectory = JointTrajectory(start_ns + _KNOT_NS * np.arange(len(states)), states)
        return self.trajectory


def clip_norm(vector: Array, length: float) -> Array:
    return vector * (length / max(length, float(np.linalg.norm(vector))))
