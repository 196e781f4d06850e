"""Opens a LeRobot data set, or a mapping file that names one."""

import logging
import os.path
from pathlib import Path

from perception.config.parsing import MAX_USER_FILE_BYTES, read_yaml
from perception.config.rig import SensorsConfig, ToolConfig
from perception.datasets.episode_source import EpisodeSource
from perception.datasets.lerobot.dataset import Dataset
from perception.datasets.lerobot.exported_source import ExportedSource
from perception.datasets.lerobot.layout import complete_mapping
from perception.datasets.lerobot.mapped_source import MappedSource
from perception.datasets.lerobot.mapping import DatasetMapping, FingertipMapping, GripperMapping
from perception.errors import PerceptionError
from perception.robots.franka import FRANKA_HAND

_log = logging.getLogger(__name__)

MAPPING_FILE = "perception.yaml"  # in a data set's directory


def open_lerobot_episodes(path: Path, sensors: SensorsConfig | None) -> list[EpisodeSource]:
    """Of `sensors`, only the tool offset and the gripper apply."""
    mapping_path = path / MAPPING_FILE if path.is_dir() else path
    mapping, directory = DatasetMapping(), path
    if mapping_path == path or mapping_path.exists():
        mapping = read_yaml(mapping_path, DatasetMapping, MAX_USER_FILE_BYTES)
        directory = mapping_path.parent / os.path.expanduser(mapping.dataset)  # noqa: PTH111
    dataset = Dataset.open(directory)
    all_entries = dataset.list_episodes()
    if not (entries := all_entries[mapping.episode_slice]):
        raise PerceptionError(
            f"{mapping_path}: `episodes: {mapping.episodes}` selects none of the "
            f"{len(all_entries)} episodes."
        )
    if sensors:
        _log.info("%s: --rig sets its tool and gripper, but not its cameras.", directory)
    exported = [
        ExportedSource(dataset, entry, sensors.tool.offset if sensors else None)
        for entry in entries
    ]
    is_remapped = mapping.arm or mapping.gripper or mapping.cameras
    sources: dict[int, EpisodeSource] = {
        x.entry.episode_index: x for x in exported if not is_remapped and x.directory.is_dir()
    }
    if other_entries := [entry for entry in entries if entry.episode_index not in sources]:
        gripper = sensors.robot_model.gripper if sensors else FRANKA_HAND
        if gripper is not FRANKA_HAND and not mapping.fingertips:
            fingertips = FingertipMapping.from_gripper(gripper)
            mapping = mapping.model_copy(update={"fingertips": fingertips})
        mapping = complete_mapping(dataset, other_entries, mapping)
        tool_offset = (sensors.tool if sensors else ToolConfig()).offset
        mapped = [MappedSource(dataset, entry, mapping, tool_offset) for entry in other_entries]
        _log_layout(mapped[0])
        sources |= {source.entry.episode_index: source for source in mapped}
    return [sources[entry.episode_index] for entry in entries]


def _log_layout(source: MappedSource) -> None:
    mapping, gripper = source.mapping, source.mapping.gripper
    _log.info(
        "%s: the arm is %s, with fingertips %.4g m from the flange; the gripper is %s; "
        "the cameras are %s.",
        source.dataset.directory,
        " with ".join(mapping.arm.selectors if mapping.arm else ()),
        mapping.fingertips and mapping.fingertips.tcp_offset,
        f"{gripper.column} with {gripper.closed:g} as closed"
        if isinstance(gripper, GripperMapping)
        else "not recorded",
        ", ".join(key + " (uncalibrated)" * (not x.pose) for key, x in mapping.cameras.items()),
    )
