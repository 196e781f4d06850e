"""A captioned video of an episode, which is encoded only if it is requested."""

import tempfile
import textwrap
from collections import deque
from pathlib import Path

import cv2
import numpy as np

from perception.evaluation.video_writer import VideoWriter
from perception.geometry import Array
from perception.policies.hold import Hold
from perception.types import SECOND, Observation

_MAX_FRAME_COUNT = 1200  # the newest are kept: 2 minutes at 10 Hz, and about 20 MB
_DOWNSCALE_FACTOR, _JPEG_QUALITY = 2, 85  # of the buffered frames
_FONT_SCALE, _CHARACTER_WIDTH, _LINE_HEIGHT, _MARGIN = 0.5, 9, 20, 6  # the last three in pixels
_MAX_CAPTION_LINES = 6


class EpisodeRecorder:
    """Buffers the first camera's frames as small JPEGs."""

    def __init__(self) -> None:
        # Each frame's stamp, the policy's hold, and the JPEG.
        self._frames: deque[tuple[int, Hold | None, Array]] = deque(maxlen=_MAX_FRAME_COUNT)
        self._start_ns = 0

    def add_frame(self, observation: Observation, hold: Hold | None) -> None:
        if not self._frames:
            self._start_ns = observation.stamp_ns
        scale, color = 1 / _DOWNSCALE_FACTOR, observation.frames[0].color
        image = cv2.resize(color, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        _, jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
        self._frames.append((observation.stamp_ns, hold, jpeg))

    def encode_video(self, caption: str) -> bytes | None:
        """Return an MP4 file's content, or None if there are no frames."""
        if not self._frames:
            return None
        duration = (self._frames[-1][0] - self._frames[0][0]) / SECOND
        frame_rate = (len(self._frames) - 1) / duration if duration > 0 else 1
        with tempfile.TemporaryDirectory() as directory:
            with VideoWriter(path := Path(directory, "episode.mp4"), frame_rate) as video:
                for stamp_ns, hold, jpeg in self._frames:
                    status = f"{(stamp_ns - self._start_ns) / SECOND:.1f} s"
                    status += f", holding: {hold}" if hold else ""
                    video.write_frame(_render_frame(jpeg, caption, status))
            return path.read_bytes()


def _render_frame(jpeg: Array, caption: str, status: str) -> Array:
    """Return the BGR image, with `caption` above it and one line of `status` below."""
    image = cv2.imdecode(jpeg, cv2.IMREAD_COLOR)
    assert image is not None
    image = cv2.resize(image, None, fx=_DOWNSCALE_FACTOR, fy=_DOWNSCALE_FACTOR)
    width = image.shape[1]
    header, footer = (
        _render_text(caption, width, _MAX_CAPTION_LINES),
        _render_text(status, width, 1),
    )
    return np.vstack([header, image, footer])


def _render_text(text: str, width: int, max_lines: int) -> Array:
    lines = textwrap.wrap(text, width // _CHARACTER_WIDTH, max_lines=max_lines, placeholder="...")
    image = np.zeros((len(lines) * _LINE_HEIGHT + _MARGIN, width, 3), np.uint8)
    font, white = cv2.FONT_HERSHEY_SIMPLEX, (255, 255, 255)
    for row, line in enumerate(lines, 1):
        origin = _MARGIN, row * _LINE_HEIGHT - 2
        cv2.putText(image, line, origin, font, _FONT_SCALE, white, lineType=cv2.LINE_AA)
    return image
