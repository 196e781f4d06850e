"""Completes and validates a data set's mapping, or else explains how to write one."""

import logging
from collections.abc import Sequence

import numpy as np

from perception.datasets.lerobot import detection
from perception.datasets.lerobot.dataset import Dataset, EpisodeEntry
from perception.datasets.lerobot.mapping import (
    MAX_CAMERAS,
    CameraMapping,
    Columns,
    DatasetMapping,
)
from perception.errors import PerceptionError

_log = logging.getLogger(__name__)

_SAMPLED_EPISODES = 8
_MAX_STATE_COLUMNS = 128
_MAX_LISTED_COLUMNS = 16
_INDEX_KEYS = ("timestamp", "index", "frame_index", "episode_index", "task_index")


def complete_mapping(
    dataset: Dataset, entries: Sequence[EpisodeEntry], mapping: DatasetMapping
) -> DatasetMapping:
    """Returns `mapping` with every key set. Reads a few of `entries`."""
    info = dataset.info
    keys = [
        key
        for key, feature in info.features.items()
        if feature.dtype.startswith("float") and feature.size <= _MAX_STATE_COLUMNS
        if key not in _INDEX_KEYS and detection.is_state_key(key)
    ]
    sampled_entries = entries[:: (len(entries) - 1) // _SAMPLED_EPISODES + 1]
    samples = [dataset.read_columns(entry, keys) for entry in sampled_entries]
    for key, values in samples[0].items():
        if values.shape[1] != info.features[key].size:
            raise PerceptionError(
                f"{dataset.directory}: {key} has {values.shape[1]} columns, but its shape in "
                f"meta/info.json is {list(info.features[key].shape)}."
            )
    problems = _check_keys(dataset, mapping)
    arm = mapping.arm if not problems else None
    if not arm and (detection.is_franka(info) or info.robot_type in (None, "", "unknown")):
        arm = detection.detect_arm(info, samples)  # for an unknown robot, only as a suggestion
    gripper = mapping.gripper or detection.detect_gripper(info, samples, arm)
    color_keys = [key for key, x in info.features.items() if x.is_visual and not x.is_depth]
    available_keys = [key for key in color_keys if _has_images(entries[0], key)]
    cameras = mapping.cameras or dict.fromkeys(available_keys[:MAX_CAMERAS], CameraMapping())
    fingertips = mapping.fingertips or detection.detect_fingertips(info)
    completed = mapping.model_copy(
        update={"arm": arm, "gripper": gripper, "fingertips": fingertips, "cameras": cameras}
    )

    if not (mapping.arm or detection.is_franka(info)):
        problems.append(
            f"Its robot_type is {info.robot_type!r}, and only a Franka's data can be used. "
            "If it is from a Franka, give `arm` in a mapping file."
        )
    elif not (arm or mapping.arm):
        problems.append(
            "No single feature holds a Franka's seven joint angles. A pose's frame, link and "
            "rotation format cannot be inferred from its values."
        )
    if gripper is None:
        problems.append("The gripper's column, unit or direction cannot be inferred.")
    if not cameras:
        problems.append("No colour camera has images.")
    if problems:
        lines = [f"Cannot use the LeRobot data set {dataset.directory}.", *problems]
        lines += _describe_features(dataset, entries, samples)
        raise PerceptionError("\n".join(lines + _make_template(dataset, completed, samples)))
    if not mapping.cameras and (ignored_keys := [x for x in color_keys if x not in cameras]):
        _log.warning(
            "%s: ignoring %s, which lack their videos or exceed the limit of %d cameras.",
            *(dataset.directory, ", ".join(ignored_keys), MAX_CAMERAS),
        )
    return completed


def _check_keys(dataset: Dataset, mapping: DatasetMapping) -> list[str]:
    features = dataset.info.features
    expected_keys = {
        "numeric feature": (mapping.state_keys, [k for k, x in features.items() if x.is_numeric]),
        "colour camera": (
            list(mapping.cameras),
            [key for key, x in features.items() if x.is_visual and not x.is_depth],
        ),
        "depth map": (
            [camera.depth for camera in mapping.cameras.values() if camera.depth],
            [key for key, x in features.items() if x.is_depth],
        ),
    }
    return [
        f"The mapping names {key}, which is not a {kind} of this data set."
        for kind, (keys, valid_keys) in expected_keys.items()
        for key in keys
        if key not in valid_keys
    ]


def _has_images(entry: EpisodeEntry, key: str) -> bool:
    return key not in entry.videos or entry.videos[key].path.is_file()


def _describe_features(
    dataset: Dataset, entries: Sequence[EpisodeEntry], samples: Sequence[Columns]
) -> list[str]:
    info, columns = dataset.info, detection.concatenate_samples(samples)
    lines = [
        f"It has format {info.codebase_version}, {len(entries)} episodes, "
        f"{sum(entry.row_count for entry in entries)} frames at {info.fps:g} Hz, and these keys:"
    ]
    for key, feature in info.features.items():
        if key in _INDEX_KEYS:
            continue
        line = f"  {key}: {feature.dtype} {list(feature.shape)}"
        if not _has_images(entries[0], key):
            line += f", but {entries[0].videos[key].path} is missing"
        lines.append(line)
        if key in columns and feature.size <= _MAX_LISTED_COLUMNS:
            named_columns = enumerate(zip(feature.column_names, columns[key].T, strict=True))
            lines += [
                f"    [{index}] {name}{' ' * bool(name)}{values.min():.3g} to {values.max():.3g}"
                for index, (name, values) in named_columns
            ]
    return lines


def _make_template(
    dataset: Dataset, mapping: DatasetMapping, samples: Sequence[Columns]
) -> list[str]:
    """The entries that are undecided have placeholders, which do not validate."""
    lines = [
        "To map the keys, complete this file, and give its path in place of the data set's "
        "(see docs/lerobot.md):",
        f"  dataset: {dataset.directory.resolve()}",
        "  arm:",
    ]
    if mapping.arm:
        fields = mapping.arm.model_dump(mode="json", exclude_defaults=True)
        lines += [f"    {name}: {value}" for name, value in fields.items()]
    else:
        lines += [
            "    joints: KEY[FIRST:END]  # or `position`, `rotation`, `rotation_format` and `link`"
        ]
    if mapping.gripper is None:
        columns = detection.concatenate_samples(samples)
        selector, hint = "KEY[INDEX]", ""
        if candidates := detection.list_gripper_candidates(dataset.info, columns, mapping.arm):
            key, index = candidates[0]
            start = np.median([sample[key][0, index] for sample in samples])
            selector, hint = f"{key}[{index}]", f"; episodes start at {start:.3g}"
        lines += [
            "  gripper:  # or none",
            f"    column: {selector}",
            f"    open: VALUE  # when fully open{hint}",
            "    closed: VALUE",
            "    max_width: 0.08  # m",
        ]
    return lines
