import numpy as np
import pytest

from perception.config.rig import GripperJoint
from perception.errors import InputError, PerceptionError
from perception.robots.franka import FR3, FRANKA_HAND
from perception.robots.names import find_wrist_link, parse_robot_model
from perception.sensors.joints import JointReader
from support import sensor_data
from support.recordings import (
    assert_expected_observations,
    compute_width,
    make_arm,
    make_fingers,
    make_robot,
    open_recording,
    record_joints,
    record_scene,
    sort_messages,
)

ZERO_FINGERS = {"fr3_finger_joint1": 0, "fr3_finger_joint2": 0}
GRIPPER = record_joints(make_fingers, "/gripper/joint_states", 50)


def make_sensors(**changes):
    return sensor_data.make_sensors_config().model_copy(update=changes)


def make_stale_state(seconds):
    return make_arm(seconds) | ZERO_FINGERS


@pytest.mark.parametrize(
    ("prefix", "base_frame"),
    [
        ("fr3v2_1_", "fr3v2_1_link0"),
        ("fp3_", "fp3_link0"),
        ("panda_2_", "panda_2_link0"),
        ("arm_", "arm_link0"),
        ("", "link0"),
        ("fr3_", "robot1/fr3_link0"),
    ],
)
def test_discovery_reads_any_prefix(tmp_path, prefix, base_frame):
    messages = record_scene(base_frame) + record_joints(lambda t: make_robot(t, prefix))
    assert_expected_observations(open_recording(tmp_path, messages))


@pytest.mark.parametrize("has_rig", [True, False])
@pytest.mark.parametrize(
    ("prefix", "other"), [("right_fr3_", "left_fr3_"), ("fr3_", "leader_fr3_"), ("fr3_", "panda_")]
)
def test_base_frame_selects_one_of_two_arms(tmp_path, prefix, other, has_rig):
    messages = record_scene(f"{prefix}link0") + record_joints(lambda t: make_robot(5 - t, other))
    messages += record_joints(lambda t: make_robot(t, prefix))
    sensors = make_sensors(base_frame=f"{prefix}link0") if has_rig else None
    assert_expected_observations(open_recording(tmp_path, messages, sensors))


def test_gripper_of_another_arm_is_not_read(tmp_path):
    joints = record_joints(lambda t: make_arm(t) | make_robot(t, "leader_fr3_"))
    recording = open_recording(tmp_path, record_scene() + joints)
    assert_expected_observations(recording, widths=FRANKA_HAND.max_width)


def test_discovery_reports_both_arms_linked_to_camera(tmp_path):
    joints = record_joints(lambda t: make_robot(t, "a_fr3_") | make_robot(0, "b_fr3_"))
    link = sensor_data.make_static_tf(("a_fr3_link0", "b_fr3_link0", np.eye(4)))
    with pytest.raises(PerceptionError, match=r"a_fr3_link0 on .*b_fr3_link0 on"):
        open_recording(tmp_path, [*record_scene("a_fr3_link0"), link, *joints])


def test_base_frame_of_an_absent_arm_is_rejected(tmp_path):
    messages = record_scene("left_fr3_link0") + record_joints(lambda t: make_robot(t, "right_fr3_"))
    with pytest.raises(
        PerceptionError, match=r"needs the joints left_fr3_joint1.*right_fr3_joint1"
    ):
        list(open_recording(tmp_path, messages, make_sensors(base_frame="left_fr3_link0")))


@pytest.mark.parametrize(
    ("joint", "expected"),
    [
        ("left_fr3v2_1_joint1", "fr3"),
        ("fer_joint1", "panda"),
        ("panda_1_joint1", "panda"),
        ("fp3_joint1", "fp3"),
        ("transfer_joint1", "default"),
    ],
)
def test_parse_robot_model_never_substitutes_another_model(joint, expected):
    assert parse_robot_model(joint, "default") == expected


@pytest.mark.parametrize(
    ("frame", "base_frame", "expected"),
    [
        ("arm_hand", "arm_link0", "hand"),
        ("fp3_hand_tcp", "fp3_link0", "hand_tcp"),
        ("fr3_link8", "base", "link8"),
        ("right_fr3_hand", "left_fr3_link0", None),
        ("robotiq_hand", "fr3_link0", None),
    ],
)
def test_find_wrist_link_matches_only_configured_arm(frame, base_frame, expected):
    assert find_wrist_link(frame, base_frame) == expected


def test_robotiq_knuckle_gives_the_width(tmp_path):
    def make_knuckle(seconds):
        return {"tool_robotiq_85_left_knuckle_joint": 0.7929 * (1 - compute_width(seconds) / 0.085)}

    joints = record_joints(make_arm) + record_joints(make_knuckle, "/gripper/joint_states")
    assert_expected_observations(open_recording(tmp_path, record_scene() + joints))


def test_unknown_gripper_is_reported_unless_configured(tmp_path):
    joints = record_joints(lambda t: make_arm(t) | {"finger_joint": 0.7 - 5 * compute_width(t)})
    messages = record_scene() + joints
    with pytest.raises(PerceptionError, match=r"finger_joint on /joint_states.*gripper_joint"):
        open_recording(tmp_path, messages)
    list(recording := open_recording(tmp_path, messages, sensor_data.make_sensors_config()))
    assert "ignored: finger_joint" in recording.warnings[-1]
    gripper = GripperJoint(name="finger_joint", open=0, closed=0.7, max_width=0.14)
    sensors = make_sensors(gripper_joint=gripper)
    assert_expected_observations(open_recording(tmp_path, messages, sensors))


@pytest.mark.parametrize(
    "joints",
    [
        record_joints(lambda t: dict.fromkeys(make_arm(0), 0), "/torques", 5) + record_joints(),
        record_joints(lambda t: make_robot(t + 0.2), "/target_joint", 5) + record_joints(),
        record_joints(lambda t: make_robot(max(t - 0.02, 0)), "/merged", 30) + record_joints(),
        record_joints(make_stale_state) + GRIPPER,
        record_joints(make_arm, "/arm") + record_joints(make_stale_state, period_ms=30) + GRIPPER,
        record_joints(lambda t: dict(zip(make_arm(0), [0, 0, 0, -1.6, 0, 2.5, 0], strict=True)))
        + record_joints(topic="/arm", period_ms=20),
    ],
    ids=["torques", "commands", "republished", "stale", "stale_merge", "default_arm"],
)
def test_discovery_selects_the_measured_state(tmp_path, joints):
    assert_expected_observations(open_recording(tmp_path, record_scene() + joints))


def test_discovery_prefers_measured_width_over_default(tmp_path):
    messages = record_scene() + record_joints(make_stale_state) + GRIPPER
    assert_expected_observations(
        open_recording(tmp_path, messages, sensor_data.make_sensors_config())
    )


@pytest.mark.parametrize(
    "make_state",
    [lambda t: make_robot(t + 0.05), lambda t: make_robot(0), lambda t: make_fingers(0)],
    ids=["leader", "idle_arm", "idle_gripper"],
)
def test_discovery_reports_conflicting_topics(tmp_path, make_state):
    messages = record_scene() + record_joints(topic="/a") + record_joints(make_state, "/b", 5)
    with pytest.raises(PerceptionError, match=r"sources disagree\. The candidates: /a, /b"):
        open_recording(tmp_path, messages)


@pytest.mark.parametrize(
    ("make_state", "topic", "expected"),
    [
        (lambda t: make_arm(t + 1), "/other", "arm's joints on /joint_states and /other"),
        (lambda t: make_arm(t + 0.2), "/joint_states", "arm's joints on /joint_states"),
        (lambda t: ZERO_FINGERS, "/joint_states", "finger joints on /joint_states"),
    ],
)
def test_reader_reports_two_live_sources(make_state, topic, expected):
    reader = JointReader(make_sensors(joint_states=("/joint_states", "/other")))
    messages = sort_messages(record_joints() + record_joints(make_state, topic, 30))
    with pytest.raises(InputError, match=expected):
        [reader.read_state(message.topic, message.decode()) for message in messages]


def test_reader_accepts_discontinuities_and_reads_one_of_two_equal_topics():
    def make_state(seconds):
        return make_robot(seconds % 0.7)

    reader = JointReader(make_sensors(joint_states=("/joint_states", "/merged")))
    messages = sort_messages(record_joints(make_state) + record_joints(make_state, "/merged", 30))
    topics = {m.topic for m in messages if reader.read_state(m.topic, m.decode())[0] is not None}
    assert (topics, reader.arm_names) == ({"/joint_states"}, sensor_data.ARM_JOINT_NAMES)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([*np.degrees(FR3.home), 0.04, 0.04], "in radians"),
        ([*FR3.home, 40, 40], "width outside 0 to 0.2 m"),
        ([*FR3.home, 0.04], "9 names but 8 positions"),
    ],
)
def test_reader_rejects_implausible_positions(positions, expected):
    state = sensor_data.make_joint_state(sensor_data.T0, positions, list(make_robot(0))).decode()
    with pytest.raises(InputError, match=f"/joint_states: .*{expected}"):
        JointReader(sensor_data.make_sensors_config()).read_state("/joint_states", state)


def test_reader_accepts_finger_names_without_positions():
    state = sensor_data.make_joint_state(sensor_data.T0, FR3.home, list(make_robot(0))).decode()
    q, width = JointReader(sensor_data.make_sensors_config()).read_state("/joint_states", state)
    assert (q.tolist(), width) == (FR3.home.tolist(), None)
