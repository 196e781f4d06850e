"""The naming convention of franka_description's joints and frames: a prefix, then the name."""

import re

from perception.robots.robot_model import WRIST_LINKS

# A robot type of franka_description, as one word of a joint's or frame's name.
_MODEL = re.compile(r"(?<![^_/])(f[rp]\d+(?:v\d+(?:_\d+)?)?|panda|fer)[_/]")
_MODEL_NAMES = {"fr3v2": "fr3", "fr3v2_1": "fr3", "fer": "panda"}


def parse_robot_model(joint: str, default: str = "robot of unknown model") -> str:
    """The model in a joint's or frame's name. One such as `fp3` has no `RobotModel`."""
    models: list[str] = _MODEL.findall(joint)
    return _MODEL_NAMES.get(models[-1], models[-1]) if models else default


def get_name_prefix(base_frame: str) -> str:
    """The prefix of the arm's joints and links: `left_fr3_` for `left_fr3_link0`."""
    return re.sub(r"(link0|base)$", "", base_frame.lstrip("/"))


def rank_prefix(prefix: str, expected: str) -> int | None:
    """How well a prefix of joints or links matches an arm's. 0 is best; None is another arm.

    1 differs only in the model or a TF namespace. 2 has a qualifier such as `left_` on one side.
    """
    if prefix == expected:
        return 0
    first, second = (_MODEL.sub("", name).replace("/", "_") for name in (prefix, expected))
    if (
        first == second
        or prefix == expected.rpartition("/")[2]
        or expected == prefix.rpartition("/")[2]
    ):
        return 1
    return None if first and second else 2


def find_wrist_link(frame: str, base_frame: str | None = None) -> str | None:
    """The `WRIST_LINKS` entry of a frame such as `fr3_hand`, or None.

    Args:
        base_frame: If given, a frame of another arm or device gives None.
    """
    match = re.fullmatch(f"/?(.*[_/]|)({'|'.join(WRIST_LINKS)})", frame)
    if match is None or base_frame is None:
        return match and match[2]
    rank = rank_prefix(match[1], get_name_prefix(base_frame))
    return match[2] if rank == 0 or (rank and _MODEL.search(match[1])) else None
