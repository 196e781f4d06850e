"""A wider and longer gripper, added as docs/adding-a-gripper.md describes."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from perception.calibration.surfaces import mask_near_arm
from perception.config.rig import Rig, load_rig
from perception.control.collision import CollisionMonitor
from perception.control.constraints import ConstraintChecker
from perception.control.obstacle_map import Obstacles
from perception.control.self_filter import SelfFilter
from perception.geometry import transform_points
from perception.robots.franka import FR3, FRANKA_HAND, PANDA
from perception.robots.registry import GRIPPER_MODELS, get_robot_model
from perception.robots.shapes import PartShape
from perception.sensors.arm_state import ArmStateBuffer
from perception.sensors.joints import JointReader
from perception.types import ActionChunk, EndEffectorState
from support import recordings
from support.sensor_data import ARM_JOINT_NAMES, T0, make_joint_state, make_sensors_config
from support.supervisor_harness import SupervisorHarness, make_constant_policy

GUIDE = Path(__file__).parents[3] / "docs/adding-a-gripper.md"
DOWNWARD_VELOCITY = np.linalg.pinv(FR3.compute_jacobian(FR3.home)[1]) @ (0, 0, -0.1, 0, 0, 0)


def load_guide_example():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1], namespace)
    return namespace["WIDE_GRIPPER"]


WIDE_GRIPPER = load_guide_example()


@pytest.fixture(autouse=True)
def register_gripper(monkeypatch):
    monkeypatch.setitem(GRIPPER_MODELS, "wide_gripper", WIDE_GRIPPER)


def make_rig(gripper_model="wide_gripper", **overrides):
    return Rig.model_validate(
        load_rig().model_dump() | {"gripper_model": gripper_model} | overrides
    )


def to_base_frame(points):
    """From the wide gripper's frame `hand`, with the arm at home."""
    hand = make_rig().robot_model.forward_kinematics(FR3.home, "hand")
    return transform_points(hand, np.array(points, float))


def test_rig_selects_arm_and_gripper(tmp_path):
    make_rig(robot="panda").save(path := tmp_path / "rig.yaml")
    robot = load_rig(path).robot_model
    assert robot is get_robot_model("panda", "wide_gripper")
    assert robot.limits is PANDA.limits
    assert robot.gripper is WIDE_GRIPPER
    assert load_rig().robot_model is make_rig("franka_hand").robot_model is FR3


def test_tcp_and_default_width_follow_gripper():
    rig = make_rig()
    state = ArmStateBuffer(rig.tool.pose, rig.robot_model).compute_end_effector_state(T0, FR3.home)
    in_flange = np.linalg.inv(FR3.forward_kinematics(FR3.home, "link8")) @ state.pose
    np.testing.assert_allclose(in_flange[:3], np.c_[np.eye(3), (0, 0, 0.21)], atol=1e-12)
    assert state.width == 0.14


def test_supervisor_moves_gripper_tcp_to_target():
    harness = SupervisorHarness(gripper_model="wide_gripper")
    robot = harness.rig.robot_model
    target = robot.forward_kinematics(FR3.home + 0.05)
    harness.run(2, lambda ns: ActionChunk(ns, np.array([0.2]), target[None], np.array([0.14])))
    np.testing.assert_allclose(robot.forward_kinematics(harness.path[-1]), target, atol=1e-3)


@pytest.mark.parametrize(
    ("gripper_model", "width", "expected"),
    [
        ("franka_hand", 0.051, [0.08]),
        ("wide_gripper", 0.051, [0]),
        ("wide_gripper", 0.08, []),
        ("wide_gripper", 0.09, [0.14]),
    ],
)
def test_close_and_open_thresholds_follow_max_width(gripper_model, width, expected):
    harness = SupervisorHarness(gripper_model=gripper_model)
    harness.run(0.2, make_constant_policy((0, 0, 0), width=width))
    assert harness.gripper_commands == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, 0.105),
        ({"gripper_model": None}, 0.02),
        (
            {
                "gripper_joint": {
                    "name": "fr3_jaw_joint",
                    "open": 0.35,
                    "closed": 0,
                    "max_width": 0.1,
                }
            },
            0.05,
        ),
    ],
)
def test_width_is_read_from_selected_joints(overrides, expected):
    rig = make_rig(**overrides)
    topic = rig.resolve_topic(rig.joint_states[0])
    names = [*ARM_JOINT_NAMES, "fr3_jaw_joint", "fr3_finger_joint1"]
    state = make_joint_state(T0, [*FR3.home, 0.175, 0.01], names).decode()
    assert JointReader(rig).read_state(topic, state)[1] == pytest.approx(expected)


def test_bag_gives_gripper_tcp_and_width_from_unlisted_topic(tmp_path):
    messages = recordings.record_scene() + recordings.record_joints(recordings.make_arm)
    messages += recordings.record_joints(lambda seconds: {"jaw_joint": 0.175}, "/jaw/joint_states")
    changes = {"gripper_model": "wide_gripper", "joint_states": ("/joint_states", "/missing")}
    recording = recordings.open_recording(
        tmp_path, messages, make_sensors_config().model_copy(update=changes)
    )
    hand = list(recording)[-1].hand
    (trajectory,) = recording.compute_trajectories().values()
    robot = get_robot_model("fr3", "wide_gripper")
    expected = [robot.forward_kinematics(recordings.compute_angles(seconds)) for seconds in (0, 1)]
    np.testing.assert_allclose([trajectory.poses[0], hand.pose], expected, atol=1e-6)
    np.testing.assert_allclose([hand.width, *trajectory.widths], 0.105)


@pytest.mark.parametrize(("gripper_model", "is_own"), [("wide_gripper", True), (None, False)])
def test_self_filter_covers_body_and_fingers(gripper_model, is_own):
    rig = make_rig(gripper_model)
    points = to_base_frame([(0, 0.13, 0.11), (0, -0.13, 0.11), (0, 0.095, 0.2), (0, 0, 0.35)])
    poses = rig.robot_model.compute_part_poses(FR3.home)
    distances = SelfFilter(rig.robot_model, rig.tool).compute_arm_distances(poses, points, 0.02)
    assert (distances < 0.02).tolist() == [is_own] * 3 + [False]
    is_masked = mask_near_arm(rig.robot_model, points, FR3.home, 0)
    assert is_masked.tolist() == [is_own] * 3 + [False]


@pytest.mark.parametrize(("width", "is_held"), [(0.1, True), (0.14, False)])
def test_object_wider_than_franka_hand_is_held(width, is_held):
    rig, points = make_rig(), to_base_frame([(0, y, 0.2) for y in np.linspace(-0.05, 0.05, 11)])
    self_filter = SelfFilter(rig.robot_model, rig.tool)
    poses = rig.robot_model.compute_part_poses(FR3.home)
    self_filter.update_grasp(EndEffectorState(np.eye(4), width, 0.0), poses, points, 0.03)
    assert self_filter.is_held(poses, points).tolist() == [is_held] * 11


@pytest.mark.parametrize(
    ("position", "part"), [((0, 0.095, 0.2), "a finger"), ((0.03, 0.125, 0.11), "the hand")]
)
def test_keep_out_box_applies_to_gripper_shape(position, part):
    centre = to_base_frame([position])[0]
    keep_out = {"post": {"min": tuple(centre - 0.002), "max": tuple(centre + 0.002)}}
    violations = [
        ConstraintChecker(make_rig(name, keep_out=keep_out)).find_violation(FR3.home[None])
        for name in ("wide_gripper", "franka_hand")
    ]
    assert violations == [f"{part} is at the keep-out box post", None]


def test_longer_fingers_reach_table_first():
    target = FR3.forward_kinematics(FR3.home)
    target[:3, 3] = 0.5, 0, 0.18
    q = FR3.inverse_kinematics(target, FR3.home, iterations=20)
    violations = [
        ConstraintChecker(make_rig(name, table=0.1)).find_violation(q[None])
        for name in ("wide_gripper", "franka_hand")
    ]
    assert violations == ["a finger is at the table", None]


@pytest.mark.parametrize(
    ("gripper_model", "position", "is_intruder", "expected"),
    [
        ("wide_gripper", (0, 0.11, 0.135), False, "the hand"),
        ("wide_gripper", (0, 0.055, 0.135), False, None),  # between the open fingers
        ("wide_gripper", (0, 0.09, 0.25), True, "the gripper"),
        ("franka_hand", (0, 0.11, 0.135), False, None),
        ("franka_hand", (0, 0.09, 0.25), True, None),
    ],
)
def test_obstacle_stop_follows_gripper_shape(gripper_model, position, is_intruder, expected):
    monitor = CollisionMonitor(make_rig(gripper_model))
    points = to_base_frame(np.add(position, np.outer((-1, 0, 1), (0.002, 0, 0))))
    monitor.obstacles = Obstacles(T0, points, np.full(3, is_intruder))
    reason = monitor.compute_speed_limit(FR3.home, DOWNWARD_VELOCITY).stop_reason
    assert (reason and reason.partition(" is approaching")[0]) == expected


def test_shape_from_boxes_has_enclosing_spheres_and_no_inner_faces():
    shape = PartShape.from_boxes(((0, 0, 0), (0.1, 0.3, 0.05)), ((0, 0, 0.05), (0.1, 0.3, 0.08)))
    points, normals = shape.hulls[:, :3], shape.hulls[:, 3:]
    distances = np.linalg.norm(points[:, None] - shape.spheres[:, :3], axis=2)
    assert (distances <= shape.spheres[:, 3] + 1e-9).any(1).all()
    assert (((points - (0.05, 0.15, 0.04)) * normals).sum(1) >= 0.04 - 1e-9).all()


@pytest.mark.parametrize(
    "change", [{"max_width": 80}, {"tcp_offset": 0.05}, {"finger_breadth": 0}, {"joints": ()}]
)
def test_implausible_gripper_is_rejected(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        replace(FRANKA_HAND, **change)
