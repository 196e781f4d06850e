"""The supervisor's checks beyond joint limits: keep-out boxes, force, self-collision, homing."""

import json

import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from perception.config.rig import Box, load_rig
from perception.control import conversions
from perception.control.constraints import ConstraintChecker
from perception.control.safety_supervisor import AT_HOME
from perception.control.trajectory import JointTrajectory
from perception.control.watchdog import ClockReading, SimulatedClock
from perception.errors import PerceptionError
from perception.geometry import resample_poses
from perception.robots.franka import FR3
from perception.ros_io.messages import pack_message
from perception.sim.scene import load_robot_spec
from perception.types import SECOND, ActionChunk
from support.data import get_external_data_path
from support.sensor_data import ARM_JOINT_NAMES, MS, T0
from support.supervisor_harness import ALL_INPUTS, HOME, SupervisorHarness, make_constant_policy

LARGE_WORKSPACE = {"min": (-1.5, -1.5, -1.0), "max": (1.5, 1.5, 1.5)}


def test_keep_out_box_stops_hand_and_is_named_in_reason():
    harness = SupervisorHarness(
        keep_out={"wall": {"min": (0.0, 0.25, 0.0), "max": (0.8, 0.3, 0.8)}}
    )
    harness.run(4, make_constant_policy((0.1, 0.4, 0)))
    assert "keep-out box wall" in harness.supervisor.reason
    assert 0.19 < FR3.compute_surface_points(harness.path[-1], False)[0][:, 1].max() < 0.25


def test_tool_offset_is_controlled_and_tool_shape_clears_table():
    tool = {
        "offset": (0, 0, 0.05),
        "shapes": {"brush": {"min": (0, 0, 0), "max": (0.02, 0.02, 0.12)}},
    }
    harness = SupervisorHarness(tool=tool)
    harness.run(2, make_constant_policy((0.15, 0, -0.2)))
    assert FR3.forward_kinematics(harness.path[-1])[2, 3] == pytest.approx(
        HOME[2, 3] - 0.15, abs=1e-3
    )
    harness.run(4, make_constant_policy((0.15, 0, -1)))
    assert "the tool's brush is at the table" in harness.supervisor.reason
    assert FR3.forward_kinematics(harness.path[-1])[2, 3] > 0.115


def test_unreachable_target_stops_arm_before_singularity():
    harness = SupervisorHarness(workspace=LARGE_WORKSPACE)
    harness.run(8, make_constant_policy((1, 0, 0)))
    assert np.linalg.svd(FR3.compute_jacobian(np.array(harness.path))[1])[1].min() > 0.03
    upright = np.array([[0, 0, 0, -0.3, 0, 1.6, 0]])
    assert "singularity" in ConstraintChecker(harness.rig).find_violation(upright)
    harness.assert_within_limits()


def test_constraint_checker_rejects_all_mujoco_self_collisions():
    rig = load_rig().model_copy(update={"workspace": Box(**LARGE_WORKSPACE), "table": -2})
    checker = ConstraintChecker(rig)
    model = load_robot_spec(False).copy().compile()
    limits = FR3.limits
    data, results = mujoco.MjData(model), []
    for q in np.random.default_rng(0).uniform(limits.lower, limits.upper, (3000, 7)):
        data.qpos[:9] = [*q, 0.04, 0.04]
        mujoco.mj_fwdPosition(model, data)
        results.append((data.ncon > 0, checker.find_violation(q[None]) is not None))
    collides, is_rejected = np.transpose(results)
    assert collides.sum() > 20
    assert is_rejected[collides].all()
    assert is_rejected[~collides].mean() < 0.3  # mostly singularities


def test_collision_spheres_enclose_surface_points():
    spheres, centres = (
        FR3.get_collision_spheres()[0],
        FR3.compute_sphere_centres(FR3.home),
    )
    points = FR3.compute_surface_points(FR3.home, False, 3)[0]
    assert (np.linalg.norm(points[:, None] - centres, axis=2) - spheres[:, 3]).min(1).max() < 0.005


def test_excess_force_or_wrench_timeout_disables_arm():
    harness = SupervisorHarness(wrench="wrench")
    harness.run(0.3, make_constant_policy())
    harness.supervisor.on_wrench((0, 45.0, 0, 0, 0, 0), harness.now.ros_ns, harness.now)
    assert "external force is 45 N" in harness.supervisor.reason
    with pytest.raises(PerceptionError, match="external force"):
        harness.supervisor.enable(harness.now)
    harness.run(1, make_constant_policy())
    harness.supervisor.enable(harness.now)
    harness.run(0.3, make_constant_policy(), active_inputs=set(ALL_INPUTS) - {"wrench"})
    assert harness.supervisor.reason.startswith("wrench")


@pytest.mark.parametrize("lost", ["joints", "camera", "actions"])
@given(st.integers(0, 20))
def test_braking_starts_within_250_ms_of_last_valid_input(lost, phase):
    harness = SupervisorHarness(action_timeout=0.2, speed=0.15)
    harness.run(0.5, make_constant_policy(), period_ms=10)
    harness.run(0.001, make_constant_policy(), period_ms=phase + 1)
    last_valid_index = len(harness.path) - phase - 1
    harness.run(0.4, make_constant_policy(), active_inputs=set(ALL_INPUTS) - {lost}, period_ms=10)
    speeds = harness.compute_hand_speeds()
    assert speeds[last_valid_index + 250] < 0.95 * speeds[last_valid_index]


def test_input_gap_below_timeout_keeps_arm_enabled():
    harness = SupervisorHarness(speed=0.15)
    harness.run(0.4, make_constant_policy())
    harness.run(0.15, make_constant_policy(), active_inputs=set(ALL_INPUTS) - {"actions"})
    harness.run(0.4, make_constant_policy())
    assert harness.supervisor.enabled
    assert harness.compute_hand_speeds()[-1] > 0.1
    harness.assert_within_limits()


def test_homing_lifts_first_ignores_cameras_and_actions_and_ends_disabled():
    harness = SupervisorHarness()
    harness.run(2.5, make_constant_policy((0.25, 0.2, -0.45), (0, 0, 0.7)))
    with pytest.raises(PerceptionError, match="disable it first"):
        harness.supervisor.start_homing(harness.now)
    harness.supervisor.disable("test")
    harness.run(0.3, ActionChunk.make_hold)
    start, gripper_commands = len(harness.path), list(harness.gripper_commands)
    harness.supervisor.start_homing(harness.now)
    harness.run(8, make_constant_policy(width=0), active_inputs=("joints", "fingers", "actions"))
    assert (
        harness.supervisor.reason,
        harness.supervisor.is_motion_allowed,
        harness.gripper_commands,
    ) == (AT_HOME, False, gripper_commands)
    np.testing.assert_allclose(harness.path[-1], FR3.home, atol=3e-3)
    positions = FR3.forward_kinematics(np.array(harness.path[start:]))[:, :3, 3]
    assert np.ptp(positions[positions[:, 2] < positions[0, 2] + 0.07, :2], axis=0).max() < 0.005
    harness.assert_within_limits()


def test_simulated_clock_tolerates_slowdown_and_exposes_jumps_and_pauses():
    def compute_max_clock_step(*readings):
        clock = SimulatedClock()
        clock_readings = [clock(ClockReading(T0 + ms * MS, seconds)) for ms, seconds in readings]
        return np.abs(
            np.diff([now.ros_ns / SECOND - now.monotonic for now in clock_readings])
        ).max()

    assert compute_max_clock_step((0, 0), (10, 1), (10, 2.5), (20, 3)) < 1e-3
    assert compute_max_clock_step((0, 0), (5000, 0.01)) > 1
    assert compute_max_clock_step((0, 0), (-5000, 0.01)) > 1
    assert compute_max_clock_step((0, 0), (0, 10)) > 1


@pytest.mark.parametrize(("orders", "midpoint_speed"), [(1, 1.0), (2, 1.5), (3, 1.875)])
def test_interpolation_order_matches_message_derivatives(orders, midpoint_speed):
    states = np.zeros((2, 3, 7))
    states[1, 0] = 1
    message = conversions.build_trajectory_message(
        JointTrajectory(T0 + np.array([0, SECOND]), states), ARM_JOINT_NAMES
    )
    for point in message.points:
        for name in ("velocities", "accelerations")[orders - 1 :]:
            setattr(point, name, np.empty(0))
    read = conversions.read_trajectory(pack_message("/t", message, 0).decode(), ARM_JOINT_NAMES, T0)
    np.testing.assert_allclose(read.sample(np.array([T0 + 500 * MS]), 1), midpoint_speed)


def test_future_trajectory_is_spliced_from_current_command():
    old = JointTrajectory.from_position(T0, np.zeros(7))
    new = JointTrajectory.from_position(T0 + SECOND, np.ones(7))
    joined = old.splice_trajectory(new, T0).sample(T0 + MS * np.array([0, 500, 1000]))
    np.testing.assert_allclose(joined[:, 0], [0, 0.5, 1], atol=1e-9)


def compute_droid_tracking_errors(file):
    """Distances in metres between a DROID episode's commanded and supervised hand positions."""
    episode = json.loads(file.read_text())
    poses = FR3.forward_kinematics(np.array(episode["action.joint_position"]))
    times = np.arange(len(poses)) / 15
    start = np.array(episode["observation.state.joint_position"][0])
    harness = SupervisorHarness(
        start, robot="panda", speed=0.5, workspace=LARGE_WORKSPACE, table=-0.3
    )
    start_ns, start_index, ahead = harness.now_ns, len(harness.path), 0.1 * np.arange(1, 9)

    def predict_chunk(stamp_ns):
        targets = resample_poses(times, poses, (stamp_ns - start_ns) / SECOND + ahead)
        return ActionChunk(stamp_ns, ahead, targets, np.full(8, 0.04))

    harness.run(times[-1], predict_chunk, period_ms=33)
    assert harness.supervisor.enabled, harness.supervisor.reason
    harness.assert_within_limits()
    hands = FR3.forward_kinematics(
        np.array(harness.path)[start_index + np.rint(1000 * times).astype(int)]
    )
    return np.linalg.norm((hands - poses)[:, :3, 3], axis=1)


def test_supervisor_tracks_droid_teleoperation():
    files = sorted(get_external_data_path("droid").glob("annotation/*/*.json"))
    errors = 1000 * np.concatenate([compute_droid_tracking_errors(file) for file in files])
    p50, p95, maximum = np.percentile(errors, (50, 95, 100))
    print(
        f"{len(files)} episodes: median {p50:.1f} mm, 95th percentile {p95:.1f}, most {maximum:.1f}"
    )
    assert p50 < 10
    assert p95 < 30


def test_blocked_arm_is_stopped_and_command_returns_to_measured_position():
    harness = SupervisorHarness(speed=0.15)
    harness.run(0.2, make_constant_policy())
    blocked_q = harness.path[-1]
    for _ in range(150):  # the measured position ignores the commands
        harness.supervisor.on_joints(blocked_q, 0.08, harness.now.ros_ns, harness.now)
        harness.run(0.02, make_constant_policy(), active_inputs=("camera", "obstacles", "actions"))
    assert "from its command" in harness.supervisor.reason
    assert np.abs(np.array(harness.path) - blocked_q).max() > 0.1
    np.testing.assert_allclose(harness.path[-1], blocked_q, atol=1e-9)
    harness.assert_within_limits()
