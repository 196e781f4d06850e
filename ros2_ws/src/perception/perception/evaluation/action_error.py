"""Error of predicted actions against the recorded motion, with a zero-motion baseline."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from perception.datasets.episode_source import EndEffectorTrajectory
from perception.datasets.gripper_events import detect_gripper_events, is_gripper_closed
from perception.geometry import Array, Pose, compute_rotation_vector
from perception.robots.registry import DEFAULT_ROBOT_MODEL
from perception.types import SECOND

_NEUTRAL_WIDTH = DEFAULT_ROBOT_MODEL.gripper.max_width / 2  # neither closes nor opens

_MIN_DISPLACEMENT = 0.005  # m; a shorter step has no defined direction
_CHANCE_ANGLE = 90.0  # degrees: the expected error of a random direction

ActionErrors = dict[str, dict[str, float | None]]


def compute_action_errors(
    blocks: Iterable[dict[str, Array]], motions: dict[int, EndEffectorTrajectory]
) -> ActionErrors:
    """Return mean errors over all steps that the recording covers. A hold counts as zero motion."""
    sums: dict[str, dict[str, Array]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    events = {segment: detect_gripper_events(motion) for segment, motion in motions.items()}
    for block in blocks:
        for segment, motion in motions.items():
            rows = {name: values[block["restarts"] == segment] for name, values in block.items()}
            start_times = (rows["stamp_ns"][:, None] - motion.start_ns) / SECOND + 0 * rows["times"]
            covered = start_times + rows["times"] <= motion.times[-1]
            if not covered.any():
                continue
            start_times, target_times = start_times[covered], (start_times + rows["times"])[covered]
            start, target = (
                motion.interpolate_pose(start_times),
                motion.interpolate_pose(target_times),
            )
            was_closed, closed = (
                is_gripper_closed(motion, events[segment], t) for t in (start_times, target_times)
            )
            is_hold = np.isnan(rows["widths"][covered])
            poses = np.where(is_hold[:, None, None], start, rows["poses"][covered])
            keeps_gripper_state = is_hold | (rows["widths"][covered] == _NEUTRAL_WIDTH)
            predicted_closed = np.where(
                keeps_gripper_state, was_closed, rows["widths"][covered] < _NEUTRAL_WIDTH
            )
            for predictor, pose, gripper_closed in (
                ("policy", poses, predicted_closed),
                ("stand_still", start, was_closed),
            ):
                errors = _compute_pose_errors(start, pose, target) | {
                    "gripper_wrong_pct": 100 * (gripper_closed != closed)
                }
                for name, values in errors.items():
                    sums[name][predictor] += (values.sum(), len(values))
    return {
        name: {
            predictor: round(total / count, 2) if count else None
            for predictor, (total, count) in totals.items()
        }
        for name, totals in sums.items()
    }


def _compute_pose_errors(start: Pose, predicted: Pose, target: Pose) -> dict[str, Array]:
    predicted_step, target_step = ((pose - start)[:, :3, 3] for pose in (predicted, target))
    angle = np.arctan2(
        np.linalg.norm(np.cross(predicted_step, target_step), axis=1),
        (predicted_step * target_step).sum(1),
    )
    direction = np.where(predicted_step.any(1), np.degrees(angle), _CHANCE_ANGLE)
    return {
        "position_mm": 1000 * np.linalg.norm(predicted_step - target_step, axis=1),
        "rotation_deg": np.degrees(
            np.linalg.norm(compute_rotation_vector(predicted, target), axis=1)
        ),
        "direction_deg": direction[np.linalg.norm(target_step, axis=1) > _MIN_DISPLACEMENT],
    }
