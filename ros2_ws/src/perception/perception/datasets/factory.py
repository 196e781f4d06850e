"""The registry of data set formats, and the function that opens paths of any of them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from perception.config.rig import SensorsConfig
from perception.datasets.episode_source import EpisodeSource
from perception.datasets.rosbag_source import open_rosbag_episodes


class DatasetFormat(NamedTuple):
    matches_path: Callable[[Path], bool]
    open_episodes: Callable[[Path, SensorsConfig | None], list[EpisodeSource]]


def _is_lerobot_path(path: Path) -> bool:
    """A data set's directory, or a mapping file. A bag's metadata.yaml stands for its bag."""
    is_mapping = path.suffix in (".yaml", ".yml") and path.name != "metadata.yaml"
    return (is_mapping and path.is_file()) or (path / "meta" / "info.json").is_file()


def _open_lerobot_episodes(path: Path, sensors: SensorsConfig | None) -> list[EpisodeSource]:
    from perception.datasets.lerobot.reader import open_lerobot_episodes  # imports pyarrow and av

    return open_lerobot_episodes(path, sensors)


# The last match opens a path. rosbag matches any path, so its reader reports an invalid one.
DATASET_FORMATS: dict[str, DatasetFormat] = {
    "rosbag": DatasetFormat(lambda path: True, open_rosbag_episodes),
    "lerobot": DatasetFormat(_is_lerobot_path, _open_lerobot_episodes),
}


def open_episodes(
    paths: Iterable[Path], sensors: SensorsConfig | None = None
) -> list[EpisodeSource]:
    """Returns the episodes under `paths` in order, each once.

    Args:
        paths: Data sets or single episodes. Their formats may differ.
        sensors: Overrides the sensor configuration that the episodes store.
    """
    episodes = [
        episode for path in paths for episode in _select_format(path).open_episodes(path, sensors)
    ]
    return list({episode.identity: episode for episode in episodes}.values())


def _select_format(path: Path) -> DatasetFormat:
    return next(x for x in reversed(DATASET_FORMATS.values()) if x.matches_path(path))
