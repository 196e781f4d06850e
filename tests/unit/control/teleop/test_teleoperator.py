"""Devices, the teleoperator and the safety supervisor together, on a simulated clock."""

import numpy as np
import pytest

from perception.control.teleop.device import Command
from perception.control.teleop.joy import JoyDevice
from perception.control.teleop.leader import LeaderFollower
from perception.control.teleop.teleoperator import Teleoperator
from perception.errors import InputError
from perception.geometry import compute_rotation_vector
from perception.robots.franka import FR3
from perception.types import ActionChunk
from support.sensor_data import ARM_JOINT_NAMES, T0, make_joint_state
from support.supervisor_harness import ALL_INPUTS, HOME, SupervisorHarness, make_constant_policy
from support.teleop import GAMEPAD, make_joy

RELEASED, HELD = make_joy(), make_joy(GAMEPAD.dead_man)
LEFT = make_joy(GAMEPAD.dead_man, axes=(1, 0, 0, 0, 0, 0))
JOINT_1 = np.eye(7)[0]


class Station(SupervisorHarness):
    def __init__(self, has_leader=False, width=0.08):
        super().__init__(speed=0.15)
        self.joy, self.leader = JoyDevice(GAMEPAD), LeaderFollower(FR3) if has_leader else None
        self.teleoperator = Teleoperator(self.rig, [self.joy], self.leader)
        self.width, self.tracking_error, self.press_count = width, 0, 0
        self.operate(0.1, RELEASED)

    @property
    def hand(self):
        return FR3.forward_kinematics(self.path[-1])

    def operate(self, seconds, joy, leader_q=None, policy=ActionChunk.make_hold):
        """A `joy` of None is an unplugged device."""
        teleoperator = self.teleoperator
        for _ in range(round(seconds / 0.025)):
            for command in self.joy.add_message(joy, self.now_ns) if joy else ():
                teleoperator.apply_gripper_command(command, self.now_ns)
            if leader_q is not None:
                self.leader.add_joint_state(make_joint_state(0, leader_q).decode(), self.now_ns)
            teleoperator.is_arm_enabled = self.supervisor.enabled
            teleoperator.add_arm_state(self.path[-1] + self.tracking_error, self.width)
            if chunk := teleoperator.step(self.now_ns):
                self.supervisor.on_operator_chunk(chunk, self.now)
            else:
                self.supervisor.hand_back(self.now)
            self.press_count += teleoperator.is_new_press
            self.supervisor.on_joints(None, self.width, self.now_ns, self.now)
            self.run(0.02, policy, set(ALL_INPUTS) - {"fingers"}, period_ms=25)


def test_deflection_sets_velocity_and_centred_stick_stops():
    station = Station()
    station.operate(1, make_joy(GAMEPAD.dead_man, axes=(0.5, 0, 0.5, 0, 0, 0)))
    station.operate(0.8, HELD)
    assert (station.hand - HOME)[:3, 3] == pytest.approx([0, 0.075, 0], abs=0.002)
    assert compute_rotation_vector(HOME, station.hand) == pytest.approx([0, 0, 0.3], abs=0.01)
    station.assert_within_limits()


def test_tracking_error_causes_no_drift():
    station = Station()
    station.tracking_error = 0.005 * np.eye(7)[1]
    station.operate(2, HELD)
    assert np.linalg.norm((station.hand - HOME)[:3, 3]) < 0.003


def test_set_point_does_not_wind_up_at_workspace_boundary():
    station = Station()
    station.operate(2, make_joy(GAMEPAD.dead_man, axes=(0, -1, 0, 0, 0, 0)))
    assert station.hand[0, 3] == pytest.approx(0.203, abs=0.003)
    station.operate(0.5, make_joy(GAMEPAD.dead_man, axes=(0, 1, 0, 0, 0, 0)))
    assert station.hand[0, 3] > 0.24


@pytest.mark.parametrize("joy", [make_joy(axes=LEFT.axes), None], ids=["released", "unplugged"])
def test_arm_brakes_within_250_ms_of_simulated_time(joy):
    station = Station()
    station.operate(0.6, LEFT)
    last_message_index = len(station.path) - 25
    station.operate(0.6, joy, policy=make_constant_policy())
    speeds = station.compute_hand_speeds()[last_message_index:]
    assert speeds[0] > 0.14
    assert speeds[250] < 0.5 * speeds[0]
    assert speeds[320:].max() == 0


def test_takeover_and_hand_back_are_smooth_and_keep_the_grasp():
    station, policy = Station(width=0.055), make_constant_policy((0.2, -0.3, 0), width=0)
    station.teleoperator.hand_back()
    station.operate(0.8, RELEASED, policy=policy)
    assert not station.teleoperator.is_correcting
    station.operate(1.2, LEFT, policy=policy)
    station.operate(0.5, RELEASED, policy=policy)
    assert station.teleoperator.is_correcting
    assert station.hand[1, 3] > 0.02
    station.teleoperator.hand_back()
    station.operate(1, RELEASED, policy=policy)
    assert station.hand[1, 3] < 0
    assert station.gripper_commands == [0]
    assert station.compute_hand_speeds().max() < 1.22 * 0.15
    station.assert_within_limits()


def test_policy_does_not_resume_when_stopped_arm_is_enabled():
    station, policy = Station(), make_constant_policy()
    station.teleoperator.hand_back()
    station.supervisor.disable("a fault")
    station.operate(0.2, RELEASED, policy=policy)
    station.supervisor.enable(station.now)
    station.operate(0.3, RELEASED, policy=policy)
    assert station.sent_count == 0


def test_gap_in_messages_is_no_new_press():
    station = Station()
    for seconds, joy in ((0.1, HELD), (0.4, None), (0.1, HELD)):
        station.operate(seconds, joy)
    assert station.press_count == 1
    station.operate(0.8, RELEASED)
    station.operate(0.1, HELD)
    assert station.press_count == 2


@pytest.mark.parametrize(("width", "expected"), [(0.08, [0, 0.08]), (0.055, [0.08, 0])])
def test_gripper_toggles_from_measured_state_with_dead_man(width, expected):
    station = Station(width=width)
    toggle = make_joy(GAMEPAD.dead_man, GAMEPAD.gripper)
    for joy in (make_joy(GAMEPAD.gripper), HELD, toggle, HELD, toggle):
        station.operate(0.1, joy)
    assert station.gripper_commands == expected
    station.teleoperator.apply_gripper_command(Command.CLOSE_GRIPPER, station.now_ns)
    station.operate(0.1, HELD)
    assert station.gripper_commands[-1] == 0


def test_leader_is_approached_slowly_and_then_followed():
    station, leader_q = Station(has_leader=True), FR3.home + 0.3 * JOINT_1
    station.operate(2.8, HELD, leader_q)
    assert 1000 * np.abs(np.diff(station.path, axis=0)).max() < 0.17
    np.testing.assert_allclose(station.path[-1], leader_q, atol=0.005)
    station.operate(0.5, HELD, leader_q - 0.15 * JOINT_1)
    assert station.path[-1][0] < leader_q[0] - 0.11
    station.assert_within_limits()


def test_jump_of_leader_is_approached_slowly():
    station = Station(has_leader=True)
    station.operate(0.2, HELD, FR3.home)
    station.operate(1, HELD, FR3.home + 0.7 * JOINT_1)
    assert 0.08 < station.path[-1][0] - FR3.home[0] < 0.15


@pytest.mark.parametrize(
    ("leader_q", "message"),
    [(FR3.home + np.eye(7)[4], "joint 5 is over 0.8 rad"), (None, "no joint states")],
)
def test_distant_or_silent_leader_is_refused(leader_q, message):
    station = Station(has_leader=True)
    station.operate(0.3, HELD, leader_q)
    assert message in station.teleoperator.refusal
    assert (station.sent_count, station.teleoperator.is_correcting) == (0, False)


def test_leader_gripper_takes_over_only_once_it_matches():
    station = Station(has_leader=True, width=0.04)
    for fraction, expected in ((1, []), (0.6, []), (0, [0]), (1, [0, 0.08])):
        station.leader.add_gripper_fraction(fraction, station.now_ns)
        station.operate(0.1, HELD, FR3.home)
        assert station.gripper_commands == expected
    with pytest.raises(InputError, match="its value is 80"):
        station.leader.add_gripper_fraction(80, T0)


@pytest.mark.parametrize(
    ("q", "names", "message"),
    [
        (np.zeros(6), list("abcdef"), "must name the joints of one arm"),
        (np.degrees(FR3.home), ARM_JOINT_NAMES, "in radians"),
        (np.full(7, np.nan), ARM_JOINT_NAMES, "NaN"),
    ],
)
def test_invalid_leader_state_stops_following(q, names, message):
    leader = LeaderFollower(FR3)
    leader.add_joint_state(make_joint_state(0).decode(), T0)
    with pytest.raises(InputError, match=message):
        leader.add_joint_state(make_joint_state(0, q, names).decode(), T0)
    assert not leader.is_connected(T0)


def test_stale_leader_gripper_is_not_followed():
    station = Station(has_leader=True, width=0.04)
    station.leader.add_gripper_fraction(0, station.now_ns)
    station.operate(0.6, RELEASED, FR3.home)
    station.operate(0.1, HELD, FR3.home)
    assert station.gripper_commands == []


def test_gripper_command_does_not_run_after_a_stop():
    station, toggle = Station(), make_joy(GAMEPAD.dead_man, GAMEPAD.gripper)
    station.operate(0.1, toggle)
    station.supervisor.disable("a fault")
    station.operate(0.3, HELD)
    station.operate(0.1, toggle)
    station.supervisor.enable(station.now)
    station.operate(0.1, HELD)
    assert station.gripper_commands == [0]
