"""MPEG-4 output that reports a failed write."""

import errno
from pathlib import Path
from typing import Self

import cv2

from perception.geometry import Array


class VideoWriter:
    """A context manager. The first frame creates the file and sets the video's size."""

    def __init__(self, path: Path, frame_rate: float) -> None:
        self._path, self._frame_rate = path, frame_rate
        self._writer: cv2.VideoWriter | None = None
        self._frame_count = 0

    def write_frame(self, bgr_image: Array) -> None:
        if self._writer is None:
            codec, (height, width) = cv2.VideoWriter.fourcc(*"mp4v"), bgr_image.shape[:2]
            size = width, height
            self._writer = cv2.VideoWriter(str(self._path), codec, self._frame_rate, size)
        self._writer.write(bgr_image)
        self._frame_count += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if self._writer is not None:
            self._writer.release()
            if error is None:
                self._check_frame_count()

    def _check_frame_count(self) -> None:
        """OpenCV's writer reports no errors. A video whose write failed lacks its index."""
        path = str(self._path)
        if cv2.VideoCapture(path).get(cv2.CAP_PROP_FRAME_COUNT) < self._frame_count:
            raise OSError(errno.EIO, "The video is incomplete; the disk may be full", path)
