"""`sensor_msgs/Joy` devices, and the mapping of their axes and buttons."""

from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from perception.config.parsing import MAX_USER_FILE_BYTES, ConfigSection, read_yaml
from perception.config.rig import RosName
from perception.control.teleop.device import Command
from perception.errors import InputError, PerceptionError
from perception.geometry import Array
from perception.types import SECOND

JOY = "sensor_msgs/msg/Joy"

# Both drivers repeat their state at 20 Hz or more, so this tolerates one lost message.
_TIMEOUT_NS = 120 * SECOND // 1000
_DISCONNECT_TIMEOUT_NS = SECOND // 2  # after which the dead-man button must be pressed again
_MAX_CENTRED_DEFLECTION = 0.05

Index = Annotated[int, Field(ge=0)]


class AxisMapping(ConfigSection):
    """One degree of freedom, from an analogue axis or from two buttons."""

    axis: Index | None = None
    buttons: tuple[Index, Index] | None = None  # the positive direction, then the negative
    scale: float = Field(default=1, ge=-10, le=10)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.axis is None) == (self.buttons is None):
            raise ValueError("give either `axis` or `buttons`")
        return self

    def read_value(self, axes: Array, buttons: Array) -> float:
        if self.buttons:
            return self.scale * (int(buttons[self.buttons[0]]) - int(buttons[self.buttons[1]]))
        return self.scale * float(axes[self.axis])


class JoyMapping(ConfigSection):
    topic: RosName = "/joy"
    axis_count: Index | None = None  # if given, rejects messages from a driver with another layout
    dead_zone: float = Field(default=0, ge=0, lt=1)  # in addition to the driver's own
    x: AxisMapping | None = None
    y: AxisMapping | None = None
    z: AxisMapping | None = None
    roll: AxisMapping | None = None
    pitch: AxisMapping | None = None
    yaw: AxisMapping | None = None
    dead_man: Index
    gripper: Index | None = None
    start: Index | None = None
    keep: Index | None = None
    discard: Index | None = None
    home: Index | None = None

    @model_validator(mode="after")
    def _check_buttons(self) -> Self:
        indices = self.list_buttons()
        if duplicates := sorted({index for index in indices if indices.count(index) > 1}):
            raise ValueError(f"button {duplicates[0]} has more than one function")
        return self

    @property
    def axes(self) -> tuple[AxisMapping | None, ...]:
        return self.x, self.y, self.z, self.roll, self.pitch, self.yaw

    @property
    def command_buttons(self) -> dict[Command, int]:
        indices = {command: getattr(self, command.value, None) for command in Command}
        return {command: index for command, index in indices.items() if index is not None}

    def list_buttons(self) -> list[int]:
        motion = [index for axis in self.axes if axis for index in axis.buttons or ()]
        return [self.dead_man, *self.command_buttons.values(), *motion]


JOY_PRESETS = {
    # joy's game_controller_node: SDL's layout, in which left and up are positive.
    "gamepad": JoyMapping(
        axis_count=6,
        x=AxisMapping(axis=1),
        y=AxisMapping(axis=0),
        z=AxisMapping(axis=3),
        roll=AxisMapping(buttons=(13, 14), scale=0.25),
        pitch=AxisMapping(buttons=(12, 11), scale=0.25),
        yaw=AxisMapping(axis=2),
        dead_man=9,
        gripper=10,
        start=0,
        keep=2,
        discard=4,
        home=3,
    ),
    # spacenav_node: x is forward, y left and z up. It applies no dead zone to a moving cap.
    "spacemouse": JoyMapping(
        topic="/spacenav/joy",
        axis_count=6,
        dead_zone=0.05,
        x=AxisMapping(axis=0),
        y=AxisMapping(axis=1),
        z=AxisMapping(axis=2),
        roll=AxisMapping(axis=3),
        pitch=AxisMapping(axis=4),
        yaw=AxisMapping(axis=5),
        dead_man=0,
        gripper=1,
    ),
}


def load_joy_mapping(preset_or_path: str) -> JoyMapping:
    if preset_or_path in JOY_PRESETS:
        return JOY_PRESETS[preset_or_path]
    if not (path := Path(preset_or_path).expanduser()).is_file():
        raise PerceptionError(
            f"--joy {preset_or_path} is neither a file nor a preset ({', '.join(JOY_PRESETS)})."
        )
    return read_yaml(path, JoyMapping, MAX_USER_FILE_BYTES)


class JoyDevice:
    """Only a press counts: a button that is already down when the device appears is ignored,
    since a driver may report the state from before a disconnection. After one, the sticks have no
    effect until they are centred with the dead-man held, since a driver may report zeros first."""

    def __init__(self, mapping: JoyMapping) -> None:
        self._mapping = mapping
        self._deflection: Array | None = None
        self._buttons: Array | None = None  # of the last valid message
        self._received_ns, self._needs_centring = 0, False

    def add_message(self, joy: Any, now_ns: int) -> list[Command]:
        """Returns the commands of newly pressed buttons.

        Raises InputError, and releases the dead-man, if `joy` does not fit the mapping.
        """
        mapping, previous, was_held = self._mapping, self._buttons, self._deflection is not None
        if not self.is_connected(now_ns):
            previous, was_held, self._needs_centring = None, False, self._received_ns > 0
        self._deflection = self._buttons = None
        self._check_layout(joy)
        self._buttons, self._received_ns = joy.buttons != 0, now_ns
        buttons = self._buttons
        if previous is None or len(previous) != len(buttons):
            previous = buttons
        is_new_press = buttons & ~previous
        if buttons[mapping.dead_man] and (was_held or is_new_press[mapping.dead_man]):
            values = np.array([x.read_value(joy.axes, buttons) if x else 0.0 for x in mapping.axes])
            magnitudes = (np.abs(values) - mapping.dead_zone) / (1 - mapping.dead_zone)
            self._needs_centring &= bool(magnitudes.max() > _MAX_CENTRED_DEFLECTION)
            self._deflection = np.sign(values) * magnitudes.clip(0, 1) * (not self._needs_centring)
        return [command for command, i in mapping.command_buttons.items() if is_new_press[i]]

    def is_connected(self, now_ns: int) -> bool:
        age_ns = now_ns - self._received_ns
        return self._buttons is not None and 0 <= age_ns <= _DISCONNECT_TIMEOUT_NS

    def read_deflection(self, now_ns: int) -> Array | None:
        return self._deflection if 0 <= now_ns - self._received_ns <= _TIMEOUT_NS else None

    def _check_layout(self, joy: Any) -> None:
        mapping, axis_count, button_count = self._mapping, len(joy.axes), len(joy.buttons)
        used_axes = [x.axis for x in mapping.axes if x and x.axis is not None]
        min_axes, min_buttons = max(used_axes, default=-1) + 1, max(mapping.list_buttons()) + 1
        if (
            axis_count < min_axes
            or button_count < min_buttons
            or mapping.axis_count not in (None, axis_count)
        ):
            raise InputError(
                f"it has {axis_count} axes and {button_count} buttons, but the mapping needs "
                f"{mapping.axis_count or min_axes} axes and at least {min_buttons} buttons. For a "
                "gamepad, run joy's game_controller_node, or pass your own mapping as --joy FILE"
            )
        if not np.isfinite(joy.axes).all():
            raise InputError("an axis is NaN or infinite")
