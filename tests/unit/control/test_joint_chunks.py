from dataclasses import replace

import numpy as np
import pytest

from perception.config.rig import ToolConfig, load_rig
from perception.control import conversions
from perception.errors import InputError
from perception.robots.franka import FR3
from perception.ros_io.messages import pack_message
from support.sensor_data import T0
from support.supervisor_harness import SupervisorHarness, make_joint_policy

RIG = load_rig().model_copy(update={"tool": ToolConfig(offset=(0, 0, 0.1))})


def build_message(joints, widths=(0.02, 0.03)):
    chunk = conversions.make_joint_chunk(RIG, T0, np.array([0.1, 0.2]), joints, np.array(widths))
    return pack_message("/t", conversions.build_chunk_message(chunk, RIG.base_frame), 0).decode()


def test_arm_reaches_joint_target():
    harness, offset = SupervisorHarness(), np.array([0.5, 0.3, -0.5, 0.2, 0.1, 0.2, -0.4])
    harness.run(2.5, make_joint_policy(offset))
    np.testing.assert_allclose(harness.path[-1], FR3.home + offset, atol=1e-3)
    harness.assert_within_limits()


def test_elbow_respects_speed_while_hand_is_still():
    harness = SupervisorHarness(speed=0.05)
    harness.run(1, make_joint_policy((1, 0, -0.7, 0, -0.5, 0, 0.5)))
    links = FR3.compute_link_poses(np.array(harness.path[::10]))[..., :3, 3]
    assert 0.04 < 100 * np.linalg.norm(np.diff(links, axis=0), axis=-1).max() < 0.06


def test_joint_target_outside_workspace_is_clamped():
    harness = SupervisorHarness(workspace={"min": (0.2, -0.1, 0.005), "max": (0.8, 0.1, 0.6)})
    harness.run(2.5, make_joint_policy((0.8, 0, 0, 0, 0, 0, 0)))
    assert harness.supervisor.enabled
    assert FR3.forward_kinematics(harness.path[-1])[1, 3] == pytest.approx(0.1, abs=0.004)
    harness.assert_within_limits()


def test_joint_target_past_limit_is_clamped():
    harness = SupervisorHarness()
    harness.run(2.5, make_joint_policy((0, 0, 0, 0, 0, 0, 3)))
    assert harness.path[-1][6] == pytest.approx(FR3.limits.upper[6] - 0.05, abs=0.02)
    harness.assert_within_limits()


def test_keep_out_box_blocks_joint_chunk():
    box = {"min": (0.1, 0.2, 0.3), "max": (0.4, 0.3, 0.7)}
    harness = SupervisorHarness(keep_out={"shelf": box})
    harness.run(3, make_joint_policy((0.8, 0, 0, 0, 0, 0, 0)))
    assert "keep-out box shelf" in harness.supervisor.reason
    points = FR3.compute_surface_points(harness.path[-1], False)[0]
    assert not ((points > box["min"]) & (points < box["max"])).all(1).any()


def test_obstacle_stops_joint_chunk():
    harness = SupervisorHarness()
    harness.obstacle_points = np.mgrid[0.1:0.4:0.01, 0.25:0.26:1, 0.4:0.8:0.01].reshape(3, -1).T
    harness.run(3, make_joint_policy((0.8, 0, 0, 0, 0, 0, 0)))
    assert "approaching an obstacle" in harness.supervisor.reason
    assert FR3.compute_surface_points(harness.path[-1], False)[0][:, 1].max() < 0.21


@pytest.mark.parametrize(
    ("angle", "reason"), [(np.nan, "NaN"), (np.inf, "infinity"), (45, "use radians")]
)
def test_invalid_joint_angle_stops_arm(angle, reason):
    harness = SupervisorHarness()
    harness.run(0.1, make_joint_policy((angle, 0, 0, 0, 0, 0, 0)))
    assert reason in harness.supervisor.reason
    assert harness.sent_count == 0


def test_joint_message_is_read_by_name():
    joints = FR3.home + np.array([[0.0], [0.1]])
    message = build_message(joints)
    for values in (message.joint_names, *(point.transforms for point in message.points)):
        values.reverse()
    chunk = conversions.read_action_chunk(message, RIG)
    np.testing.assert_array_equal(chunk.joints, joints)
    np.testing.assert_allclose(chunk.poses, FR3.forward_kinematics(joints) @ RIG.tool.pose)
    assert (chunk.widths.tolist(), chunk.is_width_continuous) == ([0.02, 0.03], True)


def test_message_without_gripper_sends_no_gripper_command():
    message = build_message(np.stack([FR3.home + 0.1] * 2))
    for values in (message.joint_names, *(point.transforms for point in message.points)):
        values.pop()
    harness = SupervisorHarness()
    chunk = conversions.read_action_chunk(message, RIG)
    harness.run(0.2, lambda stamp: replace(chunk, stamp_ns=stamp))
    assert harness.sent_count > 0
    assert harness.gripper_commands == []


@pytest.mark.parametrize("name", ["elbow", "fr3_joint2", "tcp", "gripper"])
def test_wrong_joint_name_is_rejected(name):
    message = build_message(np.stack([FR3.home] * 2))
    message.joint_names[0] = name
    with pytest.raises(InputError, match="it needs tcp, or fr3_joint1 to fr3_joint7"):
        conversions.read_action_chunk(message, RIG)
