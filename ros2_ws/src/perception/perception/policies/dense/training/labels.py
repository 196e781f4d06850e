"""Training labels from a demonstration's trajectories: actions, keyframes and the hand's trail.

S is samples at `SAMPLE_PERIOD`, H steps in a chunk, K keyframes, and T trail lags.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from perception.control.motion_planner import LOOKAHEAD
from perception.datasets.episode_source import EndEffectorTrajectory
from perception.datasets.gripper_events import (
    GripperEvent,
    detect_gripper_events,
    infer_width_commands,
    is_failed_grasp,
)
from perception.geometry import Array
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.hand_trail import HandTrail, embed_hand_vectors
from perception.policies.dense.keypoints import Keyframe
from perception.sensors.arm_state import WIDTH_RATE_WINDOW
from perception.vision.scene import make_hand_vector

SAMPLE_PERIOD = 0.04  # seconds
EXECUTED_STEP = 2  # the index of the chunk's step that the safety supervisor follows

_FULL_SPEED = 0.03  # m/s below which time is compressed, so that the labels skip pauses
_MIN_TIME_RATE = 0.02
_MIN_LEAD = 0.05  # seconds by which the first label leads, so that it skips a pause
_CORNER_TOLERANCE = 0.04  # m from a chord
_CORNER_METRES_PER_RADIAN = 0.5  # operators vary their paths more than their rotations
_EVENT_DELAY = 0.06  # seconds from an event's onset until the fingers are measured moving
_EMPTY_FRACTION = 0.05  # of `max_width`
_FAILURE_LEAD = 0.4  # seconds before a failed grasp, in which the labels lead to it
_MIN_STEP_DISTANCE = 0.007  # m
_REST_MARGIN = 0.5  # seconds before an event or the end, in which the hand may be still
_DONE_MARGIN = 0.25  # seconds of motion before the end, from which the task counts as done


class MotionLabels(NamedTuple):
    hands: Array  # [S, fields]
    trails: Array  # [S, T, fields]
    finger_travel: Array  # [S]
    targets: Array  # [S, H, fields]: hand vectors of the target poses and widths
    keyframes: Array  # [S, K, fields]: hand vectors
    is_last_keyframe: Array  # [S, K]
    segments: Array  # [S], the number of events so far
    has_empty_grasp: Array  # [S], whether the fingers ever meet in this episode
    is_retreating: Array  # [S], after a release that no other event follows
    is_done: Array  # [S]
    time_rates: Array  # [S], near 0 in a pause and 1 in motion
    has_keyframes: Array  # [S], whether `keyframes` are to be imitated
    has_action: Array  # [S], whether `targets` are


def compute_labels(
    measured: EndEffectorTrajectory,
    commanded: EndEffectorTrajectory | None,
    config: DenseConfig,
    failed_grasps: Sequence[tuple[GripperEvent, GripperEvent]] = (),
    correction_spans: Sequence[tuple[float, float]] | None = None,
) -> MotionLabels:
    """
    Args:
        failed_grasps: These are no keyframes, and their samples are not imitated.
        correction_spans: Seconds in which an operator had control. None for a demonstration.
    """
    times = np.arange(0, measured.times[-1] + SAMPLE_PERIOD, SAMPLE_PERIOD)
    widths = measured.interpolate_width(times)
    rates = (widths - measured.interpolate_width(times - WIDTH_RATE_WINDOW)) / WIDTH_RATE_WINDOW
    hands = make_hand_vector(measured.interpolate_pose(times), widths, rates)
    trail = HandTrail(config.trail_lags)
    trails, finger_travel = zip(
        *((trail.update(x), trail.finger_travel) for x in hands), strict=True
    )

    path = embed_hand_vectors(hands)
    velocities = uniform_filter1d(np.diff(path, axis=0, append=path[-1:]), 3, axis=0)
    speeds = np.linalg.norm(velocities, axis=1) / SAMPLE_PERIOD
    time_rates = (speeds / _FULL_SPEED).clip(_MIN_TIME_RATE, 1)
    progress = SAMPLE_PERIOD * (np.cumsum(time_rates) - time_rates)

    def compute_future_times(leads: Array) -> Array:
        return np.asarray(np.interp(progress[:, None] + leads, progress, times)).ravel()

    step_times = config.memory.step * np.arange(1, config.horizon + 1)
    # A command takes effect LOOKAHEAD after it is sent, and a width as soon as its step is due.
    pose_leads = (step_times - LOOKAHEAD).clip(min=_MIN_LEAD) if commanded else step_times
    width_times = compute_future_times(step_times - config.memory.step + _MIN_LEAD)
    events = detect_gripper_events(measured)
    target_widths = (
        commanded.interpolate_width(width_times)
        if commanded
        else infer_width_commands(measured, events, width_times)
    )
    target_poses = (commanded or measured).interpolate_pose(compute_future_times(pose_leads))
    targets = make_hand_vector(target_poses, target_widths, 0 * target_widths)

    targets = targets.reshape(len(times), config.horizon, -1)
    has_action = ~_find_hesitations(hands, targets[:, min(EXECUTED_STEP, config.horizon - 1)])
    has_action |= progress >= progress[-1] - _REST_MARGIN
    for event in events:
        has_action |= (times > event.onset - _REST_MARGIN) & (times < event.end + _REST_MARGIN / 2)
    has_keyframes = np.ones(len(times), bool)
    for close, release in failed_grasps:
        has_keyframes &= (times < close.onset - _FAILURE_LEAD) | (times > release.end)
        events = [event for event in events if event not in (close, release)]
    segments = np.searchsorted([x.onset + _EVENT_DELAY for x in events], times)
    event_indices = np.searchsorted(times, [x.waypoint_time for x in events])
    pose_path = embed_hand_vectors(hands, _CORNER_METRES_PER_RADIAN)[:, :12]
    keyframe_indices = _find_keyframes(pose_path, event_indices, segments)
    if correction_spans is not None:
        starts, ends = np.reshape(correction_spans, (-1, 2)).T
        is_corrected = ((times[:, None] >= starts) & (times[:, None] <= ends)).any(1)
        has_action &= is_corrected
        # The policy's own event counts only if the operator did not intervene after it.
        is_accepted = is_corrected | (times > ends.max(initial=-1))
        has_keyframes &= is_corrected | is_accepted[keyframe_indices[:, Keyframe.NEXT_EVENT]]
    return MotionLabels(
        hands=hands,
        trails=np.stack(trails),
        finger_travel=np.array(finger_travel, "f4"),
        targets=targets,
        keyframes=hands[keyframe_indices],
        is_last_keyframe=keyframe_indices == len(times) - 1,
        segments=segments,
        is_retreating=(segments == len(events)) & bool(events and events[-1].kind == "open"),
        has_empty_grasp=np.full(len(times), widths.min() < _EMPTY_FRACTION * config.max_width),
        is_done=(progress >= progress[-1] - _DONE_MARGIN) & (segments == len(events)),
        time_rates=time_rates,
        has_keyframes=has_keyframes,
        has_action=has_action & has_keyframes,
    )


def find_failed_grasps(measured: EndEffectorTrajectory) -> list[tuple[GripperEvent, GripperEvent]]:
    """Each closing that is retried in the same position, and the opening that follows it."""
    events = detect_gripper_events(measured)
    return [
        (close, release)
        for close, release, retry in zip(events, events[1:], events[2:], strict=False)
        if close.kind == "close" and is_failed_grasp(measured, close, release, retry)
    ]


def _find_hesitations(hands: Array, targets: Array) -> Array:
    """Samples whose label is to stay still. A policy that imitated them would stall."""
    distances = np.linalg.norm(embed_hand_vectors(targets - hands)[:, :12], axis=1)
    return np.asarray(distances < _MIN_STEP_DISTANCE)


def _find_keyframes(path: Array, event_indices: Array, segments: Array) -> Array:
    """[S, K] sample indices, in the order of `Keyframe`."""
    last = len(path) - 1
    bounds = np.maximum.accumulate(np.r_[0, event_indices, last].astype(int).clip(max=last))
    corners_by_segment = [_find_corners(path, *ends) for ends in pairwise(bounds)]
    apexes = np.array([corners[0] for corners in corners_by_segment])
    corners = np.unique(np.concatenate([bounds[1:], *corners_by_segment]))
    first_candidates = np.maximum(np.arange(len(path)), bounds[segments]) + 1
    next_corners = corners[np.searchsorted(corners, first_candidates).clip(max=len(corners) - 1)]
    following = bounds[np.minimum(segments + 2, len(bounds) - 1)]
    next_events = bounds[segments + 1]
    next_corners = np.minimum(next_corners, next_events)
    return np.stack(
        [next_events, following, bounds[segments], apexes[segments], next_corners, following], 1
    )


def _find_corners(path: Array, start: int, end: int) -> list[int]:
    """Ramer-Douglas-Peucker, with the first split first. A straight path has only `end`."""
    corners, pending = [], [(start, end)]
    while pending:
        first, last = pending.pop()
        offsets, chord = path[first : last + 1] - path[first], path[last] - path[first]
        fractions = (offsets @ chord / (chord @ chord + 1e-9)).clip(0, 1)
        deviations = np.linalg.norm(offsets - fractions[:, None] * chord, axis=1)
        if deviations.max() > _CORNER_TOLERANCE:
            corners.append(corner := first + int(deviations.argmax()))
            pending += [(first, corner), (corner, last)]
    return corners or [end]
