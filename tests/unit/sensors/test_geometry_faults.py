from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from perception.config.calibration_files import ExtrinsicsConfig
from perception.errors import InputError
from perception.geometry import make_pose, transform_points
from perception.intrinsics import Intrinsics
from perception.robots.franka import FR3
from perception.ros_io.messages import build_message
from perception.sensors.registration import to_metres
from perception.sensors.synchronizer import ObservationSynchronizer
from support import sensor_data
from support.data import get_external_data_path, load_shelf_observations
from support.sensor_data import (
    CAMERA_INTRINSICS,
    MS,
    PLANE_DEPTH,
    POSE,
    T0,
    make_sensors_config,
    synchronize_messages,
)


def build_frame(*messages, rig=None):
    (observation,) = synchronize_messages(
        [*sensor_data.make_calibration_messages(), sensor_data.make_joint_state(T0), *messages],
        ObservationSynchronizer(rig or make_sensors_config()),
    )
    return observation.frames[0]


def get_depth_metres(frame):
    return to_metres(frame.depth, frame.depth_scale)


@pytest.mark.parametrize(
    ("pixels", "scale"),
    [(PLANE_DEPTH, None), (PLANE_DEPTH.astype("f4") / 1000, None), (PLANE_DEPTH * 5, 1 / 5000)],
)
def test_depth_units_convert_to_same_metres(pixels, scale):
    frame = build_frame(
        sensor_data.make_color_image(T0),
        sensor_data.make_depth_image(T0, pixels),
        rig=make_sensors_config(depth_scale=scale),
    )
    np.testing.assert_allclose(get_depth_metres(frame), 0.5, rtol=1e-6)


def test_synchronizer_reports_implausible_median_depth():
    with pytest.raises(InputError, match=r"median depth of 500 m.*depth_scale"):
        build_frame(
            sensor_data.make_color_image(T0),
            sensor_data.make_depth_image(T0, PLANE_DEPTH.astype("f4")),
        )


@pytest.mark.parametrize(
    ("info", "expected_message"),
    [
        (
            sensor_data.make_camera_info(
                intrinsics=replace(CAMERA_INTRINSICS, width=1280, height=720)
            ),
            "64×48, but its intrinsics are for 1280×720",
        ),
        (sensor_data.make_camera_info(k=np.zeros(9), p=np.zeros(12)), "uncalibrated"),
        (
            sensor_data.make_camera_info(d=np.ones(3), distortion_model="fov"),
            "'fov' with 3 terms is unknown",
        ),
    ],
    ids=["mismatch", "zeros", "model"],
)
def test_synchronizer_rejects_invalid_camera_info(info, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_frame(info, sensor_data.make_color_image(T0), sensor_data.make_depth_image(T0))


def test_camera_info_applies_roi_before_binning():
    region = build_message("sensor_msgs/msg/RegionOfInterest", 100, 40, 96, 128, False)
    full = Intrinsics(640, 480, 600, 500, 320, 240)
    info = sensor_data.make_camera_info(intrinsics=full, roi=region, binning_x=2, binning_y=2)
    intrinsics = build_frame(
        info, sensor_data.make_color_image(T0), sensor_data.make_depth_image(T0)
    ).intrinsics
    assert intrinsics == Intrinsics(64, 48, 300, 250, 110, 100)


@pytest.mark.parametrize(
    ("coefficients", "fisheye"),
    [
        ((-0.36, 0.11, 0.001, 0.0005, 0), False),
        ((0.5, 0.1, 0, 0, 0, 0.8, 0.2, 0.01), False),
        ((0.1, -0.02, 0, 0), True),
    ],
)
def test_compute_rays_inverts_opencv_distortion(coefficients, fisheye):
    intrinsics = replace(CAMERA_INTRINSICS, distortion=coefficients, fisheye=fisheye)
    info = sensor_data.make_camera_info(
        intrinsics=intrinsics,
        **({"distortion_model": "rational_polynomial"} if len(coefficients) == 8 else {}),
    )
    rays = (
        build_frame(info, sensor_data.make_color_image(T0), sensor_data.make_depth_image(T0))
        .intrinsics.compute_all_rays()
        .reshape(-1, 1, 3)
    )
    project = cv2.fisheye.projectPoints if fisheye else cv2.projectPoints
    pixels = project(rays, np.zeros(3), np.zeros(3), intrinsics.matrix, np.array(coefficients))[0]
    np.testing.assert_allclose(
        pixels.reshape(48, 64, 2), np.dstack(np.mgrid[:48, :64][::-1]), atol=0.01
    )


@pytest.mark.parametrize(
    ("topic", "fx", "coefficients"), [("image_raw", 438.783367, 5), ("image_rect", 393.6538, 0)]
)
def test_calibration_file_uses_k_for_raw_and_p_for_rectified_images(topic, fx, coefficients):
    file = str(get_external_data_path("calibration/camera_info.yaml"))
    rig = make_sensors_config(color=f"/cam/color/{topic}", depth=None, intrinsics=file)
    image = sensor_data.make_image(
        f"/cam/color/{topic}", T0, np.zeros((480, 640, 3), np.uint8), "rgb8"
    )
    intrinsics = build_frame(image, rig=rig).intrinsics
    assert (intrinsics.fx, len(intrinsics.distortion)) == (fx, coefficients)


def test_depth_in_another_frame_requires_registration():
    synchronizer = ObservationSynchronizer(make_sensors_config())
    assert not synchronize_messages(
        [
            *sensor_data.make_calibration_messages(),
            sensor_data.make_joint_state(T0),
            sensor_data.make_color_image(T0),
            sensor_data.make_depth_image(T0, frame="ir"),
        ],
        synchronizer,
    )
    assert "/cam/depth/image_raw (frame ir) must be registered" in synchronizer.describe_stall()


def test_depth_with_other_intrinsics_is_registered_even_at_the_same_size():
    step = PLANE_DEPTH.copy()
    step[:, 40:] = 800  # at x/z = 8/30 for this lens, which is column 47.5 of the colour
    synchronizer = ObservationSynchronizer(make_sensors_config(), is_published=lambda topic: True)
    early = [
        *sensor_data.make_calibration_messages(),
        sensor_data.make_joint_state(T0),
        sensor_data.make_color_image(T0),
        sensor_data.make_depth_image(T0, step),
    ]
    assert not synchronize_messages(early, synchronizer)  # it waits for the depth's CameraInfo
    info = sensor_data.make_camera_info(
        intrinsics=replace(CAMERA_INTRINSICS, fx=30.0, fy=30.0), topic="/cam/depth/camera_info"
    )
    row = get_depth_metres(synchronize_messages([info], synchronizer)[0].frames[0])[24]
    np.testing.assert_allclose(row[:46], 0.5)
    np.testing.assert_allclose(row[50:], 0.8)


@pytest.mark.parametrize("view", [3, 7, 11])
def test_registration_of_real_depth_matches_reference(view):
    aligned = load_shelf_observations()[view].frames[0]
    unaligned = cv2.imread(
        str(get_external_data_path(f"shelf_extras/depth_unaligned/frame-{view:06d}.png")), -1
    )
    intrinsics = Intrinsics(640, 480, 477.584, 477.584, 314.188, 245.884)
    mount = make_pose(
        (0.0257, -0.000733, 0.004273), Rotation.from_rotvec((-0.005728, -0.001886, -0.001115))
    )
    frame = build_frame(
        sensor_data.make_camera_info(intrinsics=aligned.intrinsics),
        sensor_data.make_camera_info(
            intrinsics=intrinsics, topic="/cam/depth/camera_info", frame="ir"
        ),
        sensor_data.make_static_tf(("optical", "ir", mount)),
        sensor_data.make_color_image(T0, aligned.color),
        sensor_data.make_depth_image(T0, unaligned, frame="ir"),
    )
    error = np.abs(get_depth_metres(frame) - get_depth_metres(aligned))
    assert np.isfinite(error).sum() > 0.8 * np.isfinite(get_depth_metres(aligned)).sum()
    assert np.nanmedian(error) <= 0.0043


def test_shelf_bag_matches_reference_point_and_views_are_consistent():
    frames = [observation.frames[0] for observation in load_shelf_observations()]
    clouds = [
        transform_points(f.pose, f.intrinsics.compute_all_rays() * get_depth_metres(f)[..., None])
        for f in frames
    ]
    np.testing.assert_allclose(clouds[7][240, 320], (0.7103, -0.0233, 0.1373), atol=1e-4)
    for cloud, following in zip(clouds, frames[1:], strict=False):
        points = transform_points(np.linalg.inv(following.pose), cloud[np.isfinite(cloud[..., 0])])
        u, v, _ = np.rint(points @ following.intrinsics.matrix.T / points[:, 2:]).astype(int).T
        inside = (u >= 0) & (u < 640) & (v >= 0) & (v < 480)
        assert (
            np.nanmedian(
                np.abs(get_depth_metres(following)[v[inside], u[inside]] - points[inside, 2])
            )
            < 0.005
        )


def test_wrist_camera_pose_uses_joints_at_image_stamp():
    mount = ExtrinsicsConfig.from_pose(POSE).model_copy(
        update={"parent": "fr3_hand", "child": "camera_link"}
    )
    offset = make_pose((0, 0.015, 0))
    messages = [
        sensor_data.make_static_tf(("camera_link", "optical", offset)),
        sensor_data.make_camera_info(),
        sensor_data.make_joint_state(T0 - 10 * MS),
        sensor_data.make_color_image(T0),
        sensor_data.make_depth_image(T0),
        sensor_data.make_joint_state(T0 + 30 * MS, FR3.home + 0.04),
    ]
    (observation,) = synchronize_messages(
        messages, ObservationSynchronizer(make_sensors_config(pose=mount))
    )
    expected = FR3.forward_kinematics(FR3.home + 0.01, "hand") @ POSE @ offset
    np.testing.assert_allclose(observation.frames[0].pose, expected, atol=1e-9)
