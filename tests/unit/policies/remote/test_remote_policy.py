"""A server's chunks through the safety supervisor, on a simulated clock."""

from contextlib import closing, contextmanager
from itertools import cycle

import numpy as np
import pytest

from perception.policies.hold import HoldReason
from perception.policies.remote.client import PolicyClient
from perception.policies.remote.config import ServerConfig
from perception.policies.remote.policy import RemotePolicy
from perception.robots.franka import FR3
from perception.types import SECOND
from support.policy_server import (
    LEROBOT_METADATA,
    make_observation,
    move_sideways,
    serve_function,
    turn_base_joint,
)
from support.supervisor_harness import HOME, SupervisorHarness


@contextmanager
def open_policy(infer, metadata=None, latencies=(0.1,), **rig_overrides):
    """Yields the harness, the policy, and a function that runs both for some seconds."""
    harness, latencies = SupervisorHarness(**rig_overrides), cycle(latencies)

    def send_request(observation, instruction):
        due_ns = observation.stamp_ns + round(next(latencies) * SECOND)
        return client.simulate_request(observation, instruction)._replace(due_ns=due_ns)

    def run(seconds):
        harness.run(seconds, lambda x: policy(make_observation(x, harness.path[-1])), period_ms=33)

    with (
        serve_function(infer, metadata) as url,
        closing(PolicyClient(ServerConfig(url), harness.rig)) as client,
    ):
        policy = RemotePolicy(send_request, harness.rig.speed)
        policy.set_instruction("move")
        yield harness, policy, run


@pytest.mark.parametrize("latencies", [[0.1], [0.5], [0.1, 0.1, 0.1, 0.5, 0.2, 0.5, 0.5, 0.3]])
@pytest.mark.parametrize(
    ("infer", "metadata"), [(turn_base_joint, None), (move_sideways, LEROBOT_METADATA)]
)
def test_arm_moves_without_pause_despite_latency(infer, metadata, latencies):
    with open_policy(infer, metadata, latencies) as (harness, _, run):
        run(4)
    speeds = harness.compute_hand_speeds()
    start = np.argmax(speeds > 0.02)
    assert 2 * min(latencies) < start / 1000 < 1.5
    assert speeds[start:].min() > 0.005
    lateral_positions = FR3.forward_kinematics(np.array(harness.path[start::10]))[:, 1, 3]
    assert (np.diff(lateral_positions) > 0).all()  # it never moves back
    assert harness.supervisor.enabled
    harness.assert_within_limits()


def test_arm_moves_at_policy_speed_if_chunks_are_long_enough():
    with open_policy(move_sideways, LEROBOT_METADATA) as (harness, _, run):
        run(2.5)
    assert harness.compute_hand_speeds()[-1000:].mean() == pytest.approx(0.1, rel=0.1)


def test_gripper_waits_for_hand_that_speed_limit_delays():
    def reach_and_grasp(request):
        actions = np.tile(request["observation.state"], (20, 1))
        actions[:, 1] = np.minimum(actions[:, 1] + 0.05 * np.arange(1, 21), 0.15)
        actions[:, 9] = np.where(actions[:, 1] > 0.149, 0, 0.08)
        return {"actions": actions}

    with open_policy(reach_and_grasp, LEROBOT_METADATA, speed=0.1) as (harness, _, run):
        while 0 not in harness.gripper_commands and len(harness.path) < 4000:
            run(0.03)
    assert make_observation(q=harness.path[-1]).hand.pose[1, 3] == pytest.approx(0.15, abs=0.02)
    assert 0 in harness.gripper_commands


def test_fault_holds_until_server_replies_while_arm_is_disabled():
    faults = []

    def infer(request):
        return faults.pop() if faults else turn_base_joint(request)

    with open_policy(infer) as (harness, policy, run):
        run(1)
        faults.append({"actions": np.full((10, 8), np.nan)})
        run(1)
        assert policy.hold.reason == HoldReason.SERVER_FAULT
        assert "NaN" in str(policy.hold)
        run(1.5)  # the server is healthy again
        assert harness.compute_hand_speeds()[-1500:].max() == 0
        policy.set_in_control(False)
        run(0.6)
        assert policy.hold.reason == HoldReason.NOT_IN_CONTROL
        policy.set_in_control(True)
        run(0.6)
        assert harness.compute_hand_speeds()[-1] > 0.02


@pytest.mark.parametrize(
    "interrupt",
    [
        lambda policy: policy.set_instruction("move on"),
        lambda policy: (policy.set_in_control(False), policy.set_in_control(True)),
    ],
)
def test_reply_to_earlier_request_is_dropped(interrupt):
    requests = []

    def infer(request):
        requests.append(request)
        return turn_base_joint(request)

    with open_policy(infer, latencies=[0.5]) as (_, policy, run):
        while len(requests) < 3:
            run(0.03)
        assert policy.hold is None
        interrupt(policy)
        run(0.6)  # in which the pending reply arrives
        assert policy.hold.reason == HoldReason.WAITING_FOR_SERVER
        run(0.5)
        assert policy.hold is None


def test_nothing_is_sent_without_instruction():
    requests = []
    with open_policy(requests.append) as (harness, policy, run):
        policy.set_instruction(" ")
        run(0.3)
    assert (requests, policy.hold.reason) == ([], HoldReason.NO_INSTRUCTION)
    np.testing.assert_allclose(make_observation(q=harness.path[-1]).hand.pose, HOME)
