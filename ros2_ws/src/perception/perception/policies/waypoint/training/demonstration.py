"""An episode's labels: waypoints, steps and actions.

With K waypoints, step k approaches waypoint k, step K retreats, and step K + 1 is terminal.
"""

import numpy as np

from perception.datasets.episode_source import EndEffectorTrajectory
from perception.datasets.gripper_events import (
    GripperEvent,
    GripperEventKind,
    detect_gripper_events,
    is_failed_grasp,
    is_gripper_closed,
)
from perception.geometry import Array, Pose, compute_rotation_vector
from perception.policies.waypoint.training.contacts import find_contacts, find_manipulation_events
from perception.sensors.arm_state import WIDTH_RATE_WINDOW

_NEAR_DISTANCE = 0.04  # m
_REACH_TOLERANCE = 0.008  # m from a waypoint that has no gripper event
_RETREAT_DISTANCE = 0.1  # m from the last waypoint at which a task ends
_MIN_SPEED, _MIN_ANGULAR_SPEED = 0.01, 0.05  # m/s and rad/s
_SPEED_WINDOW = 0.1  # seconds on each side of the finite difference, to reject sensor noise


class Demonstration:
    def __init__(self, motion: EndEffectorTrajectory, surfaces: Array) -> None:
        """`surfaces` are the scene's measured points at the start, [P, 3]."""
        self.motion = motion
        self._commands = detect_gripper_events(motion)
        events = find_manipulation_events(motion, self._commands, surfaces)
        contacts = find_contacts(motion, events, surfaces)
        self._failed_intervals: list[tuple[float, float]] = []
        for close, release, again in zip(events, events[1:], events[2:], strict=False):
            if close.kind == "close" and is_failed_grasp(motion, close, release, again):
                self._failed_intervals.append((close.onset, release.end))
                events = [event for event in events if event not in (close, release)]
                self._commands = [e for e in self._commands if e not in (close, release)]
        self.events = sorted(events + contacts, key=lambda event: event.end)
        last = float(motion.times[-1])
        if not self.events or self.events[-1].kind == "close":  # the final pose is the goal
            self.events.append(GripperEvent("reach", last, last, last))
        self.waypoints = motion.interpolate_pose(
            np.array([event.waypoint_time for event in self.events])
        )
        self.ends = self._compute_step_end_times()

        # Elapsed time without pauses, so that they are not learnt.
        before, after = (
            motion.interpolate_pose(motion.times + span) for span in (-_SPEED_WINDOW, _SPEED_WINDOW)
        )
        speed = np.linalg.norm((after - before)[:, :3, 3], axis=1) / (2 * _SPEED_WINDOW)
        angular_speed = np.linalg.norm(compute_rotation_vector(before, after), axis=1) / (
            2 * _SPEED_WINDOW
        )
        self.moving = (speed > _MIN_SPEED) | (angular_speed > _MIN_ANGULAR_SPEED)
        is_active = (self.moving | self.is_gripping(motion.times)) & self.is_usable(motion.times)
        self._active_time = np.cumsum(np.diff(motion.times, prepend=0) * (is_active + 1e-6))

    @property
    def kinds(self) -> tuple[GripperEventKind, ...]:
        return tuple(event.kind for event in self.events)

    def get_step_roles(self, steps: int) -> Array:
        """[steps, 4], as in `Steps.role`."""
        roles, count = np.zeros((steps, 4)), len(self.events)
        after = self.is_closed(np.array([event.end for event in self.events]))
        before = after ^ (np.array(self.kinds) != "reach")
        roles[: count + 1, 0], roles[count, 1] = 1, 1
        roles[: count + 1, 2], roles[: count + 1, 3] = [*before, after[-1]], [*after, after[-1]]
        return roles

    def get_step_indices(self, times: Array) -> Array:
        return np.searchsorted(self.ends, times, side="left")

    def is_closed(self, times: Array) -> Array:
        return is_gripper_closed(self.motion, self._commands, times)

    def is_gripping(self, times: Array) -> Array:
        return np.asarray(sum((e.onset <= times) & (times <= e.end) for e in self.events), bool)

    def is_usable(self, times: Array) -> Array:
        usable = times >= 0
        for start, end in self._failed_intervals:
            usable &= (times < start) | (times > end)
        return np.asarray(usable)

    def get_finger_state(self, times: Array) -> tuple[Array, Array]:
        """Returns the gripper width and its rate."""
        width = self.motion.interpolate_width(times)
        return width, (
            width - self.motion.interpolate_width(times - WIDTH_RATE_WINDOW)
        ) / WIDTH_RATE_WINDOW

    def get_waypoint_poses(self, times: Array, count: int) -> Pose:
        """[T, count, 4, 4]: each waypoint's pose at each time, padded with the last waypoint.

        A grasp's waypoint follows the hand until the release, so it tracks the object, and task
        progress is observable from the scene.
        """
        targets = np.repeat(self.waypoints[None], len(times), axis=0)
        for index, event in enumerate(self.events):
            if event.kind == "close":
                targets[:, index] = self.motion.interpolate_pose(
                    times.clip(event.waypoint_time, self.get_release_time(index))
                )
        return targets[:, np.arange(count).clip(max=len(self.events) - 1)]

    def get_release_time(self, grasp: int) -> float:
        return next((e.end for e in self.events[grasp:] if e.kind == "open"), np.inf)

    def needs_detection(self, times: Array, count: int) -> Array:
        """[T, count]: true until a waypoint is reached, and for a grasp again after its release."""
        mask = np.zeros((len(times), count), bool)
        for index, event in enumerate(self.events):
            again = self.get_release_time(index) if event.kind == "close" else np.inf
            mask[:, index] = (times <= min(event.onset, self.ends[index])) | (times > again)
        return mask

    def get_future_times(self, times: Array, spans: Array) -> Array:
        """[T, H]: the times that lie `spans` later, without pauses and within the same step."""
        active_time = np.interp(times, self.motion.times, self._active_time)
        later = np.interp(active_time[:, None] + spans, self._active_time, self.motion.times)
        return np.asarray(np.minimum(later, self.get_arrival_times(times)[:, None]))

    def get_arrival_times(self, times: Array) -> Array:
        """The time at which the hand reaches the waypoint of each time's step."""
        return np.array([*(event.waypoint_time for event in self.events), np.inf, np.inf])[
            self.get_step_indices(times)
        ]

    def _compute_step_end_times(self) -> Array:
        """A step ends when the gripper stops, not when it is commanded."""
        times, ends = self.motion.times, [0.0]
        distances = np.linalg.norm(
            self.motion.poses[:, :3, 3] - self.waypoints[:, None, :3, 3], axis=2
        )
        for event, distance in zip(self.events, distances, strict=True):
            far_times = times[(times < event.end) & (distance > _NEAR_DISTANCE)]  # it may return
            arrival_times = times[
                (times > max([ends[-1], *far_times[-1:]])) & (distance < _REACH_TOLERANCE)
            ]
            ends.append(
                min([event.end, *arrival_times[:1]]) if event.kind == "reach" else event.end
            )
        retreat_distance = min(_RETREAT_DISTANCE, distances[-1, -1] - 2 * _REACH_TOLERANCE)
        return np.array(
            [
                *ends[1:],
                min([times[-1], *times[(times >= ends[-1]) & (distances[-1] > retreat_distance)]]),
            ]
        )
