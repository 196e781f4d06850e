"""What the two kinds of LeRobot episode share: an identity, a fingerprint and colour images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from perception.datasets.episode_source import EpisodeSource
from perception.datasets.lerobot.dataset import Dataset, EpisodeEntry
from perception.datasets.lerobot.video import convert_to_rgb, decode_frames
from perception.errors import InputError, PerceptionError
from perception.geometry import Array
from perception.ros_io.images import decompress_image
from perception.utils.files import compute_cache_key

_READER_VERSION = 1  # increment when the same files would give different observations or labels


@dataclass(frozen=True)
class LeRobotSource(EpisodeSource):
    dataset: Dataset
    entry: EpisodeEntry

    @property
    def name(self) -> str:
        return f"{self.dataset.directory.resolve().name}_{self.entry.episode_index:06d}"

    @property
    def location(self) -> str:
        return f"{self.dataset.directory} (episode {self.entry.episode_index})"

    @property
    def identity(self) -> str:
        return f"{self.dataset.directory.resolve()}#{self.entry.episode_index}"

    def compute_fingerprint(
        self, image_keys: Sequence[str], extra_files: list[Path], settings: object
    ) -> str:
        """Raises PerceptionError if one of the episode's files is missing."""
        entry = self.entry
        segments = [entry.videos[key] for key in image_keys if key in entry.videos]
        files = [entry.data_path, *(segment.path for segment in segments), *extra_files]
        if missing_file := next((file for file in files if not file.is_file()), None):
            raise PerceptionError(f"{self.location} lacks the file {missing_file}.")
        position = entry.episode_index, entry.row_count, [x.start_time for x in segments]
        info = self.dataset.info.model_dump()
        return compute_cache_key(files, _READER_VERSION, info, position, entry.tasks, settings)

    def read_colors(self, key: str, timestamps: Array) -> Iterator[Array]:
        """RGB images. For a feature with the dtype `image`, `timestamps` must be every row's."""
        if segment := self.entry.videos.get(key):
            yield from map(
                convert_to_rgb, decode_frames(segment, timestamps, self.dataset.info.fps)
            )
            return
        for data in self.dataset.read_encoded_images(self.entry, key):
            try:
                yield decompress_image(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
            except InputError as error:
                raise PerceptionError(f"{self.location}: {key}: {error}") from error
