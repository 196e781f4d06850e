import json

import numpy as np
import pytest
import yaml

from perception.config.rig import load_rig
from perception.errors import PerceptionError
from perception.intrinsics import Intrinsics
from perception.nodes.dds import get_dds_environment
from perception.ros_io.camera_info import from_config
from support.data import ROOT, get_external_data_path

REALSENSE = (ROOT / "launch/rigs/realsense.yaml").read_text()
SIM = (ROOT / "launch/rigs/sim.yaml").read_text()
INLINE_POSE = "pose: {translation: [1, 0, 0.5], rotation_xyzw: [0, 0, 0, 1]}"


def load_rig_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "rig.yaml").write_bytes(text.encode(encoding))
    return load_rig(tmp_path / "rig.yaml")


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("launch/rigs/*.yaml")), ids=lambda path: path.stem
)
def test_bundled_rigs_round_trip(path, tmp_path):
    rig = load_rig(path)
    rig.save(tmp_path / "copy.yaml")
    assert load_rig(tmp_path / "copy.yaml") == rig
    assert rig.simulated == (path.stem in ("sim", "gazebo"))
    assert get_dds_environment(rig)["FASTRTPS_DEFAULT_PROFILES_FILE"].endswith("host.xml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_rig_accepts_windows_encodings(tmp_path, encoding):
    windows = load_rig_text(tmp_path, REALSENSE.replace("\n", "\r\n"), encoding)
    assert windows == load_rig_text(tmp_path, REALSENSE)


def test_load_rig_parses_exponent_without_decimal_point(tmp_path):
    rig = load_rig_text(tmp_path, REALSENSE + "    depth_scale: 2e-4\n")
    assert rig.cameras["front"].depth_scale == 0.0002


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("robot: fr3", "robot: ur5", "robot: unknown robot model 'ur5'; the models are fr3, panda"),
        ("robot: fr3", "robot: fr3\ngripper_model: x", "gripper_model: unknown gripper model 'x'"),
        ("robot: fr3", "robot: fr3\nhome: [0, 0]", "`home` needs 7 joint angles, but has 2"),
        ("frame: fr3_link0", "frame: world", "start at its link0"),
        ("workspace:", "work_space:", "unknown key 'work_space'; the keys are .*workspace"),
        ("  front:", "  front: {color: /a}\n  front:", "front appears twice"),
        ("[0.7, 0.35, 0.6]", "[700, 350, 600]", "in metres"),
        ("[0.7, 0.35, 0.6]", "[0.1, 0.35, 0.6]", "min must be below"),
        ("[0.7, 0.35, 0.6]", "[0,7, 0,35, 0,6]", "workspace.max"),
        ("[0.7, 0.35, 0.6]", "[.nan, 0.35, 0.6]", "finite"),
        ("[0.7, 0.35, 0.6]", "[yes, 0.35, 0.6]", "max cannot be true or false"),
        ("color/image_raw\n    depth", "color/image raw\n    depth", "not a ROS name"),
        ("aligned_depth_to_color", "color", "given for two images"),
        ("pose: tf", INLINE_POSE.replace("0, 1]", "0, 0]"), "quaternion has length 1"),
        ("pose: tf", INLINE_POSE.replace("0.5", "500"), "not millimetres"),
        ("pose: tf", "pose: missing.calib", "Cannot read .*missing.calib"),
        ("  type: joint", "\ttype: joint", "not valid YAML"),
        ("robot: fr3", "robot: fr3\nsimulated: true", "a simulated rig needs a namespace"),
        (REALSENSE, "", "has none"),
    ],
    ids=range(19),
)
def test_load_rig_reports_invalid_field(tmp_path, old, new, expected_message):
    with pytest.raises(PerceptionError, match=expected_message):
        load_rig_text(tmp_path, REALSENSE.replace(old, new))


@pytest.mark.parametrize("key", ["topic: ", "color: ", "joint_states: "])
def test_simulated_rig_rejects_absolute_topic(tmp_path, key):
    with pytest.raises(PerceptionError, match="without a leading slash"):
        load_rig_text(tmp_path, SIM.replace(key, f"{key}/"))


@pytest.mark.parametrize(
    ("kind", "parent"), [("eye_in_hand", "fr3_hand"), ("eye_on_base", "fr3_link0")]
)
def test_load_rig_reads_pose_from_relative_hand_eye_file(tmp_path, kind, parent):
    frames = {"robot_base_frame": "fr3_link0", "robot_effector_frame": "fr3_hand"}
    calibration = {
        "parameters": {
            "name": "n",
            "calibration_type": kind,
            "tracking_base_frame": "cam",
            **frames,
        },
        "transform": {
            "translation": {"z": 0.3, "y": 0.2, "x": 0.1},
            "rotation": {"w": 0.0, "x": 1.0, "y": 0.0, "z": 0.0},
        },
    }
    (tmp_path / "eye.calib").write_text(yaml.safe_dump(calibration))
    extrinsics = (
        load_rig_text(tmp_path, REALSENSE.replace("pose: tf", "pose: eye.calib"))
        .cameras["front"]
        .pose
    )
    assert (extrinsics.parent, extrinsics.child) == (parent, "cam")
    np.testing.assert_allclose(
        extrinsics.pose[:3], [[1, 0, 0, 0.1], [0, -1, 0, 0.2], [0, 0, -1, 0.3]], atol=1e-12
    )


def test_save_inlines_calibration_files(tmp_path):
    rig = load_rig_text(
        tmp_path,
        f"{REALSENSE}    intrinsics: {get_external_data_path('calibration/camera_info.yaml')}\n",
    )
    rig.save(tmp_path / "copy.yaml")
    assert "438.783367" in (tmp_path / "copy.yaml").read_text()
    assert load_rig(tmp_path / "copy.yaml") == rig


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"home": [0, -45, 0, -135, 0, 90, 45]}, "give it in radians"),
        ({"tool": {"offset": [0, 0, 120]}}, "give it in metres"),
        ({"keep_out": {"wall": {"min": [0, 1, 0], "max": [1, 0, 1]}}}, "must be below"),
        ({"simulator": "gazebo", "clock": "system"}, "clock: simulated"),
        ({"controller": {"topic": "arm", "manager": "/controller_manager"}}, "leading slash"),
    ],
)
def test_load_rig_reports_invalid_arm_settings(change, expected_message, tmp_path):
    (path := tmp_path / "rig.yaml").write_text(json.dumps(load_rig().model_dump() | change))
    with pytest.raises(PerceptionError, match=expected_message):
        load_rig(path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(SIM, "simulated"), (SIM + "clock: system\n", "system"), (REALSENSE, "system")],
    ids=["simulated", "explicit", "real"],
)
def test_clock_defaults_to_simulated_only_in_simulation(tmp_path, text, expected):
    assert load_rig_text(tmp_path, text).clock == expected


def test_manager_none_declares_no_controller_manager(tmp_path):
    assert load_rig_text(tmp_path, REALSENSE).controller.has_manager
    text = REALSENSE.replace("controller:\n", "controller:\n  manager: none\n")
    assert not load_rig_text(tmp_path, text).controller.has_manager


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("speed: 2027-13-45", "speed: Input should be a valid number"),
        ("max_force: 1:30", "max_force: Input should be a valid number"),
        ("max_force: 0:30.5", "max_force: Input should be a valid number"),
        ("max_force: !!int thirty", "max_force: Input should be a valid number"),
        ("max_force: " + "9" * 5000, "max_force: Input should be"),
        ("home: " + "[" * 600 + "]" * 600, "home: nesting exceeds the limit of 32"),
        ("home: &a [*a]", "home: aliases exceed the limit"),
        (
            "home:\n- &a0 [1]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "home: aliases exceed the limit",
        ),
        ("#" * 300_000, "size limit of 256 KiB"),
        ("x" * 900 + ": 1", "unknown key"),
        ("? [a]\n: 1", "not valid YAML"),
        ("    intrinsics: ~lens.yaml", r"cameras.front.intrinsics: Cannot read .*~lens.yaml"),
    ],
    ids=range(12),
)
def test_malformed_yaml_gives_a_short_message(tmp_path, line, expected):
    with pytest.raises(PerceptionError, match=expected) as error:
        load_rig_text(tmp_path, f"{REALSENSE}{line}\n")
    assert len(str(error.value)) < 1000


@pytest.mark.parametrize("text", ["030", "+030", "30.", "030.0", "3e1", "0x1e"])
def test_leading_zero_is_not_octal(tmp_path, text):
    assert load_rig_text(tmp_path, f"{REALSENSE}max_force: {text}\n").max_force == 30


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        *((f"wrench: {text}", "none") for text in ("none", "None", "null", "~", "off", "false")),
        ("wrench:", None),
        ("", None),
    ],
)
def test_wrench_none_round_trips(tmp_path, line, expected):
    rig = load_rig_text(tmp_path, f"{SIM}{line}\n")
    rig.save(tmp_path / "copy.yaml")
    for loaded in (
        load_rig(tmp_path / "copy.yaml"),
        load_rig_text(tmp_path, rig.model_dump_json()),
    ):
        assert (loaded.wrench, loaded.wrench_topic) == (expected, None)


EASY_HANDEYE = "transformation: {x: 1, y: 2, z: 3, qw: 0, qx: 1, qy: 0, qz: 0}\n"
OPENCV = """%YAML:1.0
---
image_width: 64
image_height: 48
cameraMatrix: !!opencv-matrix {rows: 3, cols: 3, dt: d, data: [6.e+01, 0., 31, 0, 61, 23, 0, 0, 1.]}
distCoeffs: !!opencv-matrix {rows: 4, cols: 1, dt: d, data: [0.1, 0.2, 0.3, 0.4]}
"""
KALIBR = """
cam0: {rostopic: /other/image_raw}
cam1:
  rostopic: /camera/camera/color/image_raw
  camera_model: pinhole
  intrinsics: [60, 61, 31, 23]
  distortion_model: equidistant
  distortion_coeffs: [0.1, 0.2, 0.3, 0.4]
  resolution: [64, 48]
"""


def load_camera(directory, key, text):
    (directory / "~calibration").write_text(text)
    rig = load_rig_text(directory, REALSENSE.replace("pose: tf", f"{key}: ~calibration"))
    rig.save(directory / "copy.yaml")
    assert load_rig(directory / "copy.yaml") == rig
    return rig.cameras["front"]


@pytest.mark.parametrize(
    ("parameters", "parent"),
    [
        ("parameters: {eye_on_hand: no, robot_base_frame: b, tracking_base_frame: cam}", "b"),
        ("eye_on_hand: true\nrobot_effector_frame: fr3_hand\ntracking_base_frame: cam", "fr3_hand"),
    ],
)
def test_easy_handeye_ros1_file_gives_the_pose(tmp_path, parameters, parent):
    extrinsics = load_camera(tmp_path, "pose", EASY_HANDEYE + parameters).pose
    assert (extrinsics.translation, extrinsics.rotation_xyzw) == ((1, 2, 3), (1, 0, 0, 0))
    assert (extrinsics.parent, extrinsics.child) == (parent, "cam")


@pytest.mark.parametrize("text", [OPENCV + "fisheye_model: 1", KALIBR], ids=["opencv", "kalibr"])
def test_load_rig_reads_opencv_and_kalibr_intrinsics(tmp_path, text):
    intrinsics = from_config(load_camera(tmp_path, "intrinsics", text).intrinsics, rectified=False)
    assert intrinsics == Intrinsics(64, 48, 60, 61, 31, 23, (0.1, 0.2, 0.3, 0.4), fisheye=True)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("intrinsics", OPENCV, "OpenCV FileStorage format. has 4 distortion coefficients"),
        ("intrinsics", OPENCV.replace("image_w", "x"), "(?s)OpenCV FileStorage.*image_width"),
        ("intrinsics", KALIBR.replace("pinhole", "omni"), "(?s)Kalibr.*camera_model"),
        ("intrinsics", KALIBR.replace("/color", ""), "Kalibr format. has the cameras cam0, cam1"),
        ("intrinsics", "<?xml?>\n<opencv_storage>", "OpenCV XML"),
        ("intrinsics", EASY_HANDEYE, "easy_handeye format. is not read as intrinsics"),
        ("pose", KALIBR, "Kalibr format. is not read as a camera's pose"),
        ("pose", '<node type="static_transform_publisher"/>', "MoveIt Calibration"),
    ],
    ids=range(8),
)
def test_load_rig_reports_format_of_invalid_calibration_file(tmp_path, key, text, expected):
    with pytest.raises(PerceptionError, match=expected):
        load_camera(tmp_path, key, text)
