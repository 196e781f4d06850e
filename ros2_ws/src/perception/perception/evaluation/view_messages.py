"""The live view's messages."""

from typing import Any

import cv2
import numpy as np

from perception.control.markers import MARKER_ARRAY, build_marker
from perception.errors import InputError
from perception.evaluation.overlay import PLAN_COLOR, draw_caption, draw_heatmap, draw_plan
from perception.geometry import Array, transform_points
from perception.ros_io.messages import IMAGE, build_message, make_header
from perception.ros_io.point_clouds import build_point_cloud, read_point_cloud
from perception.sensors.depth_geometry import subsample_depth, unproject_depth
from perception.types import Observation

_IMAGE_HEIGHT = 480  # pixels
_POINT_COLUMNS = 160  # points across each camera's image
_POINT_FIELDS = {"x": 1, "y": 1, "z": 1, "rgb": 1}
_LINE_STRIP, _SPHERE_LIST = 4, 7  # Marker.type
_LINE_WIDTH, _STEP_DIAMETER = 0.004, 0.01  # m


def build_heatmap_message(stamp_ns: int, heatmaps: Array) -> Any:
    """[V, H, W] as one 32FC1 image, with the cameras side by side."""
    return _build_image(stamp_ns, "", np.hstack(list(heatmaps), dtype=np.float32), "32FC1")


def read_heatmaps(message: Any, camera_count: int) -> Array:
    """The inverse of `build_heatmap_message`. Raises InputError for any other layout."""
    height, width = message.height, message.width
    is_packed = message.encoding == "32FC1" and 0 < len(message.data) == 4 * height * width
    if not is_packed or width % camera_count:
        raise InputError(f"the heatmap is not a 32FC1 image of {camera_count} views side by side")
    return np.asarray(
        message.data.view(np.float32).reshape(height, camera_count, -1).swapaxes(0, 1)
    )


def build_view_image(
    observation: Observation, base_frame: str, heatmaps: Array | None, plan: Array, caption: str
) -> Any:
    """The cameras side by side. `plan` is [P, 3] positions."""
    images = []
    for index, frame in enumerate(observation.frames):
        height, width = frame.color.shape[:2]
        image = cv2.resize(frame.color, (round(width * _IMAGE_HEIGHT / height), _IMAGE_HEIGHT))
        images.append(image if heatmaps is None else draw_heatmap(image, heatmaps[index]))
        draw_plan(images[-1], frame, plan)
    draw_caption(image := np.hstack(images), caption)
    return _build_image(observation.stamp_ns, base_frame, image, "rgb8")


def build_view_points(observation: Observation, base_frame: str) -> Any:
    """All cameras' coloured points, with PCL's packed `rgb` field."""
    rows = [np.empty((0, len(_POINT_FIELDS)), np.float32)]
    for frame in observation.frames:
        if frame.depth is not None:
            stride = max(frame.intrinsics.width // _POINT_COLUMNS, 1)
            points = unproject_depth(frame, stride)
            is_valid = np.isfinite(subsample_depth(frame, stride))
            colors = np.zeros((len(points), 4), np.uint8)
            colors[:, 2::-1] = frame.color[::stride, ::stride][is_valid]
            positions = transform_points(frame.pose, points).astype(np.float32)
            rows.append(np.hstack([positions, colors.view(np.float32)]))
    header = make_header(observation.stamp_ns, base_frame)
    return build_point_cloud(header, _POINT_FIELDS, np.concatenate(rows))


def read_view_points(message: Any) -> tuple[Array, Array]:
    """[P, 3] positions and [P, 3] RGB colours."""
    rows = read_point_cloud(message, _POINT_FIELDS)
    return rows[:, :3], rows.view(np.uint8)[:, 14:11:-1]


def build_plan_markers(base_frame: str, plan: Array) -> Any:
    """An empty `plan` deletes the markers."""
    color = (*(channel / 255 for channel in PLAN_COLOR), 1.0)
    markers = [
        build_marker(base_frame, "plan", 0, _LINE_STRIP, color, _LINE_WIDTH, points=plan),
        build_marker(base_frame, "plan", 1, _SPHERE_LIST, color, _STEP_DIAMETER, points=plan[1:]),
    ]
    for marker in markers:
        marker.action = marker.ADD if len(plan) else marker.DELETE
    return build_message(MARKER_ARRAY, markers)


def _build_image(stamp_ns: int, frame_id: str, pixels: Array, encoding: str) -> Any:
    header, (height, width) = make_header(stamp_ns, frame_id), pixels.shape[:2]
    data = np.ascontiguousarray(pixels).ravel().view(np.uint8)
    return build_message(IMAGE, header, height, width, encoding, 0, len(data) // height, data)
