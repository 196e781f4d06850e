"""Detects a demonstration's grasps, releases and surface contacts."""

import numpy as np
from scipy.signal import find_peaks

from perception.datasets.episode_source import EndEffectorTrajectory
from perception.datasets.gripper_events import GripperEvent
from perception.geometry import Array
from perception.robots.franka import FRANKA_HAND

_MIN_STROKE_DEPTH = 0.03  # m of travel in and out along the hand's z axis
_BOTTOM_MARGIN, _DEPTH_TOLERANCE = 0.015, 0.003  # m from the peak and the median depth
_CONTACT_DISTANCE = 0.035  # m from the point between the fingertips to a measured surface
_MERGE_DISTANCE = 0.05  # m


def find_manipulation_events(
    motion: EndEffectorTrajectory, gripper_events: list[GripperEvent], surfaces: Array
) -> list[GripperEvent]:
    """Drops the events of an empty gripper in free space, such as closing it before a press."""
    manipulation_events = []
    is_holding = (
        bool(gripper_events)
        and gripper_events[0].kind == "open"
        and motion.widths[0] > FRANKA_HAND.min_grasp_width
    )
    for event in gripper_events:
        if event.kind == "close":
            position = motion.interpolate_pose(np.array([event.waypoint_time]))[:, :3, 3]
            is_holding = (
                motion.interpolate_width(event.end) > FRANKA_HAND.min_grasp_width
                or _compute_nearest_distances(position, surfaces)[0] < _CONTACT_DISTANCE
            )
        manipulation_events += [event] if is_holding else []
    return manipulation_events


def find_contacts(
    motion: EndEffectorTrajectory, gripper_events: list[GripperEvent], surfaces: Array
) -> list[GripperEvent]:
    """Returns the start and end of each surface contact that has no gripper event.

    A press gives one event and a wipe two. A downward stroke in free space gives none.

    Args:
        surfaces: [P, 3], the scene's measured points.
    """
    times, positions = motion.times, motion.poses[:, :3, 3]
    depth = (np.diff(positions, axis=0, prepend=positions[:1]) * motion.poses[:, :3, 2]).sum(1)
    depth = np.append(depth.cumsum(), -np.inf)  # a motion may end at the bottom of its stroke
    grasp_positions = positions[
        np.searchsorted(times, [event.waypoint_time for event in gripper_events])
    ]
    events: list[GripperEvent] = []
    for peak in find_peaks(depth, prominence=_MIN_STROKE_DEPTH)[0]:
        higher = np.flatnonzero(depth < depth[peak] - _BOTTOM_MARGIN)
        bottom = np.arange(higher[higher < peak][-1] + 1, higher[higher > peak][0])
        ends = bottom[depth[bottom] >= np.median(depth[bottom]) - _DEPTH_TOLERANCE][[0, -1]]
        if _compute_nearest_distances(positions[ends], surfaces).min() > _CONTACT_DISTANCE:
            continue
        if np.linalg.norm(np.diff(positions[ends], axis=0)) < _MERGE_DISTANCE:
            ends = np.array([peak])
        for index in ends[
            _compute_nearest_distances(positions[ends], grasp_positions) > _MERGE_DISTANCE
        ]:
            events.append(GripperEvent("reach", *[float(times[index])] * 3))
    return events


def _compute_nearest_distances(locations: Array, others: Array) -> Array:
    return np.asarray(np.linalg.norm(locations[:, None] - others, axis=2).min(1, initial=np.inf))
