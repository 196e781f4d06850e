"""Detects a camera that republishes one image with new stamps."""

import numpy as np

from perception.types import SECOND, Frame

_MIN_FROZEN_NS, _MIN_JOINT_MOTION = SECOND // 12, 0.002  # ns, rad; drivers may repeat a frame


class FrozenFrameMonitor:
    """Sensor noise makes consecutive frames differ. A noise-free camera may repeat a frame, but
    only while the arm is stationary."""

    def __init__(self) -> None:
        self._first_frame: Frame | None = None  # the first with the current pixels
        self.fault: str | None = None

    def add_frame(self, frame: Frame) -> None:
        first = self._first_frame
        if first is None or not np.array_equal(first.color[::14], frame.color[::14]):
            self._first_frame, self.fault = frame, None
        elif first.joints is not None and frame.joints is not None:
            has_moved = np.abs(frame.joints - first.joints).max() > _MIN_JOINT_MOTION
            if has_moved and frame.stamp_ns - first.stamp_ns > _MIN_FROZEN_NS:
                self.fault = "its image does not change while the arm moves; restart its driver"
