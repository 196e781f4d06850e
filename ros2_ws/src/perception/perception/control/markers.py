"""RViz markers for the workspace, the keep-out boxes and the nearest obstacle."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np

from perception.config.rig import Box, Rig
from perception.control.collision import NearestObstacle
from perception.geometry import Array, make_pose
from perception.ros_io.messages import COMPRESSED_IMAGE, build_message, make_header
from perception.ros_io.transforms import make_pose_message

MARKER_ARRAY = "visualization_msgs/msg/MarkerArray"

_CUBE, _SPHERE, _LINE_LIST, _TEXT = 1, 2, 5, 9  # Marker.type
_ADD, _DELETE = 0, 2  # Marker.action
_LIFETIME = 2  # seconds, so that the markers of a supervisor that has ended disappear
_LINE_WIDTH, _POINT_DIAMETER, _TEXT_HEIGHT = 0.003, 0.02, 0.03  # m
_GREEN, _RED, _ORANGE = (0.2, 0.8, 0.3, 1.0), (0.9, 0.2, 0.2, 0.4), (1.0, 0.6, 0.0, 1.0)


class SafetyMarkerBuilder:
    def __init__(self, rig: Rig) -> None:
        self._build_marker = partial(build_marker, rig.base_frame)
        edges = _compute_box_edges(rig.workspace)
        self._static_markers = [
            self._build_marker("workspace", 0, _LINE_LIST, _GREEN, _LINE_WIDTH, points=edges)
        ]
        for index, box in enumerate(rig.keep_out.values()):
            size, centre = np.subtract(box.max, box.min), np.add(box.min, box.max) / 2
            self._static_markers.append(
                self._build_marker("keep_out", index, _CUBE, _RED, size, centre)
            )

    def build_markers(self, obstacle: NearestObstacle | None) -> Any:
        point, arm_point, distance = obstacle or NearestObstacle(np.zeros(3), np.zeros(3), 0.0)
        name, line = "nearest_obstacle", np.array([point, arm_point])
        label_position = point + (0, 0, _TEXT_HEIGHT)
        markers = [
            self._build_marker(name, 0, _SPHERE, _ORANGE, _POINT_DIAMETER, point),
            self._build_marker(name, 1, _LINE_LIST, _ORANGE, _LINE_WIDTH, points=line),
            self._build_marker(name, 2, _TEXT, _ORANGE, _TEXT_HEIGHT, label_position),
        ]
        markers[2].text = f"{1000 * distance:.0f} mm"
        for marker in markers:
            marker.action = _ADD if obstacle else _DELETE
        return build_message(MARKER_ARRAY, self._static_markers + markers)


def build_marker(
    base_frame: str,
    namespace: str,
    index: int,
    marker_type: int,
    color: tuple[float, ...],
    scale: float | Array,
    position: Array | None = None,
    points: Array | None = None,
) -> Any:
    """It has stamp 0, which RViz displays with the latest transform."""
    header = make_header(0, base_frame)
    pose = make_pose(np.zeros(3) if position is None else position)
    no_bytes = np.empty(0, np.uint8)
    return build_message(
        "visualization_msgs/msg/Marker",
        header=header,
        ns=namespace,
        id=index,
        type=marker_type,
        action=_ADD,
        pose=make_pose_message(header, pose).pose,
        scale=build_message("geometry_msgs/msg/Vector3", *np.broadcast_to(scale, 3).tolist()),
        color=build_message("std_msgs/msg/ColorRGBA", *color),
        lifetime=build_message("builtin_interfaces/msg/Duration", _LIFETIME, 0),
        frame_locked=False,
        points=[
            build_message("geometry_msgs/msg/Point", *point)
            for point in ([] if points is None else points.tolist())
        ],
        colors=[],
        texture_resource="",
        texture=build_message(COMPRESSED_IMAGE, make_header(0), "", no_bytes),
        uv_coordinates=[],
        text="",
        mesh_resource="",
        mesh_file=build_message("visualization_msgs/msg/MeshFile", "", no_bytes),
        mesh_use_embedded_materials=False,
    )


def _compute_box_edges(box: Box) -> Array:
    """[24, 3]: both ends of each edge."""
    corners = np.array(list(product(*zip(box.min, box.max, strict=True))))
    pairs = [(index, index | bit) for index in range(8) for bit in (1, 2, 4) if not index & bit]
    return np.asarray(corners[np.ravel(pairs)])
