"""Encodes and decodes the MP4 files of a LeRobot data set."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from perception.datasets.lerobot.dataset import VideoSegment, report_read_errors
from perception.errors import PerceptionError
from perception.geometry import Array
from perception.ros_io.images import check_size
from perception.utils.parallel import get_core_count

_KEYFRAME_INTERVAL = 2  # LeRobot's, whose training seeks to a random frame for each sample
_MAX_THREADS = 4
# FFmpeg's values for what OpenCV's conversions assume: BT.601 or unspecified, in limited range.
_BT601_COLORSPACES, _FULL_RANGE = (2, 5, 6), 2


class VideoEncoder:
    """H.264 in 4:2:0. A `crf` of 0 selects lossless RGB."""

    def __init__(self, path: Path, fps: int, size: tuple[int, int], crf: int) -> None:
        self._container = av.open(str(path.absolute()), "w", "mp4")
        options = {"preset": "ultrafast", "crf": str(crf), "g": str(_KEYFRAME_INTERVAL)}
        stream: Any = self._container.add_stream("libx264" if crf else "libx264rgb", fps, options)
        self._stream, context = stream, stream.codec_context
        context.width, context.height = size
        context.pix_fmt = self._pixel_format = select_pixel_format(size, crf) if crf else "rgb24"
        context.thread_count, context.thread_type = min(get_core_count(), _MAX_THREADS), "FRAME"

    def write_frame(self, rgb_image: Array) -> None:
        if self._pixel_format == "yuv420p":  # swscale is slower, and darkens by one level
            planes: Array = cv2.cvtColor(rgb_image, cv2.COLOR_RGB2YUV_I420)
            frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        else:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb_image), "rgb24")
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())


def select_pixel_format(size: tuple[int, int], crf: int) -> str:
    """The format that a decoder reports. 4:2:0 needs an even width and height."""
    if not crf:
        return "gbrp"
    return "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"


def decode_frames(segment: VideoSegment, times: Array, fps: float) -> Iterator[av.VideoFrame]:
    """The frame at each of `times`, which are increasing seconds from the segment's start."""
    path, tolerance = segment.path, 0.5 / fps
    with report_read_errors(path):
        try:
            with av.open(str(path.absolute()), format="mp4") as container:
                stream = container.streams.video[0]
                context = stream.codec_context
                check_size(context.width, context.height)
                context.thread_type = "AUTO"
                context.thread_count = min(get_core_count(), _MAX_THREADS)
                if (start_time := segment.start_time + times[0]) > 0:
                    container.seek(round(start_time * av.time_base))
                frames = container.decode(stream)
                for time in segment.start_time + times:
                    frame = next((x for x in frames if x.time > time - tolerance), None)
                    if frame is None or frame.time > time + tolerance:
                        raise PerceptionError(f"{path} has no frame at {time:.3f} s.")
                    yield frame
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from error


def convert_to_rgb(frame: av.VideoFrame) -> Array:
    if (
        frame.format.name == "yuv420p"
        and frame.colorspace in _BT601_COLORSPACES
        and frame.color_range != _FULL_RANGE
        and not (frame.width % 2 or frame.height % 2)
    ):
        return cv2.cvtColor(frame.to_ndarray(), cv2.COLOR_YUV2RGB_I420)
    return np.ascontiguousarray(frame.to_ndarray(format="rgb24"))
