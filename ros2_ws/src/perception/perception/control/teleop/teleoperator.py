"""Combines the operator's devices into action chunks, and decides who is in control."""

from collections.abc import Sequence

import numpy as np

from perception.config.rig import Rig
from perception.control.conversions import make_joint_chunk, make_neutral_widths
from perception.control.teleop.cartesian_jog import CHUNK_TIMES, CartesianJog
from perception.control.teleop.device import Command, InputDevice
from perception.control.teleop.leader import LeaderFollower
from perception.geometry import Array
from perception.types import SECOND, ActionChunk

GRIPPER_COMMANDS = (Command.TOGGLE_GRIPPER, Command.OPEN_GRIPPER, Command.CLOSE_GRIPPER)

_OPEN_FRACTION = 0.9  # of `max_width`, above which a toggle closes the gripper
# A shorter release may be a gap in a device's messages, or the delay before a key repeats.
_MIN_RELEASE_NS = 7 * SECOND // 10


class Teleoperator:
    """The operator has control, and the arm holds without the dead-man, until `hand_back`."""

    def __init__(
        self, rig: Rig, devices: Sequence[InputDevice], leader: LeaderFollower | None = None
    ) -> None:
        """With a `leader`, the `devices` provide only the dead-man control."""
        self._rig, self._devices, self._leader = rig, devices, leader
        self._jog, self._max_width = CartesianJog(rig), rig.robot_model.gripper.max_width
        self._q: Array | None = None
        self._measured_width = self._max_width
        self._target_width: float | None = None  # None leaves the gripper as it is
        self._last_held_ns: int | None = None
        self.is_arm_enabled = False
        self.has_control = True
        self.is_correcting = False  # whether the operator has moved the arm since `hand_back`
        self.is_new_press = False  # whether the last `step` saw a deliberate dead-man press
        self.refusal: str | None = None  # why the last `step` held despite the dead-man

    def add_arm_state(self, q: Array | None, width: float | None) -> None:
        self._q = self._q if q is None else q
        self._measured_width = self._measured_width if width is None else width

    def is_dead_man_held(self, now_ns: int) -> bool:
        return self._read_deflection(now_ns) is not None

    def apply_gripper_command(self, command: Command, now_ns: int) -> None:
        """Ignored unless the dead-man is held and the arm follows, so that none runs later."""
        if self.is_dead_man_held(now_ns) and self.is_arm_enabled and not self.refusal:
            width = self._measured_width if self._target_width is None else self._target_width
            is_open = width > _OPEN_FRACTION * self._max_width
            must_close = command == Command.CLOSE_GRIPPER
            must_close |= command == Command.TOGGLE_GRIPPER and is_open
            self._target_width = 0.0 if must_close else self._max_width

    def reset(self) -> None:
        """Take control for a new episode, and leave the gripper as it is."""
        self.has_control, self.is_correcting, self._target_width = True, False, None

    def hand_back(self) -> None:
        """Let the policy move, until the dead-man is pressed or the arm is disabled."""
        self.reset()
        self.has_control = False

    def step(self, now_ns: int) -> ActionChunk | None:
        """Call at about 30 Hz. Returns None while the policy has control."""
        deflection, self.refusal, self.is_new_press = self._read_deflection(now_ns), None, False
        if deflection is not None:
            last_ns, self._last_held_ns = self._last_held_ns, now_ns
            self.is_new_press = last_ns is None or now_ns - last_ns > _MIN_RELEASE_NS
        self.has_control |= deflection is not None
        if not self.is_arm_enabled:
            self.has_control, self._target_width = True, None
        if deflection is not None and self.is_arm_enabled and self._q is not None:
            self.refusal = self._leader.find_refusal(self._q, now_ns) if self._leader else None
            if not self.refusal:
                self.is_correcting = True
                if self._leader:
                    return self._follow_leader(self._leader, self._q, now_ns)
                return self._follow_deflection(deflection, self._q, now_ns)
        (self._leader or self._jog).reset()
        return ActionChunk.make_hold(now_ns) if self.has_control else None

    def _read_deflection(self, now_ns: int) -> Array | None:
        deflections = (device.read_deflection(now_ns) for device in self._devices)
        return next((x for x in deflections if x is not None), None)

    def _follow_deflection(self, deflection: Array, q: Array, now_ns: int) -> ActionChunk:
        hand = self._rig.robot_model.forward_kinematics(q) @ self._rig.tool.pose
        widths = self._get_target_widths()
        if widths is None:
            widths = make_neutral_widths(self._rig, len(CHUNK_TIMES))
        poses = self._jog.compute_poses(deflection, hand, now_ns)
        return ActionChunk(now_ns, CHUNK_TIMES, poses, widths)

    def _follow_leader(self, leader: LeaderFollower, q: Array, now_ns: int) -> ActionChunk:
        if (width := leader.compute_width_target(self._measured_width, now_ns)) is not None:
            self._target_width = width
        joints = np.tile(leader.compute_joint_target(q, now_ns), (len(CHUNK_TIMES), 1))
        return make_joint_chunk(self._rig, now_ns, CHUNK_TIMES, joints, self._get_target_widths())

    def _get_target_widths(self) -> Array | None:
        return None if self._target_width is None else np.full(len(CHUNK_TIMES), self._target_width)
