"""The interface of a gamepad, a SpaceMouse or a keyboard."""

from enum import Enum
from typing import Protocol

from perception.geometry import Array


class Command(Enum):
    """What a button or a key requests. A joy mapping names its buttons by these values."""

    START = "start"
    KEEP = "keep"
    DISCARD = "discard"
    HOME = "home"
    TOGGLE_GRIPPER = "gripper"
    OPEN_GRIPPER = "open"
    CLOSE_GRIPPER = "close"
    QUIT = "quit"


class InputDevice(Protocol):
    def read_deflection(self, now_ns: int) -> Array | None:
        """Returns None unless the dead-man control is held.

        Otherwise [6], from -1 to 1: along and then about the base's x, y and z axes.
        """
