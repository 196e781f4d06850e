import json
import subprocess
import sys

import numpy as np
import pytest

from perception.api import PerceptionError, Pipeline, make_frame
from perception.datasets.recording import Recording, find_bags
from perception.robots.franka import FR3
from perception.types import SECOND
from support.data import ROOT
from support.sensor_data import CAMERA_INTRINSICS, COLOR, PLANE_DEPTH, POSE

WORDS = "put the red cube in the tray"


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(engine="openvino")


def test_example_approaches_cube_without_ros():
    script = "import runpy, sys; sys.modules['rclpy'] = None; runpy.run_path(sys.argv[1])"
    example = ROOT / "examples/frames_to_actions.py"
    said = subprocess.check_output([sys.executable, "-c", script, example], text=True)
    state = json.loads((example.parent / "frame/state.json").read_text())
    start = FR3.forward_kinematics(np.array(state["joints"]))[:3, 3]
    end = json.loads(said.split(":")[-1])
    way, to_cube = end - start, state["red_cube"] - start
    assert way @ to_cube > 0.8 * np.linalg.norm(way) * np.linalg.norm(to_cube) > 0


def test_pipeline_matches_replay_for_both_depth_units(pipeline, stack, demonstrations):
    observations = list(Recording(find_bags([demonstrations])[0]))[:12]
    stack.reset()
    stack.policy.set_instruction(WORDS)
    expected = [stack(seen) for seen in observations]
    pipeline.instruct(WORDS)
    # The second pass goes back in time, and so starts anew. It acts on only some frames.
    for scale, stride in ((np.uint16(1), 1), (0.001, 3)):
        for index, (seen, chunk) in enumerate(zip(observations, expected, strict=True)):
            (view,) = seen.frames
            frame = make_frame(view.color, view.depth * scale, view.intrinsics.matrix, view.pose)
            time = (seen.stamp_ns - observations[0].stamp_ns) / SECOND
            tokens = pipeline.tokens(frame, view.joints, seen.hand.width, time)
            if index % stride == 0:
                np.testing.assert_allclose(pipeline.act(tokens).poses, chunk.poses, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"color": COLOR / 255}, "uint8"),
        ({"color": COLOR.transpose(2, 0, 1)}, "color must be"),
        ({"depth": PLANE_DEPTH[::2]}, "depth must be"),
        ({"depth": PLANE_DEPTH * 1.0}, "millimetres"),
        ({"matrix": CAMERA_INTRINSICS.matrix.T}, "matrix must be"),
        ({"pose": POSE.T}, "pose must be"),
        ({"pose": POSE * [1, 1, 1, 1000]}, "pose must be"),
        ({"pose": POSE * np.nan}, "finite"),
    ],
)
def test_make_frame_rejects_invalid_input(change, complaint):
    good = {"color": COLOR, "depth": PLANE_DEPTH, "matrix": CAMERA_INTRINSICS.matrix, "pose": POSE}
    with pytest.raises(PerceptionError, match=complaint):
        make_frame(**good | change)


def test_instruct_raises_and_holds_on_unknown_instruction(pipeline):
    frame = make_frame(COLOR, PLANE_DEPTH, CAMERA_INTRINSICS.matrix, POSE)
    with pytest.raises(PerceptionError, match="radians"):
        pipeline.tokens(frame, [0, -45, 0, -135, 0, 90, 45], 0.08, 0)
    with pytest.raises(PerceptionError, match="juggle"):
        pipeline.instruct("juggle")
    assert not len(pipeline.act(pipeline.tokens(frame, np.zeros(7), 0.08, 0)).times)
    assert "juggle" in pipeline.holding
    assert pipeline.task == ""


def test_instruct_returns_task_that_instruction_was_read_as(pipeline):
    assert pipeline.instruct("Can you put the red cube in the tray, thanks") == WORDS
    assert pipeline.task == WORDS


@pytest.mark.parametrize(
    ("is_enabled", "wait_times", "should_move"),
    [(True, [0, 1], True), (True, [0, 2, 4], False), (True, [0], False), (False, [0, 2, 4], True)],
)
def test_act_latches_after_long_wait_while_enabled(
    pipeline, demonstrations, is_enabled, wait_times, should_move
):
    observation = next(iter(Recording(find_bags([demonstrations])[0])))
    (view,) = observation.frames

    def is_moving(depth, time):
        frame = make_frame(view.color, depth, view.intrinsics.matrix, view.pose)
        tokens = pipeline.tokens(frame, view.joints, observation.hand.width, time)
        return len(pipeline.act(tokens).times) > 0

    pipeline.forget()
    pipeline.instruct(WORDS)
    pipeline.set_enabled(is_enabled)
    assert not any(is_moving(0 * view.depth, time) for time in wait_times)
    pipeline.set_enabled(True)
    time = 12 if wait_times == [0] else wait_times[-1] + 0.1  # 12 s also empties the memory bank
    assert is_moving(view.depth, time) == should_move
    if not should_move:
        assert "the target is not found" in pipeline.holding
        pipeline.instruct(WORDS)
        assert not is_moving(view.depth, time + 0.1)
        pipeline.instruct("place the red cube in the tray")
        assert is_moving(view.depth, time + 0.2)
