"""A scripted operator's gamepad inputs, from the simulator's state."""

from abc import ABC, abstractmethod

import numpy as np

from perception.config.rig import load_rig
from perception.control.teleop.cartesian_jog import get_max_speeds
from perception.control.teleop.joy import JOY, JOY_PRESETS
from perception.geometry import compute_rotation_vector
from perception.ros_io.messages import build_message, make_header, serialize_message

CAMERA_AZIMUTH = "30"  # degrees; one fixed camera, as in a lab
GAMEPAD = JOY_PRESETS["gamepad"]
TICK = 0.05  # seconds; joy's default `autorepeat_rate` is 20 Hz

_BUTTON_COUNT = 21
_RESPONSE_TIME = 0.3  # seconds in which the operator means to reach a target
_BUTTON_THRESHOLD = 0.6  # of a D-pad button's speed, from which it is pressed
_OPEN_WIDTH = 0.072  # m


class GamepadStation(ABC):
    """A subclass publishes the gamepad's state, and has the running `task`."""

    def __init__(self):
        self.axes, self.buttons = np.zeros(GAMEPAD.axis_count, "f4"), np.zeros(_BUTTON_COUNT, "i4")
        self._max_speeds = np.repeat(get_max_speeds(load_rig()), 3)

    @abstractmethod
    def wait(self, seconds=TICK):
        """Lets simulated time pass, while the gamepad repeats its state."""

    @abstractmethod
    def is_arm_enabled(self): ...

    def is_gripper_closed(self):
        return self.task.world.target_width < _OPEN_WIDTH

    def serialize_state(self):
        header = make_header(self.task.world.now_ns, "joy")
        return serialize_message(build_message(JOY, header, self.axes, self.buttons))

    def release_controls(self):
        self.axes[:], self.buttons[:] = 0, 0

    def tap_button(self, index):
        for value in (1, 0):
            self.buttons[index] = value
            self.wait()

    def press_dead_man(self):
        """Presses again while the arm stays disabled, as the recorder asks."""
        for _ in range(10):
            self.buttons[GAMEPAD.dead_man] = 1
            for _ in range(round(1 / TICK)):
                self.wait()
                if self.is_arm_enabled():
                    return
            self.release_controls()
            self.wait(1)
        raise TimeoutError("The arm stays disabled.")

    def deflect_towards(self, target):
        hand = self.task.world.hand_pose
        error = np.r_[(target - hand)[:3, 3], compute_rotation_vector(hand, target)]
        deflection = error / _RESPONSE_TIME / self._max_speeds
        for axis, value in zip(GAMEPAD.axes, deflection, strict=True):
            value /= axis.scale
            if axis.buttons:
                self.buttons[[*axis.buttons]] = value * np.array([1, -1]) > _BUTTON_THRESHOLD
            else:
                self.axes[axis.axis] = np.clip(value, -1, 1)

    def follow_expert(self, expert, is_finished):
        """Returns when `is_finished()`, or if the arm stops. The expert decides at 10 Hz."""
        self.press_dead_man()
        is_closed = self.is_gripper_closed()
        while not is_finished() and self.is_arm_enabled():
            chunk = expert.select_action()
            was_closed, is_closed = is_closed, chunk.widths[0] == 0
            for is_toggled in (is_closed != was_closed, False):
                self.buttons[GAMEPAD.gripper] = is_toggled
                self.deflect_towards(chunk.poses[-1])
                self.wait()
        self.release_controls()
