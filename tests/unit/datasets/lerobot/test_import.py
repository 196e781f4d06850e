import json
import pickle
import re

import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from perception.config.rig import ToolConfig, load_rig
from perception.datasets.factory import open_episodes
from perception.errors import PerceptionError
from perception.geometry import get_rotation, make_pose
from perception.robots.franka import FR3
from perception.vision.nominal_camera import NOMINAL_POSE
from support.data import get_external_data_path
from support.lerobot_data import (
    CAMERA_KEY,
    JOINT_NAMES,
    JOINTS,
    LENGTH,
    POSES,
    WIDTHS,
    make_color,
    make_joint_state,
    make_state,
    read_episode,
    write_dataset,
    write_video,
)

POSITIONS, ROTATIONS = POSES[:, :3, 3], get_rotation(POSES)
FLANGE_POSES = FR3.forward_kinematics(JOINTS, "link8")
OPEN_FRACTIONS, MOTOR_NAMES = WIDTHS / 0.08, [f"motor_{index}" for index in range(8)]
EULER_NAMES = {"motors": ["x", "y", "z", "roll", "pitch", "yaw", "pad", "gripper"]}
TCP_NAMES = [f"tcp.{name}" for name in ["x", "y", "z", "r1", "r2", "r3", "r4", "r5", "r6"]]
METRE_GRIPPER = {"column": "observation.state[7]", "open": 0.08, "closed": 0, "max_width": 0.08}


def write_mapping(directory, **fields):
    (path := directory / "mapping.yaml").write_text(yaml.safe_dump({"dataset": "data"} | fields))
    return path


def assert_motion(path, poses=POSES, widths=WIDTHS):
    observations, labels = read_episode(open_episodes([path])[-1])
    np.testing.assert_allclose([x.hand.pose for x in observations], poses, atol=1e-5)
    np.testing.assert_allclose(labels.measured_trajectory.poses, poses, atol=1e-5)
    np.testing.assert_allclose([x.hand.width for x in observations], widths, atol=1e-6)


@pytest.mark.parametrize("dtype", ["video", "image"])
@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_each_version_gives_its_episodes_frames(tmp_path, version, dtype):
    episodes = open_episodes(
        [write_dataset(tmp_path, make_joint_state(), version, dtype=dtype)] * 2
    )
    assert len({episode.read_metadata().fingerprint for episode in episodes}) == len(episodes) == 2
    for index, episode in enumerate(episodes):
        metadata = episode.read_metadata()
        assert (metadata.has_depth, metadata.is_calibrated) == (False, False)
        assert (metadata.frame_count, metadata.camera_names) == (LENGTH, ("front",))
        observations, labels = read_episode(pickle.loads(pickle.dumps(episode)))
        assert (labels.instructions, labels.commanded_trajectory) == ((f"task {index}",), None)
        colors = [make_color(index, row) for row in range(LENGTH)]
        np.testing.assert_allclose([x.frames[0].color for x in observations], colors, atol=4)
        np.testing.assert_allclose(np.diff([x.stamp_ns for x in observations]), 1e8, atol=100)
        np.testing.assert_array_equal(observations[0].frames[0].pose, NOMINAL_POSE)
        assert observations[3].hand.width_rate == pytest.approx(-0.3, abs=1e-4)


@pytest.mark.parametrize(
    "features",
    [
        make_state(JOINTS, WIDTHS, names={"motors": [*MOTOR_NAMES[:7], "gripper"]}),
        make_state(JOINTS, WIDTHS, names=MOTOR_NAMES),
        make_state(JOINTS, WIDTHS),
        make_state(
            WIDTHS / 2,
            np.stack([JOINTS, 0 * JOINTS], 2).reshape(LENGTH, 14),
            names=["fr3_finger_joint1"]
            + [f"fr3_joint{n}.{kind}" for n in range(1, 8) for kind in ("pos", "vel")],
        ),
        {
            "observation.states.joint_state": (JOINTS, None),
            "observation.states.gripper_state": (np.c_[WIDTHS, -WIDTHS] / 2, None),
            "action": (0 * JOINTS, JOINT_NAMES),
        },
    ],
    ids=["open_x", "motors", "unnamed", "interleaved", "two_fingers"],
)
def test_joint_layouts_in_metres_are_detected(tmp_path, features):
    assert_motion(write_dataset(tmp_path, features))


def test_research3_plugin_pose_layout_is_detected(tmp_path):
    columns = POSITIONS, POSES[:, :3, 0], POSES[:, :3, 1], OPEN_FRACTIONS
    features = make_state(*columns, names=[*TCP_NAMES, "gripper.pos"])
    directory = write_dataset(tmp_path, features, robot_type="franka_research3")
    assert_motion(directory, widths=0.085 * OPEN_FRACTIONS)


@pytest.mark.parametrize("base", [(-0.66, 0, 0.912), (-0.75, 0, 0.912), (-0.6, 0, 0)])
def test_libero_world_poses_move_to_base_frame(tmp_path, base):
    initial_joints = [0, -0.161, 0, -2.4446, 0, 2.2268, np.pi / 4]
    poses = FR3.forward_kinematics(JOINTS - JOINTS[0] + initial_joints + 0.01)
    columns = poses[:, :3, 3] + base, get_rotation(poses).as_rotvec(), WIDTHS / 2, -WIDTHS / 2
    features = {"state": (np.column_stack(columns), ["state"])}
    assert_motion(write_dataset(tmp_path, features, "v2.0", "panda", ["image"], "image"), poses)


@pytest.mark.parametrize("prefix", ["", "observation.state."])
def test_droid_layout_has_robotiq_and_closed_fraction(tmp_path, prefix):
    episode = json.loads(get_external_data_path("droid/annotation/train/1.json").read_text())
    joints, flange, closed_fractions = (
        np.array(episode[f"observation.state.{name}_position"])[::40][:LENGTH]
        for name in ("joint", "cartesian", "gripper")
    )
    features = {f"{prefix}joint_position": (joints, None)}
    features[f"{prefix}gripper_position"] = closed_fractions, {"axes": ["gripper"]}
    cameras = ["wrist_left", "exterior_1_left", "exterior_2_left"]
    source = open_episodes([write_dataset(tmp_path, features, cameras=cameras)])[0]
    observations, labels = read_episode(source)
    assert len(observations[0].frames) == 3
    assert np.ptp(closed_fractions) > 0.3
    measured = labels.measured_trajectory
    np.testing.assert_allclose(measured.widths, 0.085 * (1 - closed_fractions), atol=1e-6)
    # The data set's own flange poses are an independent check of the joints' order and unit.
    flange_poses = make_pose(flange[:, :3], Rotation.from_euler("xyz", flange[:, 3:]))
    offsets = (np.linalg.inv(flange_poses) @ measured.poses)[:, :3, 3]
    np.testing.assert_allclose(offsets, [(0, 0, 0.155)] * LENGTH, atol=0.02)


@pytest.mark.parametrize(
    ("features", "robot_type", "expected"),
    [
        (make_joint_state(OPEN_FRACTIONS), "franka", "direction cannot be inferred"),
        (make_joint_state(0.08 - WIDTHS + 0.03), "franka", "direction cannot be inferred"),
        (make_joint_state(WIDTHS / 2), "franka", "direction cannot be inferred"),
        (make_joint_state(), "xarm7", "robot_type is 'xarm7'"),
        (make_joint_state(), None, r"(?s)robot_type is None.*joints: observation.state\[0:7]"),
        (make_state(np.degrees(JOINTS), WIDTHS), "franka", "No single feature"),
        (make_joint_state() | {"qpos": (JOINTS + 0.1, None)}, "franka", "No single feature"),
        (
            make_state(POSITIONS, np.tile([-3, 0, 1, 0], (LENGTH, 1)), WIDTHS, names=MOTOR_NAMES),
            "franka",
            "No single feature",
        ),
        (
            make_state(POSITIONS, ROTATIONS.as_euler("xyz"), 0 * WIDTHS, WIDTHS, names=EULER_NAMES),
            "franka",
            r"(?s)rotation format cannot.*\[7] gripper 0.03 to 0.08",
        ),
    ],
)
def test_ambiguous_layout_lists_keys_and_template(tmp_path, features, robot_type, expected):
    with pytest.raises(PerceptionError, match=expected) as error:
        open_episodes([write_dataset(tmp_path, features, robot_type=robot_type)])
    assert "observation.state: float32 [8]" in str(error.value)


def test_template_in_message_works_once_completed(tmp_path):
    directory = write_dataset(tmp_path / "data", make_joint_state(1 - OPEN_FRACTIONS))
    with pytest.raises(PerceptionError, match="episodes start at 0") as error:
        open_episodes([directory])
    template = str(error.value).partition("docs/lerobot.md):\n")[2]
    (path := tmp_path / "mapping.yaml").write_text(template)
    with pytest.raises(PerceptionError, match=r"gripper.*open"):
        open_episodes([path])
    path.write_text(template.replace("open: VALUE", "open: 0").replace("VALUE", "1"))
    assert_motion(path)
    path.rename(directory / "perception.yaml")
    assert_motion(directory)


@pytest.mark.parametrize(
    ("rotation_format", "values", "angle_unit"),
    [
        ("quaternion_xyzw", get_rotation(FLANGE_POSES).as_quat(), "rad"),
        ("quaternion_wxyz", get_rotation(FLANGE_POSES).as_quat()[:, [3, 0, 1, 2]], "rad"),
        ("euler_xyz", get_rotation(FLANGE_POSES).as_euler("xyz", degrees=True), "deg"),
        ("rotation_vector", get_rotation(FLANGE_POSES).as_rotvec(), "rad"),
    ],
)
def test_mapped_flange_pose_gives_fingertip_pose(tmp_path, rotation_format, values, angle_unit):
    millimetres = 1000 * (FLANGE_POSES[:, :3, 3] + (1, 2, 0.5))
    features = {"p": (millimetres, None), "r": (values, None), "gripper": (WIDTHS, None)}
    write_dataset(tmp_path / "data", features, robot_type="unknown")
    arm = {"position": "p", "rotation": "r", "rotation_format": rotation_format, "link": "link8"}
    arm |= {"length_unit": "mm", "angle_unit": angle_unit, "base_position": [1, 2, 0.5]}
    assert_motion(write_mapping(tmp_path, arm=arm))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"arm": {"joints": "state"}}, "names state, which is not a numeric feature"),
        ({"arm": {"joints": "observation.state"}}, "has 8 columns, but 7 are expected"),
        ({"arm": {"joints": "observation.state[2:9]"}}, "out of range"),
        ({"arm": {"joints": "observation.state[1:8]"}}, "outside a Franka's limits"),
        ({"arm": {"joints": "observation.state[a]"}}, r"expected KEY, KEY\[3]"),
        ({"arm": {"position": "observation.state[0:3]"}}, "all of `position`"),
        ({"gripper": METRE_GRIPPER | {"open": 0.04}}, "ranges from 0.03 to 0.08"),
        ({"cameras": ["top"]}, "names top, which is not a colour camera"),
        ({"cameras": {CAMERA_KEY: {"intrinsics": [50, 50, 32, 24]}}}, "both `intrinsics` and"),
        ({"episodes": "5:9"}, "selects none of the 2 episodes"),
        ({"dataset": "absent"}, "info.json is missing"),
    ],
)
def test_wrong_mapping_is_reported(tmp_path, fields, expected):
    write_dataset(tmp_path / "data", make_joint_state())
    with pytest.raises(PerceptionError, match=expected):
        read_episode(open_episodes([write_mapping(tmp_path, **fields)])[0])


def test_mapping_calibrates_wrist_camera_with_depth_video(tmp_path):
    directory = write_dataset(tmp_path / "data", make_joint_state(), "v2.1")
    info = json.loads((info_path := directory / "meta/info.json").read_text())
    depth_info = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
    depth_info = {f"video.{name}": x for name, x in depth_info.items()} | {"is_depth_map": True}
    info["features"]["depth"] = {"dtype": "video", "shape": [48, 64, 1], "info": depth_info}
    info_path.write_text(json.dumps(info))
    depth = np.tile(np.r_[0, np.linspace(0.3, 2, 63)], (48, 1))
    codes = (4095 * np.log((depth + 3.5) / 3.51) / np.log(13.5 / 3.51)).round().clip(0).astype("u2")
    options = {"x265-params": "lossless=1:log-level=none"}
    path = directory / "videos/chunk-000/depth/episode_000001.mp4"
    write_video(path, [codes] * LENGTH, "libx265", "gray12le", options)
    pose = {"translation": [0.05, 0, 0], "rotation_xyzw": [0, 0, 0, 1], "parent": "fr3_hand"}
    cameras = {CAMERA_KEY: {"intrinsics": [50, 51, 32, 24], "pose": pose, "depth": "depth"}}
    (episode,) = open_episodes([write_mapping(tmp_path, cameras=cameras, episodes="1:")])
    assert (episode.read_metadata().has_depth, episode.read_metadata().is_calibrated) == (
        True,
        True,
    )
    frame = read_episode(episode)[0][-1].frames[0]
    np.testing.assert_allclose(frame.depth * frame.depth_scale, depth, atol=0.001)
    expected_pose = FR3.forward_kinematics(JOINTS[-1], "hand") @ make_pose((0.05, 0, 0))
    np.testing.assert_allclose(frame.pose, expected_pose, atol=1e-5)
    assert frame.intrinsics.fy == 51


def test_rig_gives_tool_offset(tmp_path):
    rig = load_rig().model_copy(update={"tool": ToolConfig(offset=(0, 0, 0.1))})
    episode = open_episodes([write_dataset(tmp_path, make_joint_state())], rig)[0]
    assert episode.read_tool_offset() == (0, 0, 0.1)
    assert episode.read_metadata() != open_episodes([tmp_path])[0].read_metadata()
    poses = read_episode(episode)[1].measured_trajectory.poses
    np.testing.assert_allclose(poses, POSES @ make_pose((0, 0, 0.1)), atol=1e-5)


@pytest.mark.parametrize(
    ("pattern", "content", "expected"),
    [
        ("meta/info.json", b"{", "Cannot read .*info.json"),
        ("meta/info.json", b"{}", "codebase_version: Field required"),
        ("meta/episodes.jsonl", b"", "lists no episodes"),
        ("meta/episodes.jsonl", b'{"episode_index": 0}', "lacks 'length'"),
        ("meta/episodes.jsonl", b'{"episode_index": 0, "length": 9}', "has 6 rows of episode 0"),
        ("data/*/*0.parquet", b"PAR1", "Cannot read .*parquet"),
        ("videos/*/*/*0.mp4", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("videos/*/*/*0.mp4", b"\0" * 99, "Cannot read .*mp4"),
    ],
)
def test_damaged_file_is_reported(tmp_path, pattern, content, expected):
    (path,) = write_dataset(tmp_path, make_joint_state(), "v2.1").glob(pattern)
    path.write_bytes(content)
    with pytest.raises(PerceptionError, match=expected):
        read_episode(open_episodes([tmp_path])[0])


def test_short_or_missing_video_is_reported(tmp_path):
    first, second = sorted(write_dataset(tmp_path, make_joint_state(), "v2.1").rglob("*.mp4"))
    write_video(first, [make_color(0, 0)] * 3)
    second.unlink()
    episodes = open_episodes([tmp_path])
    with pytest.raises(PerceptionError, match=r"has no frame at 0\.300 s"):
        read_episode(episodes[0])
    with pytest.raises(PerceptionError, match=re.escape(f"lacks the file {second}")):
        episodes[1].read_metadata()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v20_gr1", "'GR1ArmsOnly'.*v2.0, 5 episodes, 2096 frames.*egoview/.*is missing.*44]"),
        ("v30_reachy", "'reachy2'.*No colour camera.*v3.0, 3 episodes, 899 frames.*is missing"),
    ],
)
def test_other_robots_get_accurate_description(name, expected):
    with pytest.raises(PerceptionError, match=f"(?s){expected}"):
        open_episodes([get_external_data_path(f"lerobot/{name}")])


def test_external_videos_and_task_table_are_read(tmp_path, caplog):
    directory = str(get_external_data_path("lerobot/v20_gr1"))
    arm = {"joints": "observation.state[0:7]"}  # the GR1's left arm, within a Franka's limits
    path = write_mapping(tmp_path, dataset=directory, arm=arm, gripper="none")
    observations, labels = read_episode(open_episodes([path])[0])
    assert (len(observations), observations[0].frames[0].color.shape) == (416, (256, 256, 3))
    assert labels.instructions == ("pick the squash from the counter and place it in the plate",)
    assert "ignoring observation.images.egoview" in caplog.text


def test_flag_columns_give_correction_spans_and_failure_warning(tmp_path):
    flags = {"intervention": [0, 1, 1, 0, 0, 1], "is_episode_successful": [0] * LENGTH}
    features = make_joint_state() | {key: (np.array(x), None) for key, x in flags.items()}
    labels = read_episode(open_episodes([write_dataset(tmp_path, features)])[0])[1]
    np.testing.assert_allclose(labels.correction_spans, [(0.1, 0.2), (0.5, 0.5)], atol=1e-6)
    assert "failure" in labels.warnings[0]
