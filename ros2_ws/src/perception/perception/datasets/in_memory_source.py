"""An `EpisodeSource` for observations that a program has generated."""

import hashlib
import pickle
from collections.abc import Sequence

from perception.datasets.episode_source import (
    EpisodeLabels,
    EpisodeMetadata,
    EpisodeReader,
    EpisodeSource,
)
from perception.errors import PerceptionError
from perception.types import SECOND, Observation


class InMemorySource(EpisodeSource):
    """Sending it to a worker process copies its images."""

    def __init__(
        self, name: str, observations: Sequence[Observation], labels: EpisodeLabels
    ) -> None:
        if not observations:
            raise PerceptionError(f"Episode {name} has no observations.")
        self._name, self.observations, self.labels = name, observations, labels
        digest = hashlib.sha256()
        for content in (labels, *observations):
            digest.update(pickle.dumps(content))  # only hashed, never stored or loaded
        self._fingerprint = digest.hexdigest()

    @property
    def name(self) -> str:
        return self._name

    def read_metadata(self) -> EpisodeMetadata:
        first, last = self.observations[0], self.observations[-1]
        return EpisodeMetadata(
            fingerprint=self._fingerprint,
            has_depth=any(frame.depth is not None for frame in first.frames),
            frame_count=len(self.observations),
            duration=(last.stamp_ns - first.stamp_ns) / SECOND,
        )

    def open_reader(self) -> EpisodeReader:
        return EpisodeReader(iter(self.observations), lambda: self.labels)
