from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import BPoly
from scipy.spatial.transform import Rotation

from perception.config.rig import load_rig
from perception.control import conversions
from perception.control.obstacle_map import Obstacles
from perception.control.safety_supervisor import SafetySupervisor
from perception.control.trajectory import JointTrajectory
from perception.control.watchdog import ClockReading
from perception.errors import InputError, PerceptionError
from perception.geometry import make_pose
from perception.robots.franka import FR3
from perception.ros_io.messages import pack_message
from perception.types import SECOND, ActionChunk
from support.sensor_data import MS, T0
from support.supervisor_harness import ALL_INPUTS, HOME, SupervisorHarness, make_constant_policy


def test_hand_reaches_target_pose():
    harness, predict_chunk = SupervisorHarness(), make_constant_policy(rotation=(0.1, -0.2, 0.6))
    harness.run(3, predict_chunk)
    np.testing.assert_allclose(
        FR3.forward_kinematics(harness.path[-1]), predict_chunk(0).poses[0], atol=1e-3
    )


def test_target_below_table_is_clamped_to_workspace():
    harness = SupervisorHarness()
    harness.run(4, make_constant_policy((0.2, 0, -1)))
    assert FR3.forward_kinematics(harness.path[-1])[2, 3] == pytest.approx(
        harness.rig.workspace.min[2], abs=0.004
    )


@pytest.mark.parametrize(
    ("lost", "expected_source"),
    [
        ("joints", "joint states"),
        ("camera", "camera front"),
        ("obstacles", "obstacle points"),
    ],
)
def test_input_timeout_stops_arm_until_reenabled(lost, expected_source):
    harness = SupervisorHarness(speed=0.15)
    harness.run(0.5, make_constant_policy())
    harness.run(0.22, make_constant_policy(), active_inputs=set(ALL_INPUTS) - {lost})
    assert harness.supervisor.reason.startswith(expected_source)
    harness.run(0.3, make_constant_policy())
    stopped = harness.path[-1]
    harness.run(0.5, make_constant_policy())
    np.testing.assert_array_equal(harness.path[-1], stopped)
    harness.supervisor.enable(harness.now)
    harness.run(0.3, make_constant_policy())
    assert harness.compute_hand_speeds()[-1] > 0.1
    harness.assert_within_limits()


def test_last_trajectory_stops_arm_within_4_cm():
    harness = SupervisorHarness(speed=0.15)
    harness.run(1, make_constant_policy())
    end = FR3.forward_kinematics(harness.trajectory.states[-1, 0])
    assert 0 < np.linalg.norm((end - FR3.forward_kinematics(harness.path[-1]))[:3, 3]) < 0.04


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda c: replace(c, poses=c.poses * np.nan), "NaN"),
        (lambda c: replace(c, widths=c.widths + np.inf), "NaN or infinity"),
        (lambda c: replace(c, poses=make_pose(1000 * c.poses[:, :3, 3])), "position of 506.9"),
        (lambda c: replace(c, poses=make_pose(100 * c.poses[:, :3, 3])), "use metres"),
        (lambda c: replace(c, poses=make_pose(np.full((2, 3), -1e308))), "position of 1e+308"),
        (lambda c: replace(c, widths=c.widths + 20), "gripper width of 20"),
        (lambda c: replace(c, times=c.times[::-1]), "not strictly increasing"),
        (lambda c: replace(c, stamp_ns=c.stamp_ns + 3600 * SECOND), "in the future"),
        (lambda c: replace(c, stamp_ns=c.stamp_ns - 1100 * MS), "1.10 s old"),
        (lambda c: replace(c, stamp_ns=T0), "do not advance"),
    ],
)
def test_invalid_chunk_produces_no_command(corrupt, reason):
    harness = SupervisorHarness(action_timeout=0.2)
    harness.run(0.3, lambda stamp: corrupt(make_constant_policy(width=0)(stamp)))
    assert (harness.sent_count, harness.gripper_commands, harness.supervisor.enabled) == (
        0,
        [],
        False,
    )
    assert reason in harness.supervisor.reason


def test_supervisor_skips_past_steps_and_drops_expired_chunk():
    def make_late_policy(times):
        poses = np.stack([make_constant_policy((0, y, 0))(0).poses[0] for y in (-0.1, 0.1)])
        return lambda stamp: ActionChunk(stamp - 300 * MS, np.array(times), poses, np.full(2, 0.08))

    for times, moves in (([0.25, 0.4], True), ([0.1, 0.2], False)):
        harness = SupervisorHarness(timeout=0.5)
        harness.run(0.8, make_late_policy(times))
        y = FR3.forward_kinematics(np.array(harness.path))[:, 1, 3]
        assert y.min() > -1e-6
        assert (y.max() > 0.05) == moves


def test_distant_first_point_is_followed_on_its_schedule():
    harness, target = SupervisorHarness(), make_constant_policy((0, 0.3, 0))(0).poses[:1]
    due_ns = harness.now_ns + 10 * SECOND

    def predict_chunk(stamp):
        return ActionChunk(stamp, np.array([(due_ns - stamp) / SECOND]), target, np.array([0.08]))

    harness.run(3, predict_chunk, period_ms=50)
    elapsed = 10 - (due_ns - harness.now_ns) / SECOND
    assert FR3.forward_kinematics(harness.path[-1])[1, 3] == pytest.approx(
        0.03 * elapsed, abs=0.003
    )
    assert harness.compute_hand_speeds().max() < 0.035


def test_enable_fails_without_inputs_or_outside_workspace():
    supervisor, now = SafetySupervisor(load_rig()), ClockReading(T0, 0.0)
    supervisor.on_chunk(make_constant_policy()(T0), now)
    assert supervisor.step(now) == (None, None)
    with pytest.raises(PerceptionError, match="joint states: no message yet"):
        supervisor.enable(now)
    supervisor.on_joints(FR3.home + (2, 0, 0, 0, 0, 0, 0), 0.08, T0, now)
    supervisor.on_camera("front", T0, now)
    supervisor.on_obstacles(Obstacles(T0, np.empty((0, 3)), np.empty(0, bool)), now)
    with pytest.raises(PerceptionError, match="outside the rig's workspace"):
        supervisor.enable(now)


def test_supervisor_ignores_chunk_received_while_disabled():
    harness = SupervisorHarness()
    harness.supervisor.disable("test")
    harness.run(0.1, make_constant_policy())
    harness.supervisor.enable(harness.now)
    harness.run(0.1, None, active_inputs=("joints", "camera"))
    assert harness.sent_count == 0


@pytest.mark.parametrize("jump", [-30, 30])
def test_clock_jump_stops_arm(jump):
    harness = SupervisorHarness()
    harness.run(0.3, make_constant_policy())
    sent_count, harness.clock_offset = harness.sent_count, jump * SECOND
    harness.run(0.5, make_constant_policy())
    assert "clock jumped" in harness.supervisor.reason
    assert harness.sent_count == sent_count


def test_tracking_error_stops_arm():
    harness = SupervisorHarness()
    harness.supervisor.on_joints(
        FR3.home + (0, 0, 0.3, 0, 0, 0, 0), 0.08, harness.now.ros_ns, harness.now
    )
    harness.supervisor.step(harness.now)
    assert harness.supervisor.reason == "joint 3 is 0.30 rad from its command"


def test_plan_from_rest_starts_at_measured_position():
    harness, displaced_q = SupervisorHarness(), FR3.home + (0.15, 0, 0, 0, 0, 0, 0)
    harness.trajectory, harness.path = (
        JointTrajectory.from_position(T0, displaced_q),
        [displaced_q] * 2,
    )
    harness.run(0.5, make_constant_policy())
    harness.assert_within_limits()
    assert harness.compute_hand_speeds()[-1] > 0.1


def test_finger_state_timeout_stops_arm():
    harness = SupervisorHarness()
    harness.run(0.6, make_constant_policy(), active_inputs=set(ALL_INPUTS) - {"fingers"})
    assert harness.supervisor.reason.startswith("finger joint states")


def test_gripper_command_is_not_sent_early():
    harness = SupervisorHarness()
    harness.run(
        0.1,
        lambda stamp: ActionChunk(
            stamp - 10 * MS, np.array([0.005, 2]), np.stack([HOME] * 2), np.array([0.08, 0])
        ),
    )
    assert harness.gripper_commands == [0.08]


def test_gripper_hysteresis_suppresses_oscillating_widths():
    harness = SupervisorHarness()
    for width in (0.08, 0.039, 0.041, 0.039, 0.0, 0.041, 0.039, 0.01, 0.07):
        harness.run(0.04, make_constant_policy((0, 0, 0), width=width))
    assert harness.gripper_commands == [0.08, 0, 0.08]


@given(st.integers(0, 999))
def test_trajectory_sample_matches_quintic_spline(seed):
    rng = np.random.default_rng(seed)
    offsets = np.cumsum(rng.integers(10, 300, 4)) * MS
    states = rng.normal(size=(4, 3, 7))
    sample_offsets = rng.integers(offsets[0], offsets[-1], 20)
    spline = BPoly.from_derivatives(offsets / SECOND, states)
    for order in range(3):
        actual = JointTrajectory(T0 + offsets, states).sample(T0 + sample_offsets, order)
        np.testing.assert_allclose(actual, spline(sample_offsets / SECOND, order), atol=1e-6)


def test_read_chunk_round_trips_and_rejects_invalid_message():
    rig = load_rig().model_copy(update={"base_frame": "base"})
    poses = make_pose(np.eye(3), Rotation.random(3, rng=0))
    chunk = ActionChunk(T0, np.array([0.1, 0.2, 0.3]), poses, np.array([0.08, 0.04, 0]))
    message = pack_message("/t", conversions.build_chunk_message(chunk, "base"), 0).decode()
    decoded = conversions.read_action_chunk(message, rig)
    for name in ("stamp_ns", "times", "poses", "widths"):
        np.testing.assert_allclose(getattr(decoded, name), getattr(chunk, name), atol=1e-12)
    assert (decoded.joints, decoded.is_width_continuous) == (None, False)
    with pytest.raises(InputError, match="its frame is 'base', not 'world'"):
        conversions.read_action_chunk(message, rig.model_copy(update={"base_frame": "world"}))
    with pytest.raises(InputError, match="its joints are hand, gripper; it needs tcp, or"):
        conversions.read_action_chunk(replace(message, joint_names=["hand", "gripper"]), rig)
    message.points[1].transforms[0].rotation.w = 5.0
    with pytest.raises(InputError, match="quaternion"):
        conversions.read_action_chunk(message, rig)
