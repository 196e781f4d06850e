"""The features of an exported data set."""

from typing import Any

from perception.datasets.lerobot.state_vector import STATE_NAMES

STATE_KEY, JOINTS_KEY, ACTION_KEY = "observation.state", "observation.joint_positions", "action"
INTERVENTION_KEY = "intervention"  # LeRobot's name for a row under an operator's correction

# Each column of the table: its dtype, and the names of a vector's elements.
_COLUMNS: dict[str, tuple[str, tuple[str, ...]]] = {
    STATE_KEY: ("float32", STATE_NAMES),
    JOINTS_KEY: ("float32", tuple(f"joint_{number}.pos" for number in range(1, 8))),
    ACTION_KEY: ("float32", STATE_NAMES),
    INTERVENTION_KEY: ("bool", ()),
    "timestamp": ("float32", ()),
    **dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), ("int64", ())),
}


def get_image_key(camera_name: str) -> str:
    return f"observation.images.{camera_name.replace('/', '_')}"


def describe_column(key: str) -> dict[str, Any]:
    dtype, names = _COLUMNS[key]
    return {"dtype": dtype, "shape": [len(names) or 1], "names": list(names) or None}


def describe_video(size: tuple[int, int], fps: int, pixel_format: str) -> dict[str, Any]:
    width, height = size
    info = {"height": height, "width": width, "codec": "h264", "pix_fmt": pixel_format}
    info |= {"is_depth_map": False, "fps": fps, "channels": 3}
    return {
        "dtype": "video",
        "shape": [height, width, 3],
        "names": ["height", "width", "channels"],
        "info": {f"video.{name}": value for name, value in info.items()} | {"has_audio": False},
    }
