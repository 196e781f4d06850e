"""Segments a recorded trajectory into the planner's straight-line actions."""

import numpy as np

from perception.datasets.episode_source import EndEffectorTrajectory
from perception.datasets.gripper_events import detect_gripper_events, is_gripper_closed
from perception.geometry import Array, compute_yaws
from perception.policies.mpc.actions import is_gripper_holding
from perception.sensors.arm_state import WIDTH_RATE_WINDOW

_TOLERANCE = 0.006  # m by which a segment may deviate from the trajectory
_METRES_PER_RADIAN = 0.03  # the weight of yaw relative to position


class SegmentedTrajectory:
    def __init__(self, motion: EndEffectorTrajectory) -> None:
        self.motion, self._events = motion, detect_gripper_events(motion)
        self._columns = np.c_[motion.poses[:, :3, 3], np.unwrap(compute_yaws(motion.poses))].T
        corners = _find_corners(self._columns.T * (1, 1, 1, _METRES_PER_RADIAN))
        deviations = {motion.times[index]: deviation for index, deviation in corners}
        deviations |= {
            time: 0.02 for event in self._events for time in (event.onset - 1e-3, event.end)
        }
        self.corner_times = np.array(sorted(deviations))  # seconds
        self._deviations = np.array([deviations[time] for time in self.corner_times])

    def interpolate_actions(self, times: Array) -> Array:
        """Returns the hand's state at `times`, as actions [..., 5]."""
        columns = [np.interp(times, self.motion.times, column) for column in self._columns]
        return np.stack(
            [*columns, is_gripper_closed(self.motion, self._events, times)], -1, dtype="f4"
        )

    def is_grasping_at(self, times: Array) -> Array:
        width = self.motion.interpolate_width(times)
        return is_gripper_holding(
            width,
            (width - self.motion.interpolate_width(times - WIDTH_RATE_WINDOW)) / WIDTH_RATE_WINDOW,
        )

    def extract_action_sequence(self, start: float, end: float, step_count: int) -> Array:
        """Returns [1 + step_count, 5]: the start state and the actions, padded with the last."""
        inner_corners = np.flatnonzero((self.corner_times > start) & (self.corner_times < end))
        selected = np.sort(
            inner_corners[np.argsort(-self._deviations[inner_corners])[: step_count - 1]]
        )
        return self.interpolate_actions(
            np.r_[start, self.corner_times[selected], [end] * (step_count - len(selected))]
        )


def _find_corners(points: Array) -> list[tuple[int, float]]:
    """Ramer-Douglas-Peucker. Returns each corner's index, and the deviation that it removes."""
    corners, spans = [], [(0, len(points) - 1)]
    while spans:
        first, last = spans.pop()
        offsets = points[first : last + 1] - points[first]
        chord = points[last] - points[first]
        fractions = (offsets @ chord / (chord @ chord + 1e-12)).clip(0, 1)
        deviations = np.linalg.norm(offsets - fractions[:, None] * chord, axis=1)
        if deviations.max() > _TOLERANCE:
            corners.append(
                (split_index := first + int(deviations.argmax()), float(deviations.max()))
            )
            spans += [(first, split_index), (split_index, last)]
    return corners
