import pytest

from perception.geometry import make_pose
from support import sensor_data
from support.recordings import (
    assert_expected_observations,
    open_recording,
    record_images,
    record_joints,
    record_scene,
)
from support.sensor_data import COLOR, PLANE_DEPTH, POSE

JOINTS = record_joints()


@pytest.mark.parametrize("namespace", ["/depth_camera", "/infra_cell/cam", "/gray", "/left_ir"])
def test_words_in_the_namespace_are_ignored(tmp_path, namespace):
    messages = record_scene(namespace=namespace) + JOINTS
    assert_expected_observations(open_recording(tmp_path, messages))


@pytest.mark.parametrize(
    "extra",
    [
        [sensor_data.encode_zstd_transport(m) for m in record_scene() if "image" in m.topic],
        record_images("/detector/debug_image", COLOR[::-1], "rgb8"),
        record_images("/plot", COLOR[::-1], "bgr8", ""),
        record_images("/cam/color/image_rect_color", COLOR[::-1], "rgb8"),
        record_images("/cam/color/image_mono", COLOR[..., 0], "mono8"),
        record_images("/cam/depth/colorized", COLOR[::-1], "rgb8"),
        record_images("/cam/ir/image_raw", PLANE_DEPTH * 2, "mono16"),
        record_images("/cam/confidence/map", PLANE_DEPTH.astype("f4"), "32FC1"),
        [
            *record_images("/cam/left/image_raw", COLOR[..., 0], "mono8", "left"),
            sensor_data.make_camera_info(topic="/cam/left/camera_info", frame="left"),
        ],
    ],
    ids=range(9),
)
def test_secondary_streams_are_ignored(tmp_path, extra):
    recording = open_recording(tmp_path, record_scene() + JOINTS + extra)
    assert len(recording.sensors.cameras) == 1
    assert_expected_observations(recording)


@pytest.mark.parametrize(
    ("colors", "depths", "separation"),
    [
        (("/a/color", "/b/color"), ("/a/depth", "/b/depth"), 0.05),
        (("/color/a", "/color/b"), ("/range/y", "/range/x"), 0.4),
    ],
    ids=["namespace", "tf"],
)
def test_unaligned_depth_is_paired_with_its_own_camera(tmp_path, colors, depths, separation):
    messages = list(JOINTS)
    for index, (color, depth) in enumerate(zip(colors, depths, strict=True)):
        frames = f"color{index}_optical", f"depth{index}_optical"
        pose = make_pose((0, index * separation, 0)) @ POSE
        messages += [
            sensor_data.make_static_tf(
                ("fr3_link0", frames[0], pose), (*frames, make_pose((-0.04, 0, 0)))
            ),
            sensor_data.make_camera_info(topic=f"{color}/camera_info", frame=frames[0]),
            sensor_data.make_camera_info(topic=f"{depth}/camera_info", frame=frames[1]),
            *record_images(f"{color}/image", COLOR, "rgb8", frames[0]),
            *record_images(f"{depth}/image", PLANE_DEPTH + 100 * index, "16UC1", frames[1]),
        ]
    recording = open_recording(tmp_path, messages)
    paired = [camera.depth for camera in recording.sensors.cameras.values()]
    assert paired == [f"{depth}/image" for depth in depths]
    assert_expected_observations(recording)


def test_camera_info_is_found_by_frame(tmp_path):
    messages = [m._replace(topic="/info") if "info" in m.topic else m for m in record_scene()]
    messages.append(sensor_data.make_camera_info(topic="/another/camera_info", frame="another"))
    assert_expected_observations(open_recording(tmp_path, messages + JOINTS))


@pytest.mark.parametrize(
    "sensors", [None, sensor_data.make_sensors_config()], ids=["discovered", "rig"]
)
def test_zstd_transport_is_read(tmp_path, sensors):
    messages = [
        sensor_data.encode_zstd_transport(m) if "image" in m.topic else m for m in record_scene()
    ]
    assert_expected_observations(open_recording(tmp_path, messages + JOINTS, sensors))
