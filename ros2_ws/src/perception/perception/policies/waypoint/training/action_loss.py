"""Action head loss: motion between waypoints. This needs no images."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional as F

from perception.geometry import Array, compute_rotation_vector, compute_yaws, displace_pose
from perception.policies.modules.layers import compute_norm
from perception.policies.waypoint.action_head import ActionHead
from perception.policies.waypoint.instruction_parser import Steps
from perception.policies.waypoint.training.demonstration import Demonstration
from perception.policies.waypoint.training.subgoal_loss import MAX_EMPTY_WIDTH, MIN_OPENING_RATE
from perception.robots.franka import FRANKA_HAND
from perception.vision.scene import make_hand_vector

_SAMPLE_COUNT = 200_000
_BATCH_SIZE = 256
_WAYPOINT_JITTER = 0.002  # m of Gaussian noise, to match the detector's error
_RECOVERY_TIME = 0.2  # seconds; the time constant with which a pose error decays
_RISE_DELAY = 8.0  # seconds added to it in xy, per metre that the hand is too low
_ARRIVAL_TOLERANCE = 0.011  # m of displacement above which the gripper must not act yet
_BACKOFF_RATIO = 3.0  # metres of backtracking along the path, per metre of lateral error
_ALIGNMENT_DELAY = 0.4  # seconds
_RETRY_DISTANCE = 0.07  # m of retreat before the gripper reopens
_APPROACH_YAW_STD = 0.5  # rad
_TRANSLATION_WEIGHT, _ROTATION_WEIGHT = 15, 5  # from 4D-VLA, like the direction term


class ActionHeadLoss:
    def __init__(
        self, demonstrations: list[Demonstration], steps: Tensor, spans: Array, seed: int
    ) -> None:
        """`steps` has a row per demonstration. `spans` are the times of a chunk's actions."""
        rng = np.random.default_rng(seed)
        self._steps = steps
        self._samples_per_episode = _SAMPLE_COUNT // len(demonstrations) + 1
        parts = [
            _make_samples(demonstration, spans, self._samples_per_episode, rng)
            for demonstration in demonstrations
        ]
        self._columns = [
            torch.as_tensor(np.concatenate(column), dtype=torch.float32, device=steps.device)
            for column in zip(*parts, strict=True)
        ]

    def fit_statistics(self, action_head: ActionHead) -> None:
        # The floor keeps a dimension that never varies learnable.
        action_head.action_scale.copy_(
            self._columns[-1][..., :6].square().mean(0).sqrt().clamp(min=1e-3)
        )

    def __call__(self, action_head: ActionHead, rng: np.random.Generator) -> Tensor:
        rows = torch.as_tensor(rng.integers(len(self._columns[0]), size=_BATCH_SIZE))
        index, tilt, *inputs, expected = (column[rows] for column in self._columns)
        step = Steps.from_packed(self._steps[rows // self._samples_per_episode, index.long()])
        return compute_action_loss(action_head(step._replace(tilt=tilt), *inputs), expected)


def compute_action_loss(actions: Tensor, expected: Tensor) -> Tensor:
    error = (actions - expected).abs()
    regression = (
        _TRANSLATION_WEIGHT * error[..., :3].mean() + _ROTATION_WEIGHT * error[..., 3:6].mean()
    )
    direction = (_compute_direction(actions) - _compute_direction(expected)).abs().mean()
    gripper = F.binary_cross_entropy_with_logits(actions[..., 6], expected[..., 6])
    return regression + 0.2 * direction + gripper


def _compute_direction(actions: Tensor) -> Tensor:
    return actions[..., :3] / (compute_norm(actions[..., :3]) + 0.005)


def _make_samples(
    demonstration: Demonstration, spans: Array, count: int, rng: np.random.Generator
) -> tuple[Array, ...]:
    """Step indices, action head inputs and target actions, from perturbed trajectory samples."""
    motion, last = demonstration.motion, len(demonstration.events) - 1
    # Stationary frames are dropped, except while the gripper moves.
    mask = (
        demonstration.moving | demonstration.is_gripping(motion.times)
    ) & demonstration.is_usable(motion.times)
    times = rng.choice(motion.times[mask & (motion.times <= demonstration.ends[-1])], count)
    step = demonstration.get_step_indices(times)
    onset = np.array([event.onset for event in demonstration.events])[step.clip(max=last)]
    kind = np.array([*demonstration.kinds, ""])[step]

    # A real gripper has latency, so include samples at the waypoint before the fingers move.
    is_waiting = demonstration.is_gripping(times) & (rng.random(count) < 0.5)
    finger_times = np.where(is_waiting, onset - 1e-3, times)
    width, rate = demonstration.get_finger_state(finger_times)
    rate *= rng.uniform(0.5, 1.5, count)
    is_early = finger_times < onset
    is_settling = is_early & (kind == "open") & (rng.random(count) < 0.5)  # under load
    rate = np.where(is_settling, rng.uniform(-0.8, 0.8, count) * MIN_OPENING_RATE, rate)
    times = np.minimum(
        times, demonstration.get_arrival_times(times)
    )  # the hand stays at the waypoint until the gripper stops
    goal, pose = demonstration.waypoints[step.clip(max=last)], motion.interpolate_pose(times)

    # Demonstrations contain no error recovery, so synthesise two errors: a hand displaced from the
    # path, as when the object has moved, and a gripper that has closed empty.
    distance = np.linalg.norm((goal - pose)[:, :3, 3], axis=1)
    noise_scale = rng.random((count, 1)) ** 1.5
    translation = noise_scale * (0.02 + 0.15 * distance[:, None]) * rng.normal(size=(count, 3))
    is_displaced = (rng.random(count) < 0.25) & is_early
    translation[is_displaced] = rng.normal(0, (0.05, 0.05, 0.025), (is_displaced.sum(), 3))
    rotation = noise_scale * rng.normal(size=(count, 3)) * (0.04, 0.04, 0.15)
    rotation[is_displaced, 2] += rng.normal(0, 0.3, is_displaced.sum())
    hand = displace_pose(pose, translation, rotation)
    has_wide_object = (
        demonstration.get_finger_state(demonstration.ends[step])[0] > FRANKA_HAND.min_grasp_width
    )
    has_missed = (rng.random(count) < 0.12) & is_early & (kind == "close") & has_wide_object
    is_fully_closed = rng.random(count) < 0.3
    width = np.where(
        has_missed, rng.uniform(0, np.where(is_fully_closed, MAX_EMPTY_WIDTH, 0.065)), width
    )
    rate = np.where(has_missed, rng.uniform(MIN_OPENING_RATE, 0.15, count) * ~is_fully_closed, rate)

    # Rejoin the path far enough from the waypoint to avoid a lateral collision with the object.
    heading = (goal - pose)[:, :3, 3] + 0.01 * goal[:, :3, 2]
    lateral_error = np.linalg.norm(np.cross(translation, heading), axis=1) / np.linalg.norm(
        heading, axis=1
    )
    backoff_distance = np.maximum(
        (_BACKOFF_RATIO * (lateral_error - _ARRIVAL_TOLERANCE)).clip(max=0.1),
        _RETRY_DISTANCE * has_missed,
    )
    rejoin_times = np.where(
        is_early & (backoff_distance > distance),
        _find_times_at_distance(demonstration, step, backoff_distance),
        times,
    )
    rejoin_times = np.minimum(rejoin_times, times)
    # Near the waypoint, correct the lateral error before advancing.
    delay = (
        _ALIGNMENT_DELAY
        * (lateral_error / _ARRIVAL_TOLERANCE / 2 - 0.5).clip(0, 1)
        * is_early
        * (distance < 0.15)
    )
    future_times = demonstration.get_future_times(rejoin_times, (spans - delay[:, None]).clip(0))
    future_times = np.where(
        (has_missed & (backoff_distance > distance))[:, None], rejoin_times[:, None], future_times
    )
    rejoin_pose, decay = (
        motion.interpolate_pose(rejoin_times),
        np.exp(-spans / _RECOVERY_TIME)[:, None],
    )
    offsets = (
        (hand - rejoin_pose)[:, None, :3, 3],
        compute_rotation_vector(rejoin_pose, hand)[:, None],
    )
    # A hand that is too low rises before it moves across.
    xy_decay = np.exp(
        -spans / (_RECOVERY_TIME + _RISE_DELAY * (-offsets[0][..., 2] - _ARRIVAL_TOLERANCE).clip(0))
    )
    future = displace_pose(
        motion.interpolate_pose(future_times),
        np.dstack([xy_decay, xy_decay, np.broadcast_to(decay.T, xy_decay.shape)]) * offsets[0],
        decay * offsets[1],
    )

    too_far = (np.linalg.norm(translation, axis=1) > _ARRIVAL_TOLERANCE) & is_early
    unchanged = has_missed[:, None] | (too_far[:, None] & (spans <= 2 * spans[0]))
    closed = np.where(
        unchanged,
        demonstration.is_closed(finger_times)[:, None],
        demonstration.is_closed(future_times),
    )

    # Randomise the approach direction, of which a small data set covers few.
    displacement = (goal - hand)[:, None, :3, 3]
    approach_yaw = rng.normal(0, _APPROACH_YAW_STD, (count, 1)) * (
        np.linalg.norm(displacement[..., :2], axis=2) / 0.2
    ).clip(max=1)
    approach_rotation = Rotation.from_euler("z", approach_yaw).as_matrix().swapaxes(1, 2)
    actions = [
        (future - hand[:, None])[..., :3, 3] @ approach_rotation,
        compute_rotation_vector(hand[:, None], future),
    ]
    yaw = compute_yaws(goal)
    return (
        step,
        (Rotation.from_euler("z", -yaw[:, None]).as_matrix() @ goal[:, :3, :3]).reshape(-1, 9),
        hand[:, :3, 3]
        + (displacement @ approach_rotation)[:, 0]
        + rng.normal(0, _WAYPOINT_JITTER, (count, 3)),
        np.c_[np.cos(yaw), np.sin(yaw)],
        make_hand_vector(hand, width, rate),
        np.concatenate([*actions, closed[..., None]], axis=2),
    )


def _find_times_at_distance(demonstration: Demonstration, steps: Array, distances: Array) -> Array:
    """The last time in each step at which the hand was `distances` from its waypoint."""
    motion, result = demonstration.motion, np.full(len(steps), np.inf)
    for step, waypoint in enumerate(demonstration.waypoints):
        in_step = (demonstration.get_step_indices(motion.times) == step) & demonstration.is_usable(
            motion.times
        )
        if in_step.any():
            waypoint_distances = np.linalg.norm(
                (motion.poses[in_step] - waypoint)[::-1, :3, 3], axis=1
            )
            mask, reversed_times = distances[steps == step], motion.times[in_step][::-1]
            result[steps == step] = np.interp(
                mask, np.maximum.accumulate(waypoint_distances), reversed_times
            )
    return result
