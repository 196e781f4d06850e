from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from perception.calibration.procedure import reset_camera_poses
from perception.config.calibration_files import ExtrinsicsConfig
from perception.config.rig import SensorsConfig, load_rig
from perception.datasets.recording import Recording
from perception.errors import InputError, PerceptionError
from perception.geometry import make_pose
from perception.ros_io.bags.writer import INCIDENT_REASON_KEY, BagWriter
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.types import SECOND
from support import sensor_data
from support.recordings import (
    assert_expected_observations,
    make_arm,
    make_fingers,
    open_recording,
    record_camera,
    record_joints,
    record_scene,
    sort_messages,
)
from support.sensor_data import CAMERA_INTRINSICS, MS, PLANE_DEPTH, POSE, T0

BODY_FROM_OPTICAL = make_pose((0, 0, 0), Rotation.from_quat((-0.5, 0.5, -0.5, 0.5)))
BODY_POSE = POSE @ BODY_FROM_OPTICAL.T
SHIFTED = make_pose((0.05, 0, 0)) @ POSE
JOINTS = record_joints()
CAMERA_TRANSFORMS = [
    sensor_data.make_static_tf(("fr3_link0", "camera_link", BODY_POSE)),
    sensor_data.make_static_tf(("camera_link", "optical", BODY_FROM_OPTICAL)),
]


def record_tf(parent, child, pose):
    return [
        sensor_data.make_tf(T0 + elapsed * MS, (parent, child, pose))
        for elapsed in range(0, 1200, 30)
    ]


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        (
            CAMERA_TRANSFORMS + record_tf("odom", "camera_link", np.eye(4)),
            "camera_link has two parents, fr3_link0 and odom",
        ),
        (
            [*CAMERA_TRANSFORMS, sensor_data.make_static_tf(("fr3_link0", "optical", POSE))],
            "optical has two parents, camera_link and fr3_link0",
        ),
        (
            [
                sensor_data.make_static_tf(("fr3_link0", "optical", pose))
                for pose in (POSE, SHIFTED)
            ],
            "frame optical different poses in its parent fr3_link0",
        ),
        (
            CAMERA_TRANSFORMS + record_tf("fr3_link0", "camera_link", SHIFTED),
            "frame camera_link different poses",
        ),
        (
            record_tf("fr3_link0", "optical", POSE) + record_tf("fr3_link0", "optical", SHIFTED),
            "frame optical different poses",
        ),
    ],
    ids=["zed", "static_parents", "static_values", "static_and_dynamic", "dynamic_values"],
)
def test_conflicting_tf_publishers_are_reported_live_and_in_bags(tmp_path, transforms, expected):
    messages = sort_messages(transforms + record_camera() + JOINTS)
    with pytest.raises(InputError, match=expected):
        sensor_data.synchronize_messages(messages)
    with pytest.raises(PerceptionError, match=expected):
        list(open_recording(tmp_path, messages))


def test_tf_accepts_duplicates_and_conflicts_outside_lookup_path(tmp_path):
    transforms = CAMERA_TRANSFORMS * 2 + record_tf("camera_link", "optical", BODY_FROM_OPTICAL)
    transforms += [
        sensor_data.make_static_tf((parent, "fr3_link0", POSE)) for parent in ("world", "base")
    ]
    assert_expected_observations(open_recording(tmp_path, transforms + record_camera() + JOINTS))


def test_later_static_transform_replaces_the_earlier_one():
    update = sensor_data.make_static_tf(("fr3_link0", "optical", SHIFTED))._replace(
        received_ns=T0 + SECOND
    )
    (observation,) = sensor_data.synchronize_messages(
        [
            *sensor_data.make_calibration_messages(),
            update,
            *sensor_data.make_frame_messages(T0 + SECOND),
        ]
    )
    np.testing.assert_allclose(observation.frames[0].pose, SHIFTED, atol=1e-9)


def test_second_parent_expires_after_its_publisher_stops():
    stamp = T0 + 5 * SECOND
    links = [
        sensor_data.make_tf(T0, ("odom", "optical", POSE)),
        sensor_data.make_tf(stamp, ("fr3_link0", "optical", POSE)),
    ]
    assert (
        len(
            sensor_data.synchronize_messages(
                [*links, sensor_data.make_camera_info(), *sensor_data.make_frame_messages(stamp)]
            )
        )
        == 1
    )


def test_frame_count_is_limited_and_messages_stay_short(tmp_path):
    (link,) = (tree := sensor_data.make_static_tf(("root", "x", np.eye(4)))).decode().transforms

    def make_tree(count):
        links = [replace(link, child_frame_id=f"frame_{index}") for index in range(count)]
        return sensor_data.pack_message(
            "/tf_static", sensor_data.build_message(tree.type, links), T0
        )

    with pytest.raises(PerceptionError, match="more than the limit of 2000 frames"):
        open_recording(tmp_path, [make_tree(2001), *record_camera(), *JOINTS])
    with pytest.raises(PerceptionError, match="and 1481 more") as error:
        list(open_recording(tmp_path, [make_tree(1500), *record_camera(), *JOINTS]))
    assert len(str(error.value)) < 1000


def test_cameras_that_share_a_frame_id_need_their_own_poses(tmp_path):
    def make_sensors(**fields):
        cameras = {
            name: {"color": f"/{name}/color/image_raw", **fields} for name in ("cam", "side")
        }
        return SensorsConfig(base_frame="fr3_link0", joint_states="/joint_states", cameras=cameras)

    messages = record_scene() + record_camera("/side") + JOINTS
    with pytest.raises(PerceptionError, match="cam and side share the frame_id optical"):
        list(open_recording(tmp_path, messages, make_sensors()))
    with pytest.raises(PerceptionError, match=r"frame_id optical.*/cam/.*/side/"):
        open_recording(tmp_path, messages)
    assert (
        len(
            list(
                open_recording(
                    tmp_path, messages, make_sensors(pose=ExtrinsicsConfig.from_pose(POSE))
                )
            )
        )
        == 5
    )


@pytest.mark.parametrize(
    "transforms", [CAMERA_TRANSFORMS, CAMERA_TRANSFORMS[:1]], ids=["optical_child", "orientation"]
)
def test_body_frame_is_rejected_unless_pose_corrects_it(tmp_path, transforms):
    messages = transforms + record_camera(frame="camera_link") + JOINTS
    with pytest.raises(PerceptionError, match="camera_link is a body frame"):
        list(open_recording(tmp_path, messages))
    pose = {"parent": "camera_link", "translation": [0] * 3, "rotation_xyzw": [-0.5, 0.5] * 2}
    assert_expected_observations(
        open_recording(tmp_path, messages, sensor_data.make_sensors_config(pose=pose))
    )


def test_optical_frame_is_accepted_under_any_name(tmp_path):
    link = sensor_data.make_static_tf(("fr3_link0", "rgb_camera_link", POSE))
    messages = [link, *record_camera(frame="rgb_camera_link"), *JOINTS]
    assert_expected_observations(open_recording(tmp_path, messages))


@pytest.mark.parametrize(
    ("scale", "translation_scale"), [(10, 1), (5, 1), (1, 1000)], ids=["d405", "tum", "tf_in_mm"]
)
def test_points_out_of_reach_are_rejected_live_and_in_bags(tmp_path, scale, translation_scale):
    pose, depth = POSE.copy(), PLANE_DEPTH * scale
    pose[:3, 3] *= translation_scale
    depth[:1, :20] = 100 * scale  # clutter close to the camera
    messages = [
        sensor_data.make_static_tf(("fr3_link0", "optical", pose)),
        *record_camera(depth=depth),
    ]
    expected = r"no point is within the arm's reach.*`pose`.*`depth_scale`"
    with pytest.raises(InputError, match=expected):
        sensor_data.synchronize_messages(sort_messages(messages + JOINTS))
    with pytest.raises(PerceptionError, match=expected):
        list(open_recording(tmp_path, messages + JOINTS))


def test_distant_background_and_uncalibrated_camera_are_accepted(tmp_path):
    depth = PLANE_DEPTH * 8
    assert list(
        open_recording(
            tmp_path,
            record_scene(depth=depth) + JOINTS,
            reset_camera_poses(sensor_data.make_sensors_config()),
        )
    )
    depth[36:] = 500
    assert list(open_recording(tmp_path, record_scene(depth=depth) + JOINTS))


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (
            record_scene(depth=PLANE_DEPTH // 10),
            "median 0.05 m. If that is wrong, set its `depth_scale`",
        ),
        (record_scene(depth=PLANE_DEPTH * 0), "0% of its depth is valid"),
        (
            [
                *record_scene(),
                sensor_data.make_camera_info(intrinsics=replace(CAMERA_INTRINSICS, cx=63, cy=47)),
            ],
            "implausible for 64×48",
        ),
        (record_scene(clock_offset=-0.15), None),
    ],
    ids=["centimetres", "no_depth", "intrinsics", "latency"],
)
def test_recording_logs_sensor_check_warnings(tmp_path, caplog, messages, expected):
    list(recording := open_recording(tmp_path, messages + JOINTS))
    assert expected in caplog.text if expected else not recording.warnings


@pytest.mark.parametrize(
    ("arm_offset", "camera_offset", "expected"),
    [
        (0.15, 0, "/joint_states is stamped 0.15 s ahead"),
        (37, 0, "/joint_states is stamped 37.00 s ahead"),
        (0, 0.12, "image_raw is stamped 0.12 s ahead"),
        (-5, 0, "/joint_states is stamped 5.00 s behind"),
    ],
)
def test_clock_offset_is_rejected(tmp_path, arm_offset, camera_offset, expected):
    messages = record_scene(clock_offset=camera_offset) + record_joints(clock_offset=arm_offset)
    with pytest.raises(PerceptionError, match=expected):
        list(open_recording(tmp_path, messages))


@pytest.mark.parametrize(
    ("joints", "camera_offset", "expected"),
    [
        (record_joints(clock_offset=-0.12), 0, "/joint_states is stamped 0.12 s behind"),
        (JOINTS, -0.4, "image_raw is stamped 0.40 s behind"),
        (
            record_joints(make_arm) + record_joints(make_fingers, "/hand", clock_offset=-0.3),
            0,
            "/hand is stamped 0.30 s behind",
        ),
    ],
    ids=["arm", "camera", "gripper"],
)
def test_offset_that_may_be_latency_is_reported(tmp_path, joints, camera_offset, expected):
    list(recording := open_recording(tmp_path, record_scene(clock_offset=camera_offset) + joints))
    assert expected in recording.warnings[0]


@pytest.mark.parametrize("offset", [-86400, 0.3])
def test_offset_of_the_recorders_clock_is_accepted(tmp_path, offset):
    messages = record_scene(clock_offset=offset) + record_joints(clock_offset=offset)
    assert_expected_observations(recording := open_recording(tmp_path, messages))
    assert not recording.warnings


def test_incident_bag_with_a_clock_fault_still_opens(tmp_path):
    with BagWriter(tmp_path / "bag", load_rig()) as bag:
        bag.set_custom_data(INCIDENT_REASON_KEY, "clock fault")
        for message in sort_messages(record_scene() + record_joints(clock_offset=0.15)):
            bag.write_message(message)
    assert (
        len(list(recording := Recording(tmp_path / "bag", sensor_data.make_sensors_config()))) == 5
    )
    assert "0.15 s ahead" in recording.warnings[0]


def read_intrinsics(topic="/cam/color/image_raw", rectified=None, **info_fields):
    sensors = sensor_data.make_sensors_config(
        color=topic, depth=None, info="/info", rectified=rectified
    )
    messages = [
        *sensor_data.make_calibration_messages()[:1],
        sensor_data.make_camera_info(topic="/info", **info_fields),
        sensor_data.make_joint_state(T0),
    ]
    image = sensor_data.make_image(topic, T0, sensor_data.COLOR, "rgb8")
    return (
        sensor_data.synchronize_messages([*messages, image], ObservationSynchronizer(sensors))[0]
        .frames[0]
        .intrinsics
    )


@pytest.mark.parametrize(
    ("model", "coefficients", "expected"),
    [
        ("plumb_bob", (0.5, 0.1, 0, 0, 0, 0.8, 0.2, 0.01), (0.5, 0.1, 0, 0, 0, 0.8, 0.2, 0.01)),
        ("equidistant", (0.1, 0.2, 0, 0, 0.3, 0.4, 0, 0), (0.1, 0.2, 0.3, 0.4)),
        ("equidistant", (0.1, 0.2, 0.3, 0.4, 0), (0.1, 0.2, 0.3, 0.4)),
    ],
)
def test_vendor_distortion_layouts_are_read(model, coefficients, expected):
    intrinsics = read_intrinsics(distortion_model=model, d=np.array(coefficients, float))
    assert (intrinsics.distortion, intrinsics.fisheye) == (expected, model == "equidistant")


@pytest.mark.parametrize(
    ("topic", "rectified", "expected"),
    [
        ("/rect_cam/color/image", None, False),
        ("/cell_rect/image_raw", None, False),
        ("/rect/image_raw", None, False),
        ("/cam/image_rect_raw", None, False),
        ("/cam/image_rect_color", None, True),
        ("/cam/image_undistorted", None, True),
        ("/zed/rgb/color/rect/image", None, True),
        ("/cam/image", True, True),
        ("/cam/image_rect", False, False),
    ],
)
def test_rectification_follows_the_image_name_or_the_rig(topic, rectified, expected):
    p = (replace(CAMERA_INTRINSICS, fx=50.0).matrix @ np.eye(3, 4)).ravel()
    intrinsics = read_intrinsics(topic, rectified, d=np.full(5, 0.01), p=p)
    assert (intrinsics.fx, bool(intrinsics.distortion)) == ((50, False) if expected else (60, True))


def test_rectified_name_without_projection_matrix_is_rejected():
    with pytest.raises(InputError, match="set the camera's `rectified`"):
        read_intrinsics("/cam/image_rect", d=np.full(5, 0.01), p=np.zeros(12))
