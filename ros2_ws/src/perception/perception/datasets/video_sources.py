"""One camera's colour images, from a video file or a bag. Nothing else need have been recorded."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2

from perception.datasets.camera_discovery import find_color_topics
from perception.datasets.recording import find_bags
from perception.errors import InputError, PerceptionError
from perception.geometry import Array
from perception.ros_io.bags.reader import Bag, list_storage_files, make_natural_sort_key
from perception.ros_io.images import check_size, decode_color
from perception.ros_io.messages import get_stamp_ns
from perception.types import SECOND

_log = logging.getLogger(__name__)

_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm")

LazyFrame = tuple[int, Callable[[], Array]]
"""A stamp and a function that decodes its RGB image, valid until the next frame is read."""


@dataclass(frozen=True)
class VideoSource:
    path: Path
    topic: str | None = None  # None for a video

    def list_files(self) -> list[Path]:
        return Bag(self.path).files if self.topic else [self.path]

    def __iter__(self) -> Iterator[LazyFrame]:
        return self._read_bag(self.topic) if self.topic else self._read_video()

    def _read_bag(self, topic: str) -> Iterator[LazyFrame]:
        bag = Bag(self.path)
        for message in bag.read_messages([topic]):
            image = message.decode()
            yield get_stamp_ns(image) or message.received_ns, partial(decode_color, image)
        if bag.defects:
            _log.warning("%s is partial: %s.", self.path, "; ".join(sorted(bag.defects)))

    def _read_video(self) -> Iterator[LazyFrame]:
        video = cv2.VideoCapture(str(self.path.absolute()), cv2.CAP_FFMPEG)
        count = 0

        def decode_frame() -> Array:
            if (image := video.retrieve()[1]) is None:
                raise InputError(f"A frame of {self.path} is damaged.")
            return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)

        if video.isOpened():
            check_size(
                *(int(video.get(x)) for x in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT))
            )
        while video.grab():
            count += 1
            yield round(video.get(cv2.CAP_PROP_POS_MSEC) * SECOND / 1000), decode_frame
        if not count:
            raise PerceptionError(f"{self.path} is missing or damaged, or OpenCV lacks its codec.")
        if count < 0.9 * (
            expected_count := video.get(cv2.CAP_PROP_FRAME_COUNT)
        ):  # it is an estimate
            _log.warning(
                "%s is partial: it ends after %d of %d frames.", self.path, count, expected_count
            )


def find_video_sources(paths: list[Path], topic: str | None = None) -> list[VideoSource]:
    """Each path is a video, a bag, or a directory of those. Each colour topic is a source."""
    sources: list[VideoSource] = []
    for path in paths:
        files = sorted(path.rglob("[!.]*"), key=make_natural_sort_key) if path.is_dir() else [path]
        videos = [file for file in files if file.suffix.lower() in _VIDEO_SUFFIXES]
        sources += map(VideoSource, videos)
        for bag in map(Bag, (x for x in find_bags([path]) if not videos or list_storage_files(x))):
            colors = find_color_topics(bag)
            selected_topics = [name for name in colors if topic in (None, name, name.lstrip("/"))]
            if not selected_topics:
                missing = f"colour images on {topic}" if topic else "colour images"
                raise PerceptionError(f"{bag.path} lacks {missing}. {bag.describe_contents()}")
            sources += [VideoSource(bag.path, name) for name in selected_topics]
    return list(dict.fromkeys(sources))
