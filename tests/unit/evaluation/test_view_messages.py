from dataclasses import replace

import numpy as np
import pytest

from perception.errors import InputError
from perception.evaluation import view_messages
from perception.evaluation.overlay import PLAN_COLOR, arrange_heatmaps
from perception.geometry import make_pose
from perception.intrinsics import Intrinsics
from perception.ros_io.images import decode_color
from perception.ros_io.messages import pack_message
from perception.types import Frame
from perception.vision.config import EncoderConfig
from support.policy_server import make_observation

NO_PLAN = np.empty((0, 3))


def make_view_observation(camera_count):
    color, depth = np.full((240, 320, 3), (10, 20, 30), np.uint8), np.full((240, 320), 2000, "u2")
    depth[:120] = 0
    intrinsics = Intrinsics(320, 240, 200, 200, 160, 120)
    frame = Frame(depth, 0.001, intrinsics, make_pose((1, 0, 0)), color, 0)
    return replace(make_observation(), frames=(frame,) * camera_count)


def transmit(message):
    return pack_message("/topic", message, 0).decode()


def test_view_image_shows_heatmap_plan_and_caption_of_each_camera():
    config = EncoderConfig()
    heatmaps = np.zeros((2, config.patches, config.grid**2), np.float32)
    heatmaps[1, config.columns - 1] = 1  # the second camera's top right patch
    message = view_messages.build_heatmap_message(0, arrange_heatmaps(heatmaps, config))
    heatmaps = view_messages.read_heatmaps(transmit(message), 2)
    plan = np.array([[1, 0, 1], [1.25, 0.1, 1], [1, 0, -1]])  # the last is behind the camera
    observation = make_view_observation(2)
    message = view_messages.build_view_image(observation, "base", heatmaps, plan, "running")
    image = decode_color(transmit(message))
    assert image.shape == (480, 1280, 3)
    assert (image[5, 1275].tolist(), image[5, 635].tolist()) == ([255, 240, 0], [10, 20, 30])
    assert tuple(image[280, 420]) == tuple(image[280, 640 + 420]) == PLAN_COLOR
    assert image[-30:, :100].min(axis=2).max() > 200  # white text
    assert (observation.frames[0].color == (10, 20, 30)).all()  # the policy's image is unchanged


def test_read_heatmaps_rejects_other_camera_count():
    message = view_messages.build_heatmap_message(0, np.zeros((1, 4, 5)))
    with pytest.raises(InputError, match="2 views"):
        view_messages.read_heatmaps(message, 2)


def test_view_points_are_in_base_frame_with_packed_colors():
    message = transmit(view_messages.build_view_points(make_view_observation(1), "base"))
    positions, colors = view_messages.read_view_points(message)
    assert len(positions) == 160 * 60
    np.testing.assert_allclose(positions[0], (1 - 1.6, 0, 2), atol=1e-6)
    assert (colors == (10, 20, 30)).all()
    assert message.data.view("<u4")[3] == 0x0A141E


def test_plan_markers_are_deleted_during_hold():
    line, _ = transmit(view_messages.build_plan_markers("base", np.eye(3))).markers
    assert (line.action, line.header.frame_id, line.points[1].y) == (line.ADD, "base", 1)
    markers = view_messages.build_plan_markers("base", NO_PLAN).markers
    assert [marker.action for marker in markers] == [line.DELETE] * 2
