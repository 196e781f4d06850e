"""The goal is rendered from one camera pose and the scene from another, with noise."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import mujoco
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from perception.config.rig import load_rig
from perception.geometry import make_pose
from perception.robots.franka import FR3, FRANKA_HAND
from perception.sim.camera_poses import sample_other_camera_poses
from perception.sim.rendering import INTRINSICS, Renderer, add_camera
from perception.sim.scene import GEOM, create_scene
from perception.types import EndEffectorState, Frame, Observation
from perception.vision.config import EncoderConfig
from perception.vision.goal_verifier import GoalVerifier
from perception.vision.point_clouds import PointCloud
from perception.vision.preprocessing import ImagePreprocessor
from perception.vision.tokens import EncodedObservation
from perception.vision.unprojection import DepthUnprojector

RED, BLUE, GREY = (0.9, 0.1, 0.1, 1), (0.1, 0.2, 0.9, 1), (0.5, 0.5, 0.5, 1)
HAND = EndEffectorState(
    make_pose((0.35, 0, 0.35), Rotation.from_euler("x", np.pi)), FRANKA_HAND.max_width, 0.0
)
CONFIG, CPU = EncoderConfig(), torch.device("cpu")


class Block(NamedTuple):
    x: float = 0.6
    y: float = 0.1
    width: float = 0.04
    height: float = 0.04
    rgba: tuple = RED


def render_frame(blocks, camera_index):
    return _render_cached(tuple(blocks), camera_index)


@cache
def _render_cached(blocks, camera_index, seed=0):
    rng = np.random.default_rng(seed)
    spec = create_scene(rng)
    for x, y, width, height, rgba in blocks:
        size = np.array([width, width, height]) / 2
        spec.worldbody.add_geom(type=GEOM.mjGEOM_BOX, size=size, pos=(x, y, size[2]), rgba=rgba)
    calibrated_pose, true_pose = list(sample_other_camera_poses(seed))[camera_index]
    add_camera(spec.worldbody, "camera", true_pose)
    data = mujoco.MjData(model := spec.compile())
    data.qpos[:7] = FR3.inverse_kinematics(HAND.pose, FR3.home, iterations=30)
    data.qpos[7:9] = HAND.width / 2
    mujoco.mj_forward(model, data)
    renderer = Renderer(model, np.random.default_rng([seed, camera_index]))
    color, depth = renderer.capture_rgbd(data, "camera")
    renderer.close()
    return Frame(depth, 0.001, INTRINSICS, calibrated_pose, color, 0)


def compute_tokens(frame, hand=HAND):
    images = ImagePreprocessor(CONFIG, 1, CPU)(Observation(0, (frame,), hand)).images
    return DepthUnprojector(CONFIG, 1, CPU)(
        EncodedObservation(0, hand, (frame,), images, None, None)
    )


def remove_depth(frame, position, radius=45):
    u, v, w = INTRINSICS.matrix @ (np.linalg.inv(frame.pose) @ [*position, 0.02, 1])[:3]
    rows, columns = np.indices(frame.depth.shape)
    return replace(frame, depth=frame.depth * (np.hypot(columns - u / w, rows - v / w) > radius))


def start_verifier(goal_frame):
    verifier = GoalVerifier(0.0, load_rig().workspace, (0, 0, 0))
    return verifier, verifier.build_snapshot([PointCloud.from_frame(goal_frame)], HAND)


def compare_frames(goal_frame, *frames):
    """The hand is 12 cm further back in each earlier frame, which makes that a keyframe."""
    verifier, goal = start_verifier(goal_frame)
    for index, frame in enumerate(frames, start=1 - len(frames)):
        hand = replace(HAND, pose=make_pose((0.12 * index, 0, 0)) @ HAND.pose)
        verifier.add_frame(compute_tokens(frame, hand))
    return verifier.verify_goal(goal)[1]


OBJECTS = {
    "cube": Block(),
    "grey, 16 mm tall": Block(height=0.016, rgba=GREY),
    "grey, 10 mm tall": Block(height=0.01, rgba=GREY),
    "small cube": Block(width=0.016, height=0.016),
    "card": Block(width=0.06, height=0.001),
    "tall and wide": Block(width=0.13, height=0.14, rgba=GREY),
}


@pytest.mark.parametrize("block", OBJECTS.values(), ids=OBJECTS)
def test_verifier_matches_only_object_at_goal_position(block):
    goal = render_frame([block], 0)
    assert compare_frames(goal, render_frame([block._replace(x=block.x + 0.008)], 1)) is None
    displaced = compare_frames(goal, render_frame([block._replace(y=block.y - 0.06)], 1))
    absent = compare_frames(goal, render_frame([], 1))
    extra = compare_frames(render_frame([], 0), render_frame([block], 1))
    for mismatch in (displaced, absent, extra):
        assert mismatch.is_observed
        assert np.abs(mismatch.position[:2] - block[:2]).max() < block.width / 2 + 0.07


def test_verifier_rejects_swapped_objects():
    goal = render_frame([Block(), Block(y=-0.1, rgba=BLUE)], 0)
    assert compare_frames(goal, render_frame([Block(rgba=BLUE), Block(y=-0.1)], 1)).is_observed


def test_verifier_tolerates_exposure_white_balance_and_height_offset():
    frame = render_frame([Block()], 1)
    color = (frame.color * (0.8, 0.6, 0.45)).astype(np.uint8)
    frame = replace(frame, color=color, pose=make_pose((0, 0, 0.01)) @ frame.pose)
    assert compare_frames(render_frame([Block()], 0), frame) is None


def test_verifier_uses_latest_measurement_of_occluded_position():
    goal, present, absent = (
        render_frame([Block()], 0),
        *(render_frame(x, 1) for x in ([Block()], [])),
    )
    occluded = remove_depth(present, Block()[:2])
    assert not compare_frames(goal, occluded).is_observed
    assert compare_frames(goal, absent, present, occluded) is None
    assert compare_frames(goal, present, absent, occluded) is not None
    assert compare_frames(render_frame([], 0), present, occluded).is_observed
    assert compare_frames(render_frame([], 0), present, absent, occluded) is None


@pytest.mark.parametrize("valid_row_count", [0, 160])
def test_verifier_reports_unobserved_when_table_lacks_depth(valid_row_count):
    frame = render_frame([], 1)
    frame = replace(frame, depth=frame.depth * (np.arange(480) < valid_row_count)[:, None])
    assert not compare_frames(render_frame([], 0), frame).is_observed


@pytest.mark.parametrize("is_present", [False, True])
def test_verifier_requires_two_agreeing_frames(is_present):
    verifier, goal = start_verifier(render_frame([Block()], 0))
    tokens = [compute_tokens(render_frame(blocks, 1)) for blocks in ([], [Block()])]
    results = []
    for index in (is_present, not is_present, is_present):
        verifier.add_frame(tokens[index])
        results.append(verifier.verify_goal(goal))
    assert [is_decided for is_decided, _ in results] == [False, False, True]
    assert (results[-1][1] is None) == is_present
