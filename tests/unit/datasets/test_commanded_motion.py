import numpy as np
import pytest

from perception.config.rig import ControllerConfig, ToolConfig, load_rig
from perception.control import conversions
from perception.control.trajectory import JointTrajectory
from perception.datasets.commanded_motion import (
    get_command_topics,
    make_action_messages,
    read_commanded_trajectory,
    remap_command,
)
from perception.datasets.corrections import make_correction_message, read_correction_spans
from perception.datasets.episode_source import EndEffectorTrajectory
from perception.geometry import make_pose
from perception.robots.franka import FR3
from perception.ros_io.bags.reader import Bag
from perception.ros_io.messages import BOOL, FLOAT, build_message, make_header, pack_message
from perception.ros_io.topics import OPERATOR_ACTIONS_TOPIC
from perception.ros_io.transforms import make_pose_message
from perception.types import ActionChunk
from support.sensor_data import ARM_JOINT_NAMES, MS, T0, write_bag

RIG = load_rig()
MEASURED = EndEffectorTrajectory(
    T0, np.arange(5) / 10, np.array([make_pose((0.5, 0, 0.1))] * 5), np.full(5, 0.04)
)


def make_chunk(offset_ms, height, width):
    poses = np.array([make_pose((0.5, 0, z)) for z in (0.1, height, 0.9)])
    return ActionChunk(T0 + offset_ms * MS, np.array([0, 0.2, 0.4]), poses, np.full(3, width))


def pack_command(topic, content, offset_ms):
    return pack_message(RIG.resolve_topic(topic), content, T0 + offset_ms * MS)


def read_commands(tmp_path, messages, rig=RIG):
    return read_commanded_trajectory(Bag(write_bag(tmp_path / "bag", messages)), rig, MEASURED)


def test_action_chunks_round_trip_and_holds_use_measured_pose(tmp_path):
    chunks = (
        make_chunk(100, 0.2, 0.02),
        make_chunk(200, 0.3, 0.06),
        ActionChunk.make_hold(T0 + 350 * MS),
    )
    messages = [message for chunk in chunks for message in make_action_messages(chunk, RIG)]
    assert not {message.topic for message in messages} & set(get_command_topics(RIG))
    commanded = read_commands(tmp_path, messages)
    assert commanded.poses[:, 2, 3] == pytest.approx([0.1, 0.2, 0.3, 0.3, 0.1])
    assert commanded.widths == pytest.approx([0.04, 0, 0.08, 0.08, 0.08])


def test_actions_while_disabled_are_not_commands(tmp_path):
    _, action = make_action_messages(make_chunk(100, 0.2, 0), RIG)
    disabled = pack_command("perception/enabled", build_message(BOOL, False), 0)
    assert read_commands(tmp_path, [disabled, action]) is None


def test_damaged_action_is_skipped(tmp_path):
    enabled, action = make_action_messages(make_chunk(0, 0.2, 0), RIG)
    commanded = read_commands(tmp_path, [enabled, action, action._replace(data=action.data[:30])])
    assert commanded.poses[:, 2, 3] == pytest.approx([0.2] * 5)


def test_controller_target_pose_includes_tool_offset(tmp_path):
    controller = ControllerConfig(type="crisp", topic="target_pose")
    rig = RIG.model_copy(update={"controller": controller, "tool": ToolConfig(offset=(0, 0, 0.05))})
    target = make_pose_message(make_header(0, rig.base_frame), make_pose((0.5, 0, 0.3)))
    messages = [
        pack_command("target_pose", target, 150),
        pack_command(rig.gripper.topic, build_message(FLOAT, 0.0), 250),
    ]
    assert {(x.topic, x.type) for x in messages} < set(get_command_topics(rig).items())
    commanded = read_commands(tmp_path, map(remap_command, messages), rig)
    assert commanded.poses[:, 2, 3] == pytest.approx([0.1, 0.1, 0.35, 0.35, 0.35])
    assert commanded.widths == pytest.approx([0.04, 0.04, 0.04, 0, 0])


def test_joint_trajectory_is_sampled_between_its_points(tmp_path):
    states = np.zeros((2, 3, 7))
    states[:, 0] = FR3.home, FR3.home + 0.1
    trajectory = JointTrajectory(np.array([T0, T0 + 300 * MS]), states)
    content = conversions.build_trajectory_message(trajectory, ARM_JOINT_NAMES)
    commanded = read_commands(tmp_path, [pack_command(RIG.controller.topic, content, 0)])
    expected = FR3.forward_kinematics(trajectory.sample(T0 + 100 * MS * np.arange(5)))
    np.testing.assert_allclose(commanded.poses, expected, atol=1e-9)
    assert commanded.widths == pytest.approx(MEASURED.widths)


def test_operator_chunks_replace_those_of_policy_until_hand_back(tmp_path):
    messages = [
        message
        for offset_ms in range(0, 500, 100)
        for message in make_action_messages(make_chunk(offset_ms, 0.2, 0), RIG)
    ]
    joints, times = np.stack([FR3.home] * 2), np.array([0, 0.2])
    chunk = conversions.make_joint_chunk(RIG, T0 + 50 * MS, times, joints, None)
    for offset_ms, content in (
        (50, conversions.build_chunk_message(chunk, RIG.base_frame)),
        (150, conversions.build_chunk_message(ActionChunk.make_hold(T0 + 150 * MS), "")),
        *((x, conversions.build_hand_back_message(T0 + x * MS)) for x in (250, 310)),
    ):
        messages.append(remap_command(pack_command(OPERATOR_ACTIONS_TOPIC, content, offset_ms)))
    commanded = read_commands(tmp_path, sorted(messages, key=lambda x: x.received_ns))
    home_height = FR3.forward_kinematics(FR3.home)[2, 3]
    assert commanded.poses[:, 2, 3] == pytest.approx([0.2, home_height, 0.1, 0.2, 0.2])
    assert commanded.widths.tolist() == [0] * 5  # the operator left the gripper closed


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({-10: False}, ()),
        ({-10: True, 100: False, 300: True}, ((0, 0.1), (0.3, 0.4))),
        ({0: False, 450: True}, ()),
    ],
)
def test_correction_spans_are_clipped_to_episode(tmp_path, changes, expected):
    messages = [make_correction_message(x, T0 + offset * MS) for offset, x in changes.items()]
    messages += make_action_messages(make_chunk(500, 0.2, 0), RIG)
    assert read_correction_spans(Bag(write_bag(tmp_path / "bag", messages)), MEASURED) == expected
