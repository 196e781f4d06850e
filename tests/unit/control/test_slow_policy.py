"""Chunks that arrive late, overlap, or cease."""

from dataclasses import replace

import numpy as np
import pytest

from perception.control.conversions import make_joint_chunk
from perception.geometry import make_pose
from perception.robots.franka import FR3
from perception.types import SECOND, ActionChunk
from support.sensor_data import MS, T0
from support.supervisor_harness import ALL_INPUTS, HOME, SupervisorHarness, make_constant_policy

TIMES = np.arange(1, 16) / 10
SPEED = 0.06  # m/s


def make_slow_policy(harness, uses_joints, max_error=0.0):
    """Observes at 2 Hz, and answers 100 to 500 ms later with motion from the observed position."""
    rng, pending = np.random.default_rng(0), []
    next_ns = harness.now_ns

    def predict_chunk(stamp_ns):
        q = harness.path[-1]
        distances = SPEED * TIMES + rng.uniform(-max_error, max_error)
        if uses_joints:
            joints = q + np.outer(distances / HOME[0, 3], np.eye(7)[0])
            return make_joint_chunk(harness.rig, stamp_ns, TIMES, joints, None)
        poses = make_pose(np.outer(distances, (0, 1, 0))) @ FR3.forward_kinematics(q)
        return ActionChunk(stamp_ns, TIMES, poses, np.full(len(TIMES), 0.04))

    def poll_chunk(now_ns):
        nonlocal next_ns
        if now_ns >= next_ns:
            next_ns += SECOND // 2
            pending.append((now_ns + rng.choice([100, 500]) * MS, predict_chunk(now_ns)))
        return pending.pop(0)[1] if pending and pending[0][0] <= now_ns else None

    return poll_chunk


@pytest.mark.parametrize("uses_joints", [False, True])
def test_policy_at_2_hz_moves_arm_without_pause(uses_joints):
    harness = SupervisorHarness(speed=0.15)
    harness.run(4, make_slow_policy(harness, uses_joints, max_error=0.005))
    assert harness.supervisor.enabled
    harness.assert_within_limits()
    speeds = harness.compute_hand_speeds()[1300:]
    assert 0.4 * SPEED < speeds.min() < speeds.max() < 1.6 * SPEED


def test_camera_timeout_brakes_within_250_ms_during_long_chunk():
    harness = SupervisorHarness(speed=0.15)
    harness.run(0.02, make_constant_policy())
    harness.run(0.3, None)
    last_frame_index = len(harness.path) - 21
    harness.run(0.4, None, active_inputs=set(ALL_INPUTS) - {"camera"})
    speeds = harness.compute_hand_speeds()[last_frame_index:]
    assert speeds[250] < 0.8 * speeds[0]
    assert harness.supervisor.reason.startswith("camera front")


@pytest.mark.parametrize(("duration", "expected_end"), [(0.6, 0.6), (60, 1.2)])
def test_last_chunk_is_followed_to_its_end_or_action_timeout(duration, expected_end):
    harness = SupervisorHarness(speed=0.15)
    poses, start_ms = make_constant_policy()(0).poses, (harness.now_ns - T0) // MS
    harness.run(0.02, lambda ns: ActionChunk(ns, np.array([0.1, duration]), poses, np.zeros(2)))
    harness.run(1.6, None)
    speeds = harness.compute_hand_speeds()[start_ms:]
    assert expected_end < np.flatnonzero(speeds > 0.1)[-1] / 1000 < expected_end + 0.2
    assert speeds[-1] == 0
    assert harness.supervisor.reason.startswith("actions: no message for 1.6")


def test_chunk_that_arrives_after_newer_one_is_dropped():
    harness = SupervisorHarness()
    harness.run(0.02, ActionChunk.make_hold)
    harness.run(0.1, lambda stamp: make_constant_policy()(stamp - 300 * MS))
    assert harness.sent_count == 0
    assert harness.supervisor.enabled


@pytest.mark.parametrize("period_ms", [33, 100])
def test_hung_streaming_policy_brakes_within_250_ms(period_ms):
    harness, policy = SupervisorHarness(speed=0.15), make_constant_policy()
    harness.run(0.6, policy, period_ms=period_ms)
    harness.run(0.1, None)  # one gap does not change the measured rate
    harness.run(0.02, policy)
    last_chunk_index = len(harness.path) - 21
    harness.run(1.6, None)
    speeds = harness.compute_hand_speeds()[last_chunk_index:]
    assert speeds[250] < 0.8 * speeds[0]
    assert speeds[400:].max() == 0
    assert harness.supervisor.reason.startswith("actions: no message for 1.6")


@pytest.mark.parametrize(("stream_duration", "gap"), [(0.3, 0.5), (0.02, 1.35)])
def test_chunk_after_braking_is_not_blended_with_stale_chunk(stream_duration, gap):
    harness = SupervisorHarness(speed=0.15)
    far = make_constant_policy((0, 0.35, 0))
    harness.run(stream_duration, lambda stamp: replace(far(stamp), times=np.array([0.1, 9])))
    harness.run(gap, None)
    stopped = FR3.forward_kinematics(harness.path[-1])[:3, 3]
    harness.run(0.02, make_constant_policy(stopped - HOME[:3, 3]))
    harness.run(0.3, None)
    assert harness.supervisor.enabled
    assert harness.compute_hand_speeds()[-300:].max() < 0.005


def test_chunk_from_before_last_stop_is_dropped_after_enabling():
    harness, policy = SupervisorHarness(speed=0.15), make_constant_policy()
    harness.run(0.3, policy)
    harness.run(0.1, None)
    late_chunk = policy(harness.now_ns)
    harness.supervisor.disable("stop requested")
    harness.run(0.3, None)
    harness.supervisor.enable(harness.now)
    sent_count = harness.sent_count
    harness.run(0.1, lambda _: late_chunk)
    assert harness.sent_count == sent_count
    harness.run(0.1, policy)
    assert harness.sent_count > sent_count
