"""Subgoal classifier loss: the active step of each sample, including failure states."""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from perception.geometry import Array
from perception.policies.waypoint.instruction_parser import Steps
from perception.policies.waypoint.subgoal_classifier import SubgoalClassifier, expand_to_steps
from perception.policies.waypoint.tracker import Waypoints
from perception.policies.waypoint.training.demonstration import Demonstration
from perception.policies.waypoint.training.tracking_loss import DetectionDataset
from perception.policies.waypoint.training.views import ViewDataset
from perception.robots.franka import FRANKA_HAND
from perception.vision.scene import make_hand_vector

_SAMPLE_COUNT, _BATCH_SIZE = 120_000, 256
MAX_EMPTY_WIDTH = 0.003  # m; a narrower gripper is empty, unless a demonstration's was too
_MIN_OPEN_WIDTH = 0.07  # m
_MAX_CLOSING_RATE, MIN_OPENING_RATE = -0.025, 0.06  # m/s; between these, the fingers only settle


@dataclass
class _Samples:
    """T samples of one demonstration."""

    step: Array  # the active step
    last: Array  # the previous step that the classifier is given, or -1
    pose: Array
    width: Array
    rate: Array
    position: Array  # [T, K, 3] of the tracked waypoints
    is_visible: Array  # [T, K]
    age: Array  # [T, K]


class SubgoalLoss:
    def __init__(
        self, views: ViewDataset, detections: DetectionDataset, steps: Tensor, seed: int
    ) -> None:
        rng, self._steps = np.random.default_rng(seed), steps
        tracked = [x.cpu().numpy() for x in detections.track_waypoints(np.arange(len(views)))]
        count, parts = _SAMPLE_COUNT // len(views.examples) + 1, []
        for (_, demonstration, _), start, stop in zip(
            views.examples, views.starts[:-1], views.starts[1:], strict=True
        ):
            times = _sample_times(demonstration, count, rng)
            # The tracker's actual errors, at the nearest frame.
            rows = start + np.searchsorted(views.times[start:stop], times - 0.2).clip(
                max=stop - start - 1
            )
            usable = views.needs_detection[rows]
            errors = (tracked[0][rows] - views.positions[rows]) * usable[..., None]
            is_visible = np.where(usable, tracked[2][rows, :, 0], 1)
            age = tracked[3][rows, :, 0] * usable
            parts.append(_make_samples(demonstration, times, errors, is_visible, age, rng))
        joined = _Samples(
            *(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(_Samples))
        )
        hand_states = make_hand_vector(joined.pose, joined.width, joined.rate)
        columns = [
            joined.step,
            joined.last,
            hand_states,
            joined.position,
            joined.is_visible,
            joined.age,
        ]
        self._columns = [views.to_tensor(column) for column in columns]
        self._samples_per_episode = count

    def __call__(self, classifier: SubgoalClassifier, rng: np.random.Generator) -> Tensor:
        rows = torch.as_tensor(rng.integers(len(self._columns[0]), size=_BATCH_SIZE))
        step, last, hand_states, position, is_visible, age = (
            column[rows] for column in self._columns
        )
        steps = Steps.from_packed(self._steps[rows // self._samples_per_episode])
        waypoints = Waypoints(position, position[..., :2], is_visible[..., None], age[..., None])
        logits = classifier(steps, expand_to_steps(waypoints, steps), last[:, None], hand_states)[
            ..., 0
        ]
        index = torch.arange(logits.shape[1], device=logits.device)
        loss = F.binary_cross_entropy_with_logits(
            logits, (index < step[:, None]).float(), reduction="none"
        )
        # Steps after the active one are never evaluated.
        return (loss * (index <= step[:, None]) * steps.role[..., 0]).sum(1).mean()


def _sample_times(demonstration: Demonstration, count: int, rng: np.random.Generator) -> Array:
    """Half of the samples are near step boundaries."""
    uniform_times = rng.uniform(0, demonstration.ends[-1] + 0.5, 3 * count)
    near_end = rng.choice([0, *demonstration.ends], 3 * count) + rng.normal(0, 0.2, 3 * count)
    times = np.abs(np.where(rng.random(3 * count) < 0.5, uniform_times, near_end))
    return np.resize(times[demonstration.is_usable(times)], count)


def _make_samples(
    demonstration: Demonstration,
    times: Array,
    errors: Array,
    is_visible: Array,
    age: Array,
    rng: np.random.Generator,
) -> _Samples:
    count, waypoints = is_visible.shape
    step, rows, slots = (
        demonstration.get_step_indices(times),
        np.arange(count),
        np.arange(waypoints),
    )
    kinds = np.array([*demonstration.kinds, *[""] * (waypoints + 2)])
    last = demonstration.get_step_indices(earlier := times - rng.uniform(0, 0.3, count))
    pose_times = np.minimum(
        times, demonstration.get_arrival_times(earlier)
    )  # the hand waits until the classifier advances
    # The hand may also arrive before the fingers move.
    is_early = (rng.random(count) < 0.15) & (last == step) & np.isin(kinds[step], ("close", "open"))
    pose_times = np.where(is_early, demonstration.get_arrival_times(times), pose_times)
    expected = demonstration.get_waypoint_poses(pose_times, waypoints)[..., :3, 3]
    samples = _Samples(
        step,
        last,
        demonstration.motion.interpolate_pose(pose_times),
        *demonstration.get_finger_state(times),
        expected,
        is_visible,
        age,
    )

    def sample_mask(probability: float | Array, candidates: Array | bool = True) -> Array:
        return np.asarray((rng.random(count) < probability) & candidates)

    def fill_uniform(column: Array, where: Array, low: float, high: float) -> None:
        column[where] = rng.uniform(low, high, where.sum())

    # The hand moves to the tracked position, so a nearby waypoint has no relative error.
    is_distant = (
        np.linalg.norm(expected - samples.pose[:, None, :3, 3], axis=2, keepdims=True) > 0.05
    )
    is_placed = (kinds[:waypoints] == "close") & (slots < step[:, None] - 1)
    errors = errors * np.where(is_placed[..., None], 1, is_distant)
    samples.position = (
        expected + errors + rng.normal(0, 0.002 + 0.006 * is_placed[..., None], expected.shape)
    )
    is_known = (kinds[:waypoints] != "close") & (slots < last[:, None]) | (
        slots == last[:, None] - 1
    )
    samples.is_visible = np.maximum(is_visible * (rng.random(is_visible.shape) > 0.04), is_known)
    samples.age = (
        np.where(rng.random(age.shape) < 0.15, rng.uniform(0, 8, age.shape), age) * ~is_known
    )

    # Randomise a held object's width and settling rate. Demonstrations cover few values, and a
    # misclassification would drop the object.
    is_holding = (
        (kinds[step - 1] == "close")
        & (samples.width > FRANKA_HAND.min_grasp_width)
        & ~demonstration.is_gripping(times)
    )
    closing = (
        (kinds[step] == "close")
        & (samples.rate < _MAX_CLOSING_RATE)
        & (samples.width < _MIN_OPEN_WIDTH)
    )
    samples.rate *= rng.uniform(0.7, 1.5, count)
    fill_uniform(
        samples.width,
        sample_mask(0.6, is_holding | closing),
        FRANKA_HAND.min_grasp_width,
        _MIN_OPEN_WIDTH,
    )
    fill_uniform(
        samples.rate, sample_mask(0.5, is_holding), _MAX_CLOSING_RATE, 0.8 * MIN_OPENING_RATE
    )
    fill_uniform(samples.rate, sample_mask(0.2, is_holding & (last == step)), -0.15, 0)

    # The gripper has closed empty or dropped its object, and is reopening.
    is_dropped = sample_mask(0.15, is_holding)
    fill_uniform(samples.width, is_dropped, 0, MAX_EMPTY_WIDTH)
    fill_uniform(samples.rate, is_dropped, -0.03, 0.01)
    samples.last = np.where(sample_mask(0.5, is_dropped), step - 1, last)
    samples.step = step = step - is_dropped
    is_approaching = (
        (kinds[step] == "close")
        & ~is_dropped
        & (samples.width > _MIN_OPEN_WIDTH)
        & (samples.last == step)
    )
    has_wide_object = (
        demonstration.get_finger_state(
            demonstration.ends[step.clip(max=len(demonstration.ends) - 1)]
        )[0]
        > FRANKA_HAND.min_grasp_width
    )
    opening, is_fully_closed = (
        sample_mask(0.12, is_approaching),
        sample_mask(0.05, is_approaching & has_wide_object),
    )
    fill_uniform(samples.width, opening, 0, FRANKA_HAND.max_width)
    fill_uniform(samples.rate, opening, MIN_OPENING_RATE, 0.3)
    fill_uniform(samples.width, is_fully_closed, 0, MAX_EMPTY_WIDTH)

    # A placed object is back on the table, at its start or beside its destination.
    slot = step.clip(max=waypoints - 1)
    is_idle = is_approaching & ~opening & ~is_fully_closed
    is_reverted = sample_mask(
        0.25, is_idle & (samples.is_visible[rows, slot] > 0) & (kinds[step + 1] == "open")
    )
    samples.last = np.where(
        is_reverted,
        rng.integers(step + 2, np.maximum(len(demonstration.ends), step + 2) + 1),
        samples.last,
    )
    destination = expected[rows, (slot + 1).clip(max=waypoints - 1)]
    fall_height = destination[:, 2] - expected[rows, slot, 2]
    angle = rng.uniform(0, 2 * np.pi, count)
    radius = rng.uniform(np.where(fall_height > 0.03, 0, 0.07), 0.12)
    fallen = sample_mask(0.6, is_reverted)
    beside = destination[:, :2] + radius[:, None] * np.c_[np.cos(angle), np.sin(angle)]
    samples.position[fallen, slot[fallen], :2] = beside[fallen]
    above = sample_mask(0.6, is_reverted)
    samples.pose[above, :3, 3] = (
        destination + rng.uniform((-0.01, -0.01, 0), (0.01, 0.01, 0.13), (count, 3))
    )[above]
    samples.age[is_reverted, slot[is_reverted]] *= 0.1

    # A run may start in any step, though most start in step 0, and with any idle hand position.
    is_first_step = sample_mask(np.where(step == 0, 0.25, 0.05), ~is_reverted & ~is_dropped)
    samples.last = np.where(is_first_step, -1, samples.last)
    moved = sample_mask(0.3, (is_idle | (is_first_step & (step == 0) & (times < 0.5))) & ~above)
    samples.pose[moved, :3, 3] += rng.uniform(
        (-0.2, -0.2, 0.03), (0.2, 0.2, 0.15), (moved.sum(), 3)
    )
    return samples
