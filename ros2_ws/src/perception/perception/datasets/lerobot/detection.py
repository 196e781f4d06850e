"""Recognises the usual Franka layouts. A layout that names and values leave open gives None."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from perception.datasets.lerobot.dataset import DatasetInfo
from perception.datasets.lerobot.mapping import (
    ArmMapping,
    Columns,
    FingertipMapping,
    GripperMapping,
    has_unit_norm,
    parse_selector,
    select_columns,
)
from perception.datasets.lerobot.state_vector import POSE_NAMES
from perception.geometry import Array
from perception.robots.franka import FRANKA_HAND
from perception.robots.registry import DEFAULT_ROBOT_MODEL, get_gripper_model

_FRANKA_NAME = re.compile(r"franka|panda|fr3|droid|libero", re.IGNORECASE)
_NOT_A_MEASURED_POSITION = re.compile(
    r"action|target|command|cmd|desired|goal|leader|vel|effort|torque|force|current", re.IGNORECASE
)
_NUMBERED_JOINT = re.compile(r"(\w*?(?:joint|motor)_?)(\d+)((?:[._]pos(?:ition)?)?)")
_JOINT_KEY = re.compile(r"(.*[._/])?(joints|joint_(pos|positions?|states?)|qpos)")
_STATE_KEYS = ("observation.state", "state")
_DROID_GRIPPER = get_gripper_model("robotiq_2f85")
_RESEARCH3_WIDTH = 0.085  # m; the default of that plugin's gripper
_OPEN_WIDTH_RANGE = (0.07, 0.09)  # m; contains the maxima of the Franka Hand and the 2F-85


def is_state_key(key: str) -> bool:
    return not _NOT_A_MEASURED_POSITION.search(key)


def is_franka(info: DatasetInfo) -> bool:
    """Values cannot tell: other arms with seven joints stay within a Franka's limits too."""
    names = [name for x in info.features.values() if x.is_numeric for name in x.column_names]
    return any(map(_FRANKA_NAME.search, [info.robot_type or "", *names]))


def is_droid(info: DatasetInfo) -> bool:
    """Whether the keys are those of LeRobot's or openpi's conversion of DROID."""
    return any("exterior" in key for key in info.features) and any(
        {f"{prefix}joint_position", f"{prefix}gripper_position"} <= info.features.keys()
        for prefix in ("", "observation.state.")
    )


def detect_fingertips(info: DatasetInfo) -> FingertipMapping:
    return FingertipMapping.from_gripper(_DROID_GRIPPER if is_droid(info) else FRANKA_HAND)


def detect_arm(info: DatasetInfo, samples: Sequence[Columns]) -> ArmMapping | None:
    """Prefers joint angles, which need no convention for the frame, the link or the rotation.

    Args:
        samples: The measured features of a few episodes.
    """
    columns = concatenate_samples(samples)
    candidates = [x for x in _list_joint_candidates(info, columns) if _is_readable(x, samples)]
    if candidates:
        first, *others = (select_columns(columns, str(x.joints), 7) for x in candidates)
        return candidates[0] if all(np.allclose(first, q, atol=1e-3) for q in others) else None
    return next((x for x in _list_pose_candidates(info, columns) if _is_readable(x, samples)), None)


def detect_gripper(
    info: DatasetInfo, samples: Sequence[Columns], arm: ArmMapping | None
) -> GripperMapping | Literal["none"] | None:
    """A normalised value has no agreed direction, so it is accepted only in a known layout."""
    columns = concatenate_samples(samples)
    for key, index in list_gripper_candidates(info, columns, arm):
        values, name = columns[key][:, index], info.features[key].column_names[index]
        start = np.median([sample[key][0, index] for sample in samples])
        has_second_finger = "finger" in name or _has_mirrored_column(columns[key], index)
        scale: tuple[float, float, float]  # `open`, `closed` and `max_width`
        if name == "pad":
            return "none"
        if is_droid(info) and key.endswith("gripper_position"):
            scale = 0, 1, _DROID_GRIPPER.max_width
        elif info.robot_type == "franka_research3" and name == "gripper.pos":
            scale = 1, 0, _RESEARCH3_WIDTH
        elif has_second_finger and _is_width(2 * values, 2 * start):
            scale = FRANKA_HAND.max_width / 2, 0, FRANKA_HAND.max_width
        elif name == "gripper.width" or _is_width(values, start):
            scale = (max_width := max(_OPEN_WIDTH_RANGE[1], values.max())), 0, max_width
        else:
            continue
        column = f"{key}[{index}]"
        return GripperMapping(column=column, open=scale[0], closed=scale[1], max_width=scale[2])
    return None


def list_gripper_candidates(
    info: DatasetInfo, columns: Columns, arm: ArmMapping | None
) -> list[tuple[str, int]]:
    """The key and index of each column with a gripper's name, or unnamed after the arm's."""
    candidates = [
        (key, index)
        for key in columns
        for index, name in enumerate(info.features[key].column_names)
        if re.search("gripper|finger", f"{key} {name}") and is_state_key(name)
    ]
    key, indices = parse_selector(arm.selectors[-1]) if arm else ("", None)
    if key in columns:
        names = info.features[key].column_names
        index = max(indices or [len(names)]) + 1
        if index < len(names) and re.fullmatch(r"|pad|motor_\d+", names[index]):
            candidates.append((key, index))
    return candidates


def concatenate_samples(samples: Sequence[Columns]) -> Columns:
    return {key: np.concatenate([sample[key] for sample in samples]) for key in samples[0]}


def _list_joint_candidates(info: DatasetInfo, columns: Columns) -> Iterator[ArmMapping]:
    for key, values in columns.items():
        names = info.features[key].column_names
        groups: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
        for index, name in enumerate(names):
            if is_state_key(name) and (match := _NUMBERED_JOINT.fullmatch(name)):
                groups[match[1], match[3]].setdefault(int(match[2]), index)
        # Each entry has the column indices, and whether a name calls them joints.
        entries = [
            ([group[number] for number in sorted(group)[:7]], "joint" in prefix)
            for (prefix, _), group in groups.items()
        ]
        if not any(names) and (key in _STATE_KEYS or _JOINT_KEY.fullmatch(key)):
            entries.append((list(range(len(names)))[:7], False))
        for indices, is_named in entries:
            if len(indices) == 7 and (
                is_named or _JOINT_KEY.fullmatch(key) or not _may_be_pose(values[:, indices])
            ):
                yield ArmMapping(joints=_format_selector(key, indices))


def _list_pose_candidates(info: DatasetInfo, columns: Columns) -> Iterator[ArmMapping]:
    for key, values in columns.items():
        names = info.features[key].column_names
        if set(POSE_NAMES) <= set(names):
            indices = list(map(names.index, POSE_NAMES))
            yield ArmMapping(
                position=_format_selector(key, indices[:3]),
                rotation=_format_selector(key, indices[3:]),
                rotation_format="matrix_columns",
                link="hand_tcp",
            )
        # Some conversions of LIBERO name the rotation vector's columns roll, pitch and yaw.
        elif key in _STATE_KEYS and len(names) == 8 and _has_mirrored_column(values, 6):
            yield ArmMapping(
                position=f"{key}[0:3]",
                rotation=f"{key}[3:6]",
                rotation_format="rotation_vector",
                link="hand_tcp",
                base_position="libero",
            )


def _format_selector(key: str, indices: list[int]) -> str:
    if indices == list(range(indices[0], indices[-1] + 1)):
        return f"{key}[{indices[0]}:{indices[-1] + 1}]"
    return f"{key}[{','.join(map(str, indices))}]"


def _is_readable(arm: ArmMapping, samples: Sequence[Columns]) -> bool:
    try:
        for sample in samples:
            arm.read_poses(sample, DEFAULT_ROBOT_MODEL)
    except ValueError:
        return False
    return True


def _may_be_pose(values: Array) -> bool:
    """Open X conversions name the columns of a pose `motor_0` to `motor_6`, as they do joints."""
    x, y, z = values[:, :3].T
    is_in_workspace = (x > 0.1) & (x < 1) & (abs(y) < 1) & (z > -0.2) & (z < 1.3)
    return bool(is_in_workspace.all()) or has_unit_norm(values[:, 3:])


def _has_mirrored_column(values: Array, index: int) -> bool:
    """Whether the next column is a second finger, which moves equally or oppositely."""
    pair = abs(values[:, index : index + 2])
    return pair.shape[1] == 2 and bool(np.median(abs(pair[:, 0] - pair[:, 1])) < 0.005)


def _is_width(values: Array, start: float) -> bool:
    """Whether `values` are metres. A closed fraction that stays this small would start at 0."""
    lower, upper = _OPEN_WIDTH_RANGE
    return bool(values.min() > -0.01 and lower < values.max() < upper and start > lower / 2)
