"""Detects gripper events in a recorded end-effector trajectory."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from perception.datasets.episode_source import EndEffectorTrajectory
from perception.geometry import Array
from perception.robots.registry import DEFAULT_ROBOT_MODEL
from perception.sensors.arm_state import WIDTH_RATE_WINDOW

GripperEventKind = Literal["close", "open", "reach"]

_MIN_TRAVEL = 0.004  # m of finger travel for an event; grasping a 70 mm object takes 10 mm
_REST_TOLERANCE = 0.001  # m of travel per `RATE_SPAN`, up to which the fingers are at rest
_MAX_REBOUND_FRACTION = 0.25  # of the closing travel, by which fingers may rebound from an object
_MAX_RETRY_DISTANCE, _MAX_RETRY_TRAVEL = 0.04, 0.15  # m from a failed grasp


@dataclass(frozen=True)
class GripperEvent:
    kind: GripperEventKind
    onset: float  # seconds from the start of the trajectory
    waypoint_time: (
        float  # when the hand is at the waypoint; operators move on before the fingers stop
    )
    end: float  # when the fingers are measured at rest again


def detect_gripper_events(trajectory: EndEffectorTrajectory) -> list[GripperEvent]:
    """Returns each closing and opening. Detection uses finger travel, so any object width works."""
    widths, times = trajectory.widths, trajectory.times
    extrema, min_index, max_index, is_opening = [], 0, 0, None
    for index, width in enumerate(widths):
        min_index = index if width < widths[min_index] else min_index
        max_index = index if width > widths[max_index] else max_index
        if is_opening is not False and widths[max_index] - width > _MIN_TRAVEL:
            extrema.append(max_index)
            is_opening, min_index = False, index
        elif is_opening is not True and width - widths[min_index] > _MIN_TRAVEL:
            extrema.append(min_index)
            is_opening, max_index = True, index
    extrema.append(max_index if is_opening else min_index)

    events: list[GripperEvent] = []
    closing_travel = 0.0  # m, of the previous event if it was a closing
    for first, last in pairwise(extrema):
        travel = np.abs(widths[first : last + 1] - widths[first])
        segment_times = times[first : last + 1]
        moving_index = int(np.argmax(travel > _MIN_TRAVEL))
        # An event spans from rest to rest, not between extrema, since the width drifts in a grasp.
        was_at_rest = (
            travel - np.interp(segment_times - WIDTH_RATE_WINDOW, segment_times, travel)
            <= _REST_TOLERANCE
        )
        onset = first + np.flatnonzero(was_at_rest[:moving_index])[-1]
        stays_at_rest = (
            np.interp(segment_times + WIDTH_RATE_WINDOW, segment_times, travel) - travel
            <= _REST_TOLERANCE
        )
        end = first + moving_index + np.argmax(stays_at_rest[moving_index:])
        kind: GripperEventKind = "open" if widths[last] > widths[first] else "close"
        if events and (
            kind == events[-1].kind
            or (
                travel[-1] < _MAX_REBOUND_FRACTION * closing_travel
                and times[onset] < events[-1].end + WIDTH_RATE_WINDOW
            )
        ):
            continue
        closing_travel = travel[-1] * (kind == "close")
        waypoint_time = segment_times[
            np.argmax(travel > 0.8 * travel[end - first]) if closing_travel else moving_index
        ]
        events.append(
            GripperEvent(
                kind, times[onset], waypoint_time, min(times[end] + WIDTH_RATE_WINDOW, times[-1])
            )
        )
    return events


def is_gripper_closed(
    trajectory: EndEffectorTrajectory, events: list[GripperEvent], times: Array
) -> Array:
    """Returns the gripper command at `times`. It toggles at the onset of each event."""
    max_width = DEFAULT_ROBOT_MODEL.gripper.max_width
    is_initially_closed = (
        events[0].kind == "open" if events else trajectory.widths[0] < max_width - 2 * _MIN_TRAVEL
    )
    event_counts = np.searchsorted([event.onset for event in events], times, side="right")
    return np.asarray((event_counts + is_initially_closed) % 2 == 1)


def is_failed_grasp(
    motion: EndEffectorTrajectory, close: GripperEvent, release: GripperEvent, again: GripperEvent
) -> bool:
    """Whether a grasp was empty or released immediately, and retried at the same position."""
    start, *later = motion.interpolate_pose(
        np.array([close.waypoint_time, release.waypoint_time, again.waypoint_time])
    )[:, :3, 3]
    release_distance, retry_distance = np.linalg.norm(later - start, axis=1)
    path = motion.poses[
        (close.waypoint_time <= motion.times) & (motion.times <= release.waypoint_time), :3, 3
    ]
    is_ineffective = (
        release_distance < _MAX_RETRY_DISTANCE
        or motion.interpolate_width(release.onset) < DEFAULT_ROBOT_MODEL.gripper.min_grasp_width
    )
    is_local = np.linalg.norm(path - start, axis=1).max(initial=0) < _MAX_RETRY_TRAVEL
    return bool(is_ineffective and is_local and retry_distance < _MAX_RETRY_DISTANCE)


def infer_width_commands(
    measured: EndEffectorTrajectory, events: list[GripperEvent], times: Array
) -> Array:
    """A closing is commanded to 0, since an object stops it. An opening, to where it ended."""
    final_widths = measured.interpolate_width(np.array([0, *(x.end for x in events)]))
    indices = np.searchsorted([x.onset for x in events], times, side="right")
    return np.where(is_gripper_closed(measured, events, times), 0, final_widths[indices])
