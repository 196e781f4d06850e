"""Colour and depth messages, matched by stamp."""

from collections import deque
from typing import Any, NamedTuple

from perception.ros_io.messages import get_stamp_ns

_QUEUE_SIZE = 30  # images buffered while waiting for a match


class ImagePair(NamedTuple):
    stamp_ns: int
    color: Any
    depth: Any | None


class ApproximateTimeSynchronizer:
    def __init__(self, has_depth: bool, max_skew_ns: int) -> None:
        self._has_depth = has_depth
        self._max_skew_ns = max_skew_ns
        self._colors: deque[Any] = deque()
        self._depths: deque[Any] = deque()
        self.unpaired_count = 0  # images dropped without a match
        self.skew_ns = 0  # the largest within a pair

    def add_image(self, message: Any, is_depth: bool) -> ImagePair | None:
        if not self._has_depth:
            return ImagePair(get_stamp_ns(message), message, None)
        queue = self._depths if is_depth else self._colors
        queue.append(message)
        if len(queue) > _QUEUE_SIZE:
            queue.popleft()
            self.unpaired_count += 1
        while self._colors and self._depths:
            skew = get_stamp_ns(self._colors[0]) - get_stamp_ns(self._depths[0])
            if abs(skew) <= self._max_skew_ns:
                self.skew_ns = max(self.skew_ns, abs(skew))
                color = self._colors.popleft()
                return ImagePair(get_stamp_ns(color), color, self._depths.popleft())
            (self._depths if skew > 0 else self._colors).popleft()
            self.unpaired_count += 1
        return None

    def clear(self) -> None:
        self.unpaired_count += len(self._colors) + len(self._depths)
        self._colors.clear()
        self._depths.clear()
