"""A goal image as four standard messages that share one stamp."""

import numpy as np

from perception.errors import InputError
from perception.ros_io import camera_info
from perception.ros_io.images import decode_color, decode_depth
from perception.ros_io.messages import CAMERA_INFO, IMAGE, POSE, Message, get_stamp_ns
from perception.ros_io.transforms import read_pose
from perception.types import Frame

GOAL_TOPIC_PREFIX = "perception/goal/"
GOAL_TOPIC_TYPES = {"color": IMAGE, "depth": IMAGE, "camera_info": CAMERA_INFO, "pose": POSE}


class GoalImageAssembler:
    def __init__(self, base_frame: str) -> None:
        self._base_frame = base_frame
        self._parts: dict[str, Message] = {}
        self._last_contents: list[bytes] = []

    def add_message(self, message: Message) -> Frame | None:
        """Return the goal image if `message` completes one. Raises InputError if it is invalid."""
        self._parts[message.topic.rpartition("/")[2]] = message
        if len(self._parts) < len(GOAL_TOPIC_TYPES):
            return None
        color, depth, info, pose = parts = [self._parts[name].decode() for name in GOAL_TOPIC_TYPES]
        if len(set(map(get_stamp_ns, parts))) > 1:
            return None
        contents, self._parts = [self._parts[name].data for name in GOAL_TOPIC_TYPES], {}
        if contents == self._last_contents:  # a latched or repeated goal
            return None
        self._last_contents = contents
        if pose.header.frame_id != self._base_frame:
            raise InputError(f"its pose is in {pose.header.frame_id!r}, not {self._base_frame!r}")
        try:
            camera_pose = read_pose(pose)
        except ValueError as error:
            raise InputError(f"its pose is invalid: {error}") from error
        color_pixels, depth_pixels = decode_color(color), decode_depth(depth)
        intrinsics = camera_info.from_message(info, False)
        if (
            not color_pixels.shape[:2]
            == depth_pixels.shape
            == (intrinsics.height, intrinsics.width)
        ):
            raise InputError("its colour, depth and CameraInfo differ in size")
        scale = 0.001 if depth_pixels.dtype == np.uint16 else 1.0
        return Frame(
            depth_pixels, scale, intrinsics, camera_pose, color_pixels, get_stamp_ns(color)
        )
