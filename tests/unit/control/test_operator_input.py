"""Takeover and hand-back."""

from dataclasses import replace

import numpy as np
import pytest

from perception.errors import PerceptionError
from perception.robots.franka import FR3
from perception.types import ActionChunk, ControlSource
from support.sensor_data import MS
from support.supervisor_harness import ALL_INPUTS, SupervisorHarness, make_constant_policy

LEFT, RIGHT = (make_constant_policy((0, y, 0)) for y in (0.35, -0.35))
HOLD = ActionChunk.make_hold


def get_y(harness):
    return FR3.forward_kinematics(harness.path[-1])[1, 3]


def start_takeover(**overrides):
    harness = SupervisorHarness(speed=0.15, **overrides)
    harness.run(0.5, LEFT)
    harness.run(0.8, LEFT, operator=RIGHT)
    return harness


def start_without_policy():
    harness = SupervisorHarness(enable=False, simulated=False, wrench="none")
    harness.run(1.7, None, operator=HOLD)
    harness.supervisor.enable(harness.now)
    return harness


def test_operator_overrides_policy_until_hand_back():
    harness = start_takeover()
    assert harness.supervisor.source == ControlSource.OPERATOR
    assert get_y(harness) < 0
    harness.run(0.3, LEFT, operator=HOLD)
    held = harness.path[-1]
    harness.run(0.5, LEFT, operator=HOLD)
    np.testing.assert_array_equal(harness.path[-1], held)
    harness.supervisor.hand_back(harness.now)
    harness.run(1, LEFT)
    assert harness.supervisor.source == ControlSource.POLICY
    assert get_y(harness) > 0.05
    harness.assert_within_limits()


@pytest.mark.parametrize(
    ("operator", "timeout"), [(HOLD, 0.2), (lambda _: HOLD(1), 0.2), (None, 0.2), (None, 1)]
)
def test_hold_or_silence_brakes_within_250_ms(operator, timeout):
    harness = start_takeover(timeout=timeout)
    last_chunk_index = len(harness.path) - 21
    harness.run(0.6, LEFT, operator=operator)
    speeds = harness.compute_hand_speeds()[last_chunk_index:]
    assert speeds[0] > 0.14
    assert speeds[250] < 0.8 * speeds[0]
    assert speeds[400:].max() == 0


def test_takeover_with_stale_stamps_stops_policy():
    harness = SupervisorHarness()
    harness.run(0.1, LEFT, operator=lambda stamp: RIGHT(stamp - 800 * MS))
    assert harness.sent_count == 0
    assert harness.supervisor.reason.startswith("operator actions: the stamps are 0.80 s old")


def test_policy_does_not_resume_after_operator_timeout():
    harness = start_takeover()
    harness.run(0.5, LEFT)
    stopped = harness.path[-1]
    harness.supervisor.hand_back(harness.now)
    harness.run(0.5, LEFT)
    np.testing.assert_array_equal(harness.path[-1], stopped)
    assert harness.supervisor.reason.startswith("operator actions: no message")
    assert harness.supervisor.source == ControlSource.NONE


def test_policy_chunks_from_before_hand_back_are_dropped():
    harness = start_takeover()
    harness.run(0.3, None, operator=HOLD)
    harness.supervisor.hand_back(harness.now)
    sent_count = harness.sent_count
    harness.run(0.25, lambda stamp: LEFT(stamp - 300 * MS))
    assert harness.sent_count == sent_count
    harness.run(0.2, lambda stamp: LEFT(stamp - 300 * MS))
    assert harness.sent_count > sent_count


def test_dead_policy_stops_arm_only_after_hand_back():
    harness = start_takeover()
    harness.run(1.7, None, operator=RIGHT)
    harness.supervisor.hand_back(harness.now)
    harness.run(1.4, None)
    assert harness.supervisor.enabled
    harness.run(0.3, None)
    assert harness.supervisor.reason.startswith("actions: no message")


def test_policy_fault_stops_arm_only_while_policy_is_in_control():
    harness = start_takeover()
    harness.supervisor.on_policy_fault("the server is down")
    assert harness.supervisor.enabled
    harness.supervisor.hand_back(harness.now)
    harness.supervisor.on_policy_fault("the server is down")
    assert (harness.supervisor.enabled, harness.supervisor.reason) == (False, "the server is down")


def test_operator_moves_arm_without_policy():
    harness = start_without_policy()
    harness.run(1.5, None, operator=RIGHT)
    assert get_y(harness) < -0.3


def test_policy_that_starts_after_enabling_needs_another_enable():
    harness = start_without_policy()
    harness.supervisor.hand_back(harness.now)
    harness.run(0.5, LEFT)
    assert (harness.sent_count, harness.supervisor.source) == (0, ControlSource.NONE)
    harness.supervisor.enable(harness.now)
    harness.run(0.5, LEFT)
    assert get_y(harness) > 0.05


def test_enabling_during_takeover_does_not_start_policy():
    harness = SupervisorHarness(enable=False)
    harness.run(0.1, LEFT, operator=HOLD)
    harness.supervisor.enable(harness.now)
    harness.run(0.1, LEFT)
    assert harness.sent_count == 0


def test_operator_cannot_move_disabled_arm_or_without_camera():
    harness = SupervisorHarness(enable=False)
    harness.run(0.3, None, active_inputs=set(ALL_INPUTS) - {"camera"}, operator=RIGHT)
    assert harness.sent_count == 0
    with pytest.raises(PerceptionError, match="camera front"):
        harness.supervisor.enable(harness.now)


def test_invalid_operator_chunk_stops_arm():
    harness = start_takeover()
    harness.run(0.02, LEFT, operator=lambda ns: replace(RIGHT(ns), widths=np.full(2, np.nan)))
    assert harness.supervisor.reason.startswith("an operator action was refused")


def test_operator_can_repeat_cancelled_gripper_command():
    harness, close = SupervisorHarness(), make_constant_policy(width=0)
    harness.run(0.1, close)
    harness.supervisor.on_gripper_command_cancelled()
    harness.run(0.1, close, operator=HOLD)
    assert harness.gripper_commands == [0]
    harness.run(0.1, close, operator=close)
    assert harness.gripper_commands == [0, 0]
