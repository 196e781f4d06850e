"""The boxes around the fingers and the rig's tool shapes, in the hand's frame."""

import numpy as np

from perception.config.rig import ToolConfig
from perception.geometry import Array
from perception.robots.gripper_model import GripperModel


def get_tool_boxes(gripper: GripperModel, tool: ToolConfig) -> dict[str, Array]:
    """By name, [2, 3]: the lower and upper corner of each tool shape."""
    tcp = (0, 0, gripper.tcp_offset)
    return {name: np.add((box.min, box.max), tcp) for name, box in tool.shapes.items()}


def get_end_effector_boxes(gripper: GripperModel, tool: ToolConfig) -> Array:
    """[B, 2, 3]: the open fingers' box, then the tool's boxes."""
    return np.array([gripper.finger_box, *get_tool_boxes(gripper, tool).values()])


def compute_box_offsets(boxes: Array, points: Array) -> Array:
    """[N, 3] from the nearest of the `boxes` to each of the `points`; zero inside a box."""
    offsets = points - points.clip(boxes[:, :1], boxes[:, 1:])
    if len(boxes) == 1:
        return np.asarray(offsets[0])
    return np.asarray(offsets[(offsets**2).sum(2).argmin(0), np.arange(len(points))])


def compute_box_distances(boxes: Array, points: Array) -> Array:
    offsets = compute_box_offsets(boxes, points)
    return np.asarray(np.sqrt(np.einsum("ni,ni->n", offsets, offsets)))
