"""sensor_msgs/PointCloud2 messages whose fields are all float32."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from perception.errors import InputError
from perception.geometry import Array
from perception.ros_io.messages import build_message

POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
_FLOAT32 = 7  # in sensor_msgs/PointField


def build_point_cloud(header: Any, field_sizes: Mapping[str, int], rows: Array) -> Any:
    """`rows` is [N, C] float32, with the fields' columns in the order of `field_sizes`."""
    data = np.ascontiguousarray(rows, np.float32).ravel().view(np.uint8)
    fields, step = _build_fields(field_sizes), 4 * rows.shape[1]
    return build_message(
        POINT_CLOUD, header, 1, len(rows), fields, False, step, len(data), data, False
    )


def read_point_cloud(message: Any, field_sizes: Mapping[str, int]) -> Array:
    """The inverse of `build_point_cloud`. Raises InputError for any other layout."""
    column_count = sum(field_sizes.values())
    byte_count = 4 * column_count * message.width
    if message.fields != _build_fields(field_sizes) or len(message.data) != byte_count:
        raise InputError(f"its fields are not {', '.join(field_sizes)} as packed float32")
    return np.asarray(message.data.view(np.float32).reshape(-1, column_count))


def _build_fields(field_sizes: Mapping[str, int]) -> list[Any]:
    offsets = accumulate(field_sizes.values(), initial=0)
    return [
        build_message("sensor_msgs/msg/PointField", name, 4 * offset, _FLOAT32, size)
        for (name, size), offset in zip(field_sizes.items(), offsets, strict=False)
    ]
