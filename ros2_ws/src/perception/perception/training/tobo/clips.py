"""On-disk cache of videos as short, downscaled clips, from which frame pairs are sampled."""

import io
import logging
import os
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from perception.datasets.video_sources import VideoSource
from perception.errors import InputError
from perception.geometry import Array
from perception.types import SECOND
from perception.utils.cache import ensure_cache_entry
from perception.utils.files import compute_cache_key, get_cache_directory
from perception.utils.parallel import parallel_map
from perception.utils.timing import RateLimiter

_log = logging.getLogger(__name__)

_MIN_PAIR_GAP, MAX_PAIR_GAP = 4 / 30, 96 / 30  # seconds: the paper's frame gaps at 30 Hz
_MAX_CLIP_DURATION = 20.0  # seconds


class Clip(NamedTuple):
    source: VideoSource
    path: Path  # file with all images of `source`
    size: tuple[int, int]  # width and height
    start_index: int  # of this clip's first image in that file
    times: Array

    def read_image(self, index: int) -> Array:
        width, height = self.size
        with self.path.open("rb", buffering=0) as file:
            data = os.pread(
                file.fileno(),
                byte_count := width * height * 3,
                (self.start_index + index) * byte_count,
            )
        return np.frombuffer(data, np.uint8).reshape(height, width, 3)


def load_clips(sources: list[VideoSource], size: tuple[int, int]) -> list[Clip]:
    clips_per_source = parallel_map(
        partial(_load_source_clips, size, get_cache_directory("clips")),
        sources,
        "decoding",
        min_jobs_per_worker=20,
    )
    return [clip for clips in clips_per_source for clip in clips]


def sample_pairs(clips: list[Clip], rng: np.random.Generator) -> Array:
    """Returns [clips, 2, H, W, 3]: a random image and a later one from each clip."""
    pairs = []
    for clip in clips:
        first_index = int(rng.integers(len(clip.times) - 1))
        end = np.searchsorted(clip.times, clip.times[first_index] + MAX_PAIR_GAP, "right")
        pairs.append(
            [clip.read_image(first_index), clip.read_image(int(rng.integers(first_index + 1, end)))]
        )
    return np.array(pairs)


def _load_source_clips(
    size: tuple[int, int], cache_directory: Path, source: VideoSource
) -> list[Clip]:
    path = cache_directory / compute_cache_key(source.list_files(), source.topic, size)
    index_path = path.with_suffix(".npy")
    ensure_cache_entry(
        [index_path, path],
        lambda new_index_path, images_path: _write_cache_entry(
            source, size, new_index_path, images_path
        ),
    )
    times = np.load(index_path)
    gaps = np.diff(times)
    split_indices = 1 + np.flatnonzero(
        (gaps <= 0) | (gaps >= MAX_PAIR_GAP) | (np.diff(times // _MAX_CLIP_DURATION) != 0)
    )
    spans = pairwise([0, *split_indices.tolist(), len(times)])
    return [Clip(source, path, size, a, times[a:b]) for a, b in spans if b - a > 1]


def _write_cache_entry(
    source: VideoSource, size: tuple[int, int], index_path: Path, images_path: Path
) -> None:
    # Through memory, since `np.save` to a file reports a full disk without an errno.
    np.save(buffer := io.BytesIO(), _decode_to_file(source, size, images_path))
    index_path.write_bytes(buffer.getvalue())


def _decode_to_file(source: VideoSource, size: tuple[int, int], path: Path) -> Array:
    """Returns the time of each written image, in seconds from the first."""
    rate_limiter, stamps, errors = RateLimiter(_MIN_PAIR_GAP), [], []
    with path.open("wb") as file:
        for stamp_ns, decode in source:
            if rate_limiter.is_due(stamp_ns):
                try:
                    file.write(cv2.resize(decode(), size, interpolation=cv2.INTER_AREA).tobytes())
                    stamps.append(stamp_ns)
                except InputError as error:
                    errors.append(str(error))
    if errors:
        _log.warning("Skipped %d images of %s: %s", len(errors), source.path, errors[0])
    return np.asarray((np.array(stamps) - (stamps[:1] or 0)) / SECOND)
