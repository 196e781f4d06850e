"""The replay report's plots of end-effector motion over time."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from perception.control import conversions
from perception.control.motion_planner import LOOKAHEAD
from perception.datasets.commanded_motion import read_action_target, read_controller_targets
from perception.datasets.episode_source import EndEffectorTrajectory
from perception.datasets.recording import Recording
from perception.errors import InputError
from perception.geometry import Array, Pose, compute_rotation_vector
from perception.ros_io.messages import POSE
from perception.types import SECOND

_MAX_POINTS, _MAX_CHUNKS = 500, 50  # per line, regardless of the bag's duration
_MIN_DETAIL_RATIO = 0.1
_HEIGHT, _WIDTH = 90, 1000  # of each plot, in SVG units
_MAX_GAP = 0.25  # seconds between points above which a line is interrupted

# Each plot's label, unit, and the margin around its values in that unit.
_POSITION_AXES = [(axis, "mm", 5.0) for axis in "xyz"]
_STATE_AXES = [*_POSITION_AXES, *((f"r{axis}", "°", 2.0) for axis in "xyz"), ("width", "mm", 5.0)]

Polylines = list[Array]  # each is [T, 1 + plot count]: the time, and a value for each plot


@dataclass(frozen=True)
class MotionPlot:
    label: str
    unit: str
    low: float
    high: float
    duration: float  # seconds
    lines: dict[str, str]  # SVG paths, by name


def make_prediction_plots(
    blocks: Iterable[dict[str, Array]],
    motions: dict[int, EndEffectorTrajectory],
    frame_count: int,
    detail_ratio: float = 1,
) -> list[MotionPlot]:
    """Plot evenly spaced action chunks, at their full length, over the demonstrated motion.

    A line through one step of every chunk would follow the demonstration even for a policy that
    predicts no motion, because each chunk starts from the demonstrated state.

    Args:
        blocks: The rows of `actions.npz`, of which there are `frame_count`.
        detail_ratio: Scales the number of points, to bound the size of a report of many bags.
    """
    segment, motion = _select_longest_segment(motions)
    detail_ratio = max(detail_ratio, _MIN_DETAIL_RATIO)

    def make_polyline(times: Array, poses: Pose, widths: Array) -> Array:
        rotations = np.degrees(compute_rotation_vector(motion.poses[0], poses))
        return np.column_stack([times, 1000 * poses[:, :3, 3], rotations, 1000 * widths])

    chunks, row_index = [], 0
    stride = frame_count // round(detail_ratio * _MAX_CHUNKS) + 1
    for block in blocks:
        for row in range(-row_index % stride, len(block["times"]), stride):
            times = (block["stamp_ns"][row] - motion.start_ns) / SECOND + block["times"][row]
            poses, widths = block["poses"][row], block["widths"][row]
            covered = (times >= 0) & (times <= motion.times[-1]) & np.isfinite(widths)
            if block["restarts"][row] == segment and covered.any():
                chunks.append(make_polyline(times[covered], poses[covered], widths[covered]))
        row_index += len(block["times"])
    stride = len(motion.times) // round(detail_ratio * _MAX_POINTS) + 1
    samples = motion.times[::stride], motion.poses[::stride], motion.widths[::stride]
    lines = {"predicted": chunks, "demonstrated": [make_polyline(*samples)]}
    return _make_plots(_STATE_AXES, lines, motion.times[-1])


def make_command_plots(
    recording: Recording, motions: dict[int, EndEffectorTrajectory]
) -> list[MotionPlot]:
    """Plot the recorded actions and controller commands. Return no plots if there are neither."""
    bag, (_, motion) = recording.bag, _select_longest_segment(motions)
    actions = list(bag.list_topics(conversions.ACTIONS))
    commands = [
        *bag.list_topics(conversions.JOINT_TRAJECTORY),
        *(topic for topic in bag.list_topics(POSE) if topic.endswith("target_pose")),
    ]
    if not (commands or actions):
        return []
    lines: dict[str, Polylines] = {}
    duration = motion.times[-1]
    # A policy and an operator each have a topic of actions.
    for name, topics in (("proposed", actions), ("commanded", commands[:1])):
        for topic in topics:
            rows = _sample_target_positions(recording, topic, motion.start_ns)
            lines.setdefault(name, []).extend(_split_at_gaps(rows, duration))
    stride = len(motion.times) // _MAX_POINTS + 1
    measured = np.c_[motion.times, 1000 * motion.poses[:, :3, 3]][::stride]
    lines["measured"] = _split_at_gaps(measured, duration)
    return _make_plots(_POSITION_AXES, lines, duration)


def _select_longest_segment(
    motions: dict[int, EndEffectorTrajectory],
) -> tuple[int, EndEffectorTrajectory]:
    return max(motions.items(), key=lambda item: item[1].times[-1])


def _sample_target_positions(recording: Recording, topic: str, start_ns: int) -> Array:
    """Return [T, 4]: seconds after `start_ns`, and millimetres. Skip holds and invalid messages."""
    stride = recording.bag.topics[topic].message_count // _MAX_POINTS + 1
    targets: dict[int, Pose] = {}
    for index, message in enumerate(recording.bag.read_messages([topic])):
        if index % stride:
            continue
        with suppress(InputError, ValueError):
            if message.type != conversions.ACTIONS:
                targets |= read_controller_targets(message, recording.sensors, message.received_ns)
            elif (target := read_action_target(message, recording.sensors)).pose is not None:
                targets[target.stamp_ns + round(LOOKAHEAD * SECOND)] = target.pose
    rows = [[(x - start_ns) / SECOND, *(1000 * pose[:3, 3])] for x, pose in targets.items()]
    return np.reshape(rows, (-1, 4))


def _split_at_gaps(rows: Array, duration: float) -> Polylines:
    is_gap = np.diff(rows[:, 0]) > max(_MAX_GAP, 3 * duration / _MAX_POINTS)
    return np.split(rows, np.flatnonzero(is_gap) + 1) if len(rows) else []


def _make_plots(
    axes: list[tuple[str, str, float]], lines: dict[str, Polylines], duration: float
) -> list[MotionPlot]:
    all_rows = np.concatenate([rows for polylines in lines.values() for rows in polylines])
    plots = []
    for column, (label, unit, margin) in enumerate(axes, 1):
        low, high = all_rows[:, column].min() - margin, all_rows[:, column].max() + margin
        scale = _WIDTH / (duration or 1), _HEIGHT / (low - high)
        paths = {
            name: "".join(_format_path((x[:, [0, column]] - (0, high)) * scale) for x in polylines)
            for name, polylines in lines.items()
        }
        plots.append(MotionPlot(label, unit, low, high, duration, paths))
    return plots


def _format_path(points: Array) -> str:
    """The final `h0` makes a single point visible."""
    return "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in points) + "h0"
