"""A terminal's keys as an input device."""

import re

import numpy as np

from perception.control.teleop.device import Command
from perception.geometry import Array
from perception.types import SECOND

# A terminal reports no key releases. A held key repeats at 10 Hz or more, after an initial delay.
_REPEAT_TIMEOUT_NS = 120 * SECOND // 1000
_DEFLECTION = 0.3

_KEY_PATTERN = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|O?.)|.", re.DOTALL)
_COMMAND_KEYS = {
    b"s": Command.START,
    b"k": Command.KEEP,
    b"d": Command.DISCARD,
    b"h": Command.HOME,
    b"o": Command.OPEN_GRIPPER,  # not a toggle, since a held key repeats
    b"c": Command.CLOSE_GRIPPER,
    b"q": Command.QUIT,
    b"\x04": Command.QUIT,
}
_UP, _DOWN, _RIGHT, _LEFT = (b"\x1b[" + letter for letter in (b"A", b"B", b"C", b"D"))
_PAGE_UP, _PAGE_DOWN = b"\x1b[5~", b"\x1b[6~"
_AXIS_KEYS = (  # for each axis, the positive direction and then the negative
    (_UP, _DOWN),
    (_LEFT, _RIGHT),
    (_PAGE_UP, _PAGE_DOWN),
    (b"1", b"2"),
    (b"3", b"4"),
    (b"5", b"6"),
)
_JOG_DEFLECTIONS = {
    key: sign * _DEFLECTION * direction
    for keys, direction in zip(_AXIS_KEYS, np.eye(6), strict=True)
    for key, sign in zip(keys, (1, -1), strict=True)
}

DEAD_MAN_KEYS: dict[bytes, Array] = dict.fromkeys((b" ", b"o", b"c"), np.zeros(6))
JOG_KEYS = DEAD_MAN_KEYS | _JOG_DEFLECTIONS


def split_keys(data: bytes) -> list[bytes]:
    """Each key is a lower-case character or a whole escape sequence."""
    keys = _KEY_PATTERN.findall(data)
    # In a terminal's application mode, an arrow key's sequence has O instead of [.
    return [key.replace(b"\x1bO", b"\x1b[") if len(key) > 1 else key.lower() for key in keys]


class KeyboardDevice:
    """Each key in `deflections` is its own dead-man control, for as long as it repeats."""

    def __init__(self, deflections: dict[bytes, Array]) -> None:
        self._deflections = deflections
        self._key, self._received_ns = b"", 0

    def add_input(self, data: bytes, now_ns: int) -> list[Command]:
        """`data` is what was read from the terminal. Empty `data` is the end of the input."""
        keys = split_keys(data or b"q")
        self._key, self._received_ns = keys[-1], now_ns
        return [_COMMAND_KEYS[key] for key in keys if key in _COMMAND_KEYS]

    def read_deflection(self, now_ns: int) -> Array | None:
        is_held = 0 <= now_ns - self._received_ns <= _REPEAT_TIMEOUT_NS
        return self._deflections.get(self._key) if is_held else None
