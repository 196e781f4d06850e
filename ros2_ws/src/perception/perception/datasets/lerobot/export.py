"""Exports episodes as a LeRobot data set, resumably."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from perception.datasets.episode_source import EpisodeMetadata, EpisodeSource
from perception.datasets.lerobot import sidecar
from perception.datasets.lerobot.dataset import INFO_PATH
from perception.datasets.lerobot.episode_encoder import (
    EncodingJob,
    EncodingSettings,
    encode_episode,
)
from perception.datasets.lerobot.writer import DatasetWriter
from perception.errors import PerceptionError
from perception.types import SECOND
from perception.utils.files import attribute_write_errors, compute_cache_key
from perception.utils.parallel import parallel_map

_log = logging.getLogger(__name__)

STAGING_NAME = ".unfinished"

_FORMAT_VERSION = 1  # increment when the same episode and settings would give different files
_PROBED_OBSERVATIONS = 31


@dataclass(frozen=True)
class ExportConfig:
    fps: int | None = None  # None keeps every frame, at the rate of the fastest episode
    size: tuple[int, int] | None = None  # width and height; None keeps each camera's
    crf: int = 18  # x264's constant rate factor; 0 is lossless
    instruction: str | None = None  # replaces every episode's


def export_episodes(
    episodes: Sequence[EpisodeSource], directory: Path, config: ExportConfig = ExportConfig()
) -> None:
    """`directory` must be empty, except for an interrupted export, whose episodes are reused.

    The caller holds the lock on `directory`.
    """
    staging = directory / STAGING_NAME
    assembled = staging / "dataset"
    metadata = [episode.read_metadata() for episode in episodes]
    settings = _choose_settings(episodes, metadata, config)
    episode_directories = [
        staging / compute_cache_key([], _FORMAT_VERSION, x.fingerprint, episode.name, settings)
        for episode, x in zip(episodes, metadata, strict=True)
    ]
    _prepare_directory(directory, assembled)
    if reused_count := sum(path.exists() for path in episode_directories):
        _log.info("Resuming: %d of the %d episodes are encoded.", reused_count, len(episodes))
    try:
        with attribute_write_errors(directory):
            jobs = map(EncodingJob, episodes, metadata, episode_directories)
            pending_jobs = [job for job in jobs if not job.directory.exists()]
            parallel_map(partial(encode_episode, settings), pending_jobs, "exporting", 2)
            DatasetWriter(assembled, episode_directories, settings).write_dataset()
    except BaseException:
        for path in (assembled, *staging.glob("*.partial")):
            shutil.rmtree(path, ignore_errors=True)
        if not any(staging.iterdir()):
            staging.rmdir()
        raise
    for episode, path in zip(episodes, episode_directories, strict=True):
        header = sidecar.read_header(path)
        for text in (*header.warnings, *(f"It is partial: {x}." for x in header.defects)):
            _log.warning("%s: %s", episode.location, text)
    # Without meta/, neither LeRobot nor this package takes the directory for a data set.
    for path in sorted(assembled.iterdir(), key=lambda path: path.name == "meta"):
        path.rename(directory / path.name)
    shutil.rmtree(staging)


def _prepare_directory(directory: Path, assembled: Path) -> None:
    """Removes the assembled files of an interrupted export, but not its encoded episodes."""
    if (assembled / INFO_PATH).exists():  # it was interrupted between the final renames
        for name in ("data", "videos", "perception"):
            if (directory / name).exists() and not (assembled / name).exists():
                (directory / name).rename(assembled / name)
    names = (path.name for path in directory.glob("[!.]*"))
    if any(name != "lost+found" for name in names):
        raise PerceptionError(f"{directory} is not empty. Choose another --out.")
    shutil.rmtree(assembled, ignore_errors=True)
    assembled.parent.mkdir(parents=True, exist_ok=True)


def _choose_settings(
    episodes: Sequence[EpisodeSource], metadata: Sequence[EpisodeMetadata], config: ExportConfig
) -> EncodingSettings:
    """Probes the episode with the highest estimated frame rate."""
    names = metadata[0].camera_names
    for episode, other in zip(episodes, metadata, strict=True):
        if other.camera_names != names:
            raise PerceptionError(
                f"{episode.location} has the cameras {', '.join(other.camera_names)}, but "
                f"{episodes[0].location} has {', '.join(names)}. All episodes of a data set need "
                "the same cameras. Export them separately, or select the cameras with --rig."
            )
    rates = [x.duration and x.frame_count / x.duration for x in metadata]
    fastest = episodes[rates.index(max(rates))]
    stamps_ns, sizes = [], []
    for observation in islice(fastest.open_reader().observations, _PROBED_OBSERVATIONS):
        stamps_ns.append(observation.stamp_ns)
        sizes = [(frame.color.shape[1], frame.color.shape[0]) for frame in observation.frames]
    if not stamps_ns:
        raise PerceptionError(f"{fastest.location} has no observations.")
    names = names or tuple(f"camera_{index}" for index in range(len(sizes)))
    return EncodingSettings(
        fps=config.fps or _estimate_frame_rate(stamps_ns),
        skips_frames=config.fps is not None,
        image_sizes={name: config.size or size for name, size in zip(names, sizes, strict=True)},
        resizes_images=config.size is not None,
        crf=config.crf,
        instruction=config.instruction,
    )


def _estimate_frame_rate(stamps_ns: list[int]) -> int:
    """The mean over the intervals without a dropped frame, which averages out jitter."""
    periods = np.diff(stamps_ns) / SECOND
    if not len(periods := periods[periods > 0]):
        return 1
    return max(round(1 / periods[periods < 1.5 * np.median(periods)].mean()), 1)
