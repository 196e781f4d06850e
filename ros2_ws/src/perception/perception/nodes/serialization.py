"""A stage's output as one standard message, for when the next stage is in another process."""

from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import torch
from safetensors.numpy import load, save

from perception.geometry import Array
from perception.ros_io.messages import build_message

BYTES = "std_msgs/msg/UInt8MultiArray"


def to_message(item: Any) -> Any:
    """The payload is a safetensors file, with a key for each path through the item's fields."""
    arrays: dict[str, Array] = {}
    _flatten_value(item, type(item), "", arrays)
    layout = build_message("std_msgs/msg/MultiArrayLayout", [], 0)
    return build_message(BYTES, layout, np.frombuffer(save(arrays), np.uint8))


def from_message(message: Any, value_type: type, device: torch.device) -> Any:
    return _unflatten_value(value_type, "", load(message.data.tobytes()), device)


def _flatten_value(value: Any, value_type: Any, path: str, arrays: dict[str, Array]) -> None:
    if isinstance(value_type, type) and is_dataclass(value_type):
        # Only the declared type's fields, so that a view's colour image is not serialised.
        for name, field_type in _get_field_types(value_type).items():
            _flatten_value(getattr(value, name), field_type, f"{path}.{name}", arrays)
    elif get_origin(value_type) is tuple:
        arrays[path] = np.array(len(value))
        for index, part in enumerate(value):
            _flatten_value(part, get_args(value_type)[0], f"{path}.{index}", arrays)
    elif value is not None:
        arrays[path] = np.asarray(value.cpu() if value_type is torch.Tensor else value, order="C")


def _unflatten_value(
    value_type: Any, path: str, arrays: dict[str, Array], device: torch.device
) -> Any:
    if isinstance(value_type, type) and is_dataclass(value_type):
        return value_type(
            *(
                _unflatten_value(k, f"{path}.{n}", arrays, device)
                for n, k in _get_field_types(value_type).items()
            )
        )
    if get_origin(value_type) is tuple:
        parts = range(int(arrays[path]))
        return tuple(
            _unflatten_value(get_args(value_type)[0], f"{path}.{i}", arrays, device) for i in parts
        )
    if value_type is torch.Tensor:
        return torch.from_numpy(arrays[path]).to(device)
    return value_type(arrays[path]) if value_type in (int, float, bool) else arrays.get(path)


@cache
def _get_field_types(value_type: Any) -> dict[str, Any]:
    hints = get_type_hints(value_type)
    return {field.name: hints[field.name] for field in fields(value_type)}
