from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from perception.geometry import make_look_at_pose, transform_points
from perception.intrinsics import Intrinsics
from perception.types import CameraView
from perception.vision.config import EncoderConfig
from perception.vision.nominal_camera import use_nominal_camera
from perception.vision.tokens import EncodedObservation
from perception.vision.unprojection import DepthUnprojector
from support.sensor_data import POSE, T0

CONFIG = EncoderConfig(width=224, height=168)  # 16×12 patches, of 40 px in VGA
INTRINSICS = Intrinsics(640, 480, 615.0, 615.0, 319.5, 239.5)
IMAGES = torch.zeros((1, CONFIG.height, CONFIG.width, 3), dtype=torch.uint8)


def unproject_depth(depth, scale=0.001, intrinsics=INTRINSICS, pose=POSE):
    encoded = EncodedObservation(
        T0, None, (CameraView(depth, scale, intrinsics, pose),), IMAGES, None, None
    )
    return DepthUnprojector(CONFIG, 1, torch.device("cpu"))(encoded)


@given(st.integers(40, 700), st.integers(30, 500), st.integers(0, 99))
def test_each_point_is_measured_pixel_of_its_patch(width, height, seed):
    rng = np.random.default_rng(seed)
    intrinsics = Intrinsics(width, height, 0.9 * width, 0.8 * width, 0.52 * width, 0.47 * height)
    depth = (rng.integers(400, 2000, (height, width)) * (rng.random((height, width)) < 0.4)).astype(
        "u2"
    )
    tokens = unproject_depth(depth, intrinsics=intrinsics)
    patch, _ = np.nonzero(tokens.valid[0].numpy())
    optical = transform_points(np.linalg.inv(POSE), tokens.points[tokens.valid > 0].numpy())
    u, v, _ = (optical @ intrinsics.matrix.T / optical[:, 2:]).T
    np.testing.assert_allclose([u, v], np.rint([u, v]), atol=0.01)
    np.testing.assert_allclose(
        optical[:, 2], depth[np.rint(v).astype(int), np.rint(u).astype(int)] / 1000, atol=1e-5
    )
    assert np.abs(u + 0.5 - (patch % 16 + 0.5) * width / 16).max() <= width / 32 + 0.51
    assert np.abs(v + 0.5 - (patch // 16 + 0.5) * height / 12).max() <= height / 24 + 0.51


@pytest.mark.parametrize(
    ("invalid_value", "dtype"),
    [
        (0, "u2"),
        (65535, "u2"),
        *((invalid_value, "f4") for invalid_value in (0, np.nan, np.inf, -np.inf, -1)),
    ],
)
def test_invalid_depth_values_produce_no_points(invalid_value, dtype):
    depth = np.full((480, 640), 500, dtype)
    depth[::2], depth[:, :40] = invalid_value, invalid_value
    tokens = unproject_depth(depth)
    assert tokens.points.isfinite().all()
    assert tokens.centres()[::16].isnan().all()
    z = transform_points(np.linalg.inv(POSE), tokens.points[tokens.valid > 0].numpy())[:, 2]
    np.testing.assert_allclose(z, np.full(12 * 15 * 16, 0.5), atol=1e-5)


@pytest.mark.parametrize(("rows", "has_points"), [(3, False), (5, True)])
def test_patch_requires_10_percent_valid_depth(rows, has_points):
    depth = np.zeros((480, 640), np.uint16)
    depth[:rows] = 500
    assert bool(unproject_depth(depth).valid.any()) == has_points


def test_unprojector_applies_changed_intrinsics():
    unprojector = DepthUnprojector(CONFIG, 1, torch.device("cpu"))
    depth = np.full((480, 640), 500, np.uint16)
    for intrinsics in (INTRINSICS, replace(INTRINSICS, fx=400.0, distortion=(-0.2, 0.05, 0, 0, 0))):
        tokens = unprojector(
            EncodedObservation(
                T0, None, (CameraView(depth, 0.001, intrinsics, POSE),), IMAGES, None, None
            )
        )
        assert torch.equal(tokens.points, unproject_depth(depth, intrinsics=intrinsics).points)


@pytest.mark.parametrize("depth", [None, np.full((480, 640), 300, "u2")])
def test_ray_points_lie_on_base_plane_and_ignore_depth(depth):
    pose = make_look_at_pose((1, 0, 1), (0.5, 0, 0))
    encoded = EncodedObservation(
        T0, None, (CameraView(depth, 0.001, INTRINSICS, pose),), IMAGES, None, None
    )
    tokens = DepthUnprojector(EncoderConfig(points="rays"), 1, torch.device("cpu"))(encoded)
    assert tokens.valid.all()
    np.testing.assert_allclose(tokens.points[..., 2], 0, atol=1e-5)
    optical = transform_points(np.linalg.inv(pose), tokens.points[0].mean(1).numpy())
    u, v, _ = (optical @ INTRINSICS.matrix.T / optical[:, 2:]).T
    np.testing.assert_array_equal(v // 40 * 16 + u // 40, np.arange(CONFIG.patches))


def test_mean_point_colors_follow_pixel_order_and_average_stripes():
    rows, columns = torch.meshgrid(torch.arange(168), torch.arange(224), indexing="ij")
    images = torch.stack([rows, columns, 255 * (columns % 2)], dim=2)[None].byte()
    encoded = EncodedObservation(
        T0, None, (CameraView(None, 0.001, INTRINSICS, POSE),), images, None, None
    )
    pixels, means = (
        DepthUnprojector(EncoderConfig(point_colors=mode), 1, torch.device("cpu"))(encoded).colors
        for mode in ("pixel", "mean")
    )
    np.testing.assert_allclose(means[..., :2], pixels[..., :2], atol=2 / 255)
    np.testing.assert_allclose(means[..., 2], 0.5, atol=0.01)


def test_image_points_ignore_calibration_and_follow_crop():
    def unproject_view(view):
        encoded = EncodedObservation(T0, None, (view,), IMAGES, None, None)
        return DepthUnprojector(EncoderConfig(points="image"), 1, torch.device("cpu"))(encoded)

    view = CameraView(np.full((480, 640), 900, "u2"), 0.001, INTRINSICS, POSE)
    other_view = CameraView(None, 1, Intrinsics(1280, 720, 400, 400, 600, 300), np.eye(4))
    tokens, other_tokens = unproject_view(view), unproject_view(other_view)
    np.testing.assert_allclose(tokens.points, other_tokens.points, atol=0.002)
    np.testing.assert_array_equal(tokens.camera_poses, other_tokens.camera_poses)
    nominal = use_nominal_camera(view)
    right_half = replace(nominal, intrinsics=nominal.intrinsics.crop_to_roi(320, 0, 320, 480))
    assert tokens.points[..., 1].min() < -0.45
    assert unproject_view(right_half).points[..., 1].min() > 0
