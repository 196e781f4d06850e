"""Plays a server's chunk from where the arm is, at a rate that lasts until the next one."""

from dataclasses import replace

import numpy as np

from perception.control.motion_planner import ANGULAR_SPEED_RATIO, LOOKAHEAD
from perception.geometry import Array, compute_rotation_vector, resample_poses
from perception.policies.remote.client import Reply
from perception.policies.remote.presets import get_joints
from perception.types import SECOND, ActionChunk, Observation

_RESERVE = LOOKAHEAD + 0.1  # seconds of a chunk that should remain when the next one arrives
# Seconds for which the last target stays. The supervisor slows down as it approaches that target,
# which bridges a reply that is later than any before it.
_TAIL_DURATION = 0.5
_PROGRESS_WEIGHT = 0.02  # m of distance that one second of difference in progress costs
_CANDIDATE_COUNT = 32
_MIN_INTERVAL = 1e-3  # seconds between two steps
_MAX_STEP_COUNT = 64  # in a published chunk


def prepend_observed_state(reply: Reply) -> ActionChunk:
    """The reply's chunk, with the state from which it was predicted as a step at time 0."""
    chunk, observation = reply.chunk, reply.observation
    return replace(
        chunk,
        times=np.r_[0, chunk.times],
        poses=np.concatenate([observation.hand.pose[None], chunk.poses]),
        widths=np.r_[chunk.widths[0], chunk.widths],
        joints=None if chunk.joints is None else np.vstack([get_joints(observation), chunk.joints]),
    )


def resample_chunk(chunk: ActionChunk, stamp_ns: int, times: Array) -> ActionChunk:
    """`chunk` at `times` after `stamp_ns`, clamped to its range. Widths are not interpolated."""
    query_times = times + (stamp_ns - chunk.stamp_ns) / SECOND
    due_steps = (np.searchsorted(chunk.times, query_times + 1e-6) - 1).clip(0)
    joints = chunk.joints
    if joints is not None:
        joints = np.column_stack([np.interp(query_times, chunk.times, x) for x in joints.T])
    poses = resample_poses(chunk.times, chunk.poses, query_times)
    return ActionChunk(
        stamp_ns, times, poses, chunk.widths[due_steps], joints, chunk.is_width_continuous
    )


class ChunkPlayback:
    """Progress is in seconds of the server's own timing, which playback only ever slows down.

    A chunk is not aligned by its stamp: the arm may have stood still or moved slowly since then,
    and would skip the start of the chunk to catch up.
    """

    def __init__(
        self, reply: Reply, observation: Observation, progress: float, latency: float, speed: float
    ) -> None:
        """
        Args:
            observation: The newest, at whose stamp playback starts.
            progress: Of the previous playback, since the reply's observation.
            latency: Seconds that the next reply may take.
            speed: The rig's limit for the hand, in m/s.
        """
        path = prepend_observed_state(reply)
        start = _find_start_progress(path, observation, progress)
        # Within the speed limit, the gripper acts when the hand is there, and not before.
        durations = np.maximum(
            np.diff(path.times), _compute_distances(path.poses[:-1], path.poses[1:]) / speed
        )
        times = np.r_[0, durations.cumsum()]
        start_time = np.interp(start, path.times, times)
        # In the steady state, a chunk spans its own latency, the next one's and the reserve.
        rate = min(
            1,
            times[-1] / (2 * latency + _RESERVE),
            max(times[-1] - start_time, _MIN_INTERVAL) / (latency + _RESERVE),
        )
        self._chunk = replace(
            path, stamp_ns=observation.stamp_ns, times=(times - start_time) / rate
        )
        self._progress_by_step = path.times - start
        self._open_loop_duration, self._latency = reply.open_loop_duration, latency

    def get_progress(self, stamp_ns: int) -> float:
        """Since playback started."""
        elapsed = self._get_elapsed(stamp_ns)
        return float(np.interp(elapsed, self._chunk.times, self._progress_by_step))

    def is_request_due(self, stamp_ns: int) -> bool:
        remaining = self._chunk.times[-1] - self._get_elapsed(stamp_ns)
        return bool(
            remaining <= self._latency + _RESERVE + _MIN_INTERVAL
            or self.get_progress(stamp_ns) + _MIN_INTERVAL >= self._open_loop_duration
        )

    def get_remaining_chunk(self, stamp_ns: int) -> ActionChunk | None:
        """Starts with a step at `stamp_ns`. None once the chunk has run out."""
        times = self._chunk.times - self._get_elapsed(stamp_ns)
        times = np.r_[times, times[-1] + _TAIL_DURATION]
        times = times[times > _MIN_INTERVAL][: _MAX_STEP_COUNT - 1]
        return resample_chunk(self._chunk, stamp_ns, np.r_[0, times]) if len(times) else None

    def _get_elapsed(self, stamp_ns: int) -> float:
        return (stamp_ns - self._chunk.stamp_ns) / SECOND


def _find_start_progress(path: ActionChunk, observation: Observation, progress: float) -> float:
    """The point of `path`, up to `progress`, that is nearest to the hand. Ties go to the latest."""
    candidates = np.linspace(0, min(progress, path.times[-1]), _CANDIDATE_COUNT)
    poses = resample_poses(path.times, path.poses, candidates)
    costs = _compute_distances(poses, observation.hand.pose) - _PROGRESS_WEIGHT * candidates
    return float(candidates[costs.argmin()])


def _compute_distances(start: Array, end: Array) -> Array:
    translations = np.linalg.norm((end - start)[..., :3, 3], axis=-1)
    angles = np.linalg.norm(compute_rotation_vector(start, end), axis=-1)
    return np.asarray(np.maximum(translations, angles / ANGULAR_SPEED_RATIO))
