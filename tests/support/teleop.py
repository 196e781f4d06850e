"""Messages of teleoperation devices."""

import numpy as np

from perception.control.teleop.joy import JOY, JOY_PRESETS
from perception.ros_io.messages import build_message, make_header

GAMEPAD = JOY_PRESETS["gamepad"]


def make_joy(*pressed, axes=(0, 0, 0, 0, 0, 0), button_count=21):
    buttons = np.isin(np.arange(button_count), pressed).astype("i4")
    return build_message(JOY, make_header(0), np.array(axes, "f4"), buttons)
