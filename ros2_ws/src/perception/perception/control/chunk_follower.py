"""Validates action chunks, and samples the one that is being followed."""

from statistics import median

import numpy as np

from perception.control.motion_planner import LOOKAHEAD, REPLAN_NS
from perception.geometry import Array, compute_rotation_vector, displace_pose, resample_poses
from perception.types import SECOND, ActionChunk

_GRIPPER_LEAD_TIME = 0.1  # seconds by which gripper commands are sent early, to cover its latency
_MAX_BLEND_NS = 2 * SECOND // 5
_MIN_INTERVAL_COUNT, _MAX_INTERVAL_COUNT = 3, 9  # between chunks, that measure their rate

_MAX_TARGET_DISTANCE = 2.0  # m from the base; the arm and a tool reach less than this
_MAX_TARGET_WIDTH = 1.0  # m
_MAX_TARGET_ANGLE = 2 * np.pi  # rad


class ChunkFollower:
    """Targets are joint configurations for a joint-space chunk, and poses otherwise.

    A late chunk disagrees with the `previous` one about where the arm is by now. That offset decays
    linearly over the interval between their arrivals, up to `_MAX_BLEND_NS`, so the velocity has no
    step. Chunks that arrive at the replanning rate or faster are not blended.
    """

    def __init__(
        self,
        chunk: ActionChunk,
        arrival_ns: int,
        previous: "ChunkFollower | None" = None,
        has_braked: bool = False,
    ) -> None:
        """If the arm `has_braked`, `previous`'s target has run ahead of it, and is not blended."""
        self.chunk, self.arrival_ns = chunk, arrival_ns
        self._intervals_ns: tuple[int, ...] = ()
        if previous:
            intervals_ns = (*previous._intervals_ns, arrival_ns - previous.arrival_ns)
            self._intervals_ns = intervals_ns[-_MAX_INTERVAL_COUNT:]
        self._offset: Array | None = None  # joint angles, or a translation and a rotation vector
        self._blend_ns = min(arrival_ns - previous.arrival_ns, _MAX_BLEND_NS) if previous else 0
        if (
            previous is None
            or has_braked
            or self._blend_ns <= REPLAN_NS
            or previous.has_ended(arrival_ns)
            or self.has_ended(arrival_ns)
            or (previous.chunk.joints is None) != (chunk.joints is None)
            or self.get_start_delay(arrival_ns) > LOOKAHEAD
            or previous.get_start_delay(arrival_ns) > LOOKAHEAD
        ):
            return
        old, new = previous.sample_target(arrival_ns), self.sample_target(arrival_ns)
        if chunk.joints is None:
            self._offset = np.r_[(old - new)[:3, 3], compute_rotation_vector(new, old)]
        else:
            self._offset = old - new

    def is_streamed(self) -> bool:
        """Whether the chunks since the last hold have arrived at the replanning rate or faster."""
        intervals_ns = self._intervals_ns
        return len(intervals_ns) >= _MIN_INTERVAL_COUNT and median(intervals_ns) <= REPLAN_NS

    def has_ended(self, now_ns: int) -> bool:
        """Always true for a hold."""
        return len(self.chunk.times) == 0 or self._get_elapsed(now_ns) > self.chunk.times[-1]

    def get_start_delay(self, now_ns: int) -> float:
        """The seconds until the first step is due."""
        return float(self.chunk.times[0] - self._get_elapsed(now_ns))

    def sample_target(self, now_ns: int) -> Array:
        """The target `LOOKAHEAD` after `now_ns`."""
        chunk, time = self.chunk, self._get_elapsed(now_ns) + LOOKAHEAD
        if chunk.joints is None:
            target = resample_poses(chunk.times, chunk.poses, time)
        else:
            target = np.array([np.interp(time, chunk.times, angles) for angles in chunk.joints.T])
        if self._offset is None:
            return target
        weight = np.clip(1 - (now_ns + REPLAN_NS - self.arrival_ns) / self._blend_ns, 0, 1)
        offset = weight * self._offset
        if chunk.joints is None:
            return displace_pose(target, offset[:3], offset[3:])
        return np.asarray(target + offset)

    def get_due_width(self, now_ns: int) -> float | None:
        is_due = self.chunk.times <= self._get_elapsed(now_ns) + _GRIPPER_LEAD_TIME
        return float(self.chunk.widths[is_due][-1]) if is_due.any() else None

    def _get_elapsed(self, now_ns: int) -> float:
        return (now_ns - self.chunk.stamp_ns) / SECOND


def find_chunk_defect(chunk: ActionChunk) -> str | None:
    joints = np.empty(0) if chunk.joints is None else chunk.joints
    if not all(np.isfinite(x).all() for x in (chunk.times, chunk.poses, chunk.widths, joints)):
        return "it contains NaN or infinity"
    if (np.diff(chunk.times) <= 0).any():
        return "its times are not strictly increasing"
    for name, values, limit, symbol, unit in (
        ("joint angle", joints, _MAX_TARGET_ANGLE, "rad", "radians"),
        ("position", chunk.poses[:, :3, 3], _MAX_TARGET_DISTANCE, "m", "metres"),
        ("gripper width", chunk.widths, _MAX_TARGET_WIDTH, "m", "metres"),
    ):
        if (largest := np.abs(values).max(initial=0)) > limit:
            return (
                f"it has a {name} of {largest:.4g}, and the limit is {limit:.3g} {symbol}; "
                f"use {unit}"
            )
    return None
