from dataclasses import replace

import numpy as np
import pytest

from perception.control.gripper_filter import GripperCommandFilter
from support.supervisor_harness import SupervisorHarness, make_constant_policy


def run_gripper(targets, object_width=0.0, start_width=0.08):
    """The commands for `targets` at 30 Hz, with fingers that close at 0.1 m/s onto an object."""
    gripper, commands, width = GripperCommandFilter(0.08), [], start_width
    gripper.add_measurement(width, -1)
    gripper.reset()
    for index, target in enumerate(targets):
        gripper.add_measurement(width, index / 30)
        if (command := gripper.update(target, True, index / 30)) is not None:
            commands.append(command)
        if commands:
            width = max(object_width, width + np.clip(commands[-1] - width, -0.0033, 0.0033))
    return commands


def test_supervisor_follows_continuous_width():
    harness, predict_chunk = SupervisorHarness(), make_constant_policy(width=0.04)
    harness.run(0.1, lambda stamp: replace(predict_chunk(stamp), is_width_continuous=True))
    assert harness.gripper_commands == [0.04]


@pytest.mark.parametrize("mean", [0.004, 0.04, 0.076])
def test_noise_does_not_cause_chatter(mean):
    targets = mean + np.random.default_rng(0).uniform(-0.0015, 0.0015, 300)
    assert 1 <= len(run_gripper(targets)) <= 2


def test_ramp_is_followed_to_both_ends():
    ramp = np.linspace(0.08, 0, 90)
    commands = run_gripper([*ramp, *ramp[::-1]])
    assert (min(commands), commands[-1]) == (0, 0.08)
    assert np.abs(np.diff(commands)).max() < 0.007


def test_width_past_either_end_is_clamped():
    assert run_gripper([-0.01, 0.5]) == [0, 0.08]


def test_grasp_holds_until_width_exceeds_object():
    targets = np.repeat([0, 0.02, 0.039, 0.041, 0.01, 0.05], 30)
    assert run_gripper(targets, object_width=0.04) == [0, 0.05]


def test_measured_width_sends_no_command_after_enabling():
    assert run_gripper([0.039, 0.041] * 10, object_width=0.04, start_width=0.04) == []
