"""These need a GPU and PyTorch, but no ROS 2, simulator or network."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from benchmarks.gpu import make_plan_function
from benchmarks.gpu_kit import load_model, load_world_model
from torch.nn import functional as F

from perception.engines.runtime import Runtime
from perception.evaluation.device_check import generate_sample_observations, has_stream_race
from perception.policies.pipeline import create_pipeline

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
CAMERA_COUNT = 2


def load_pipeline(engine, device):
    """Uses the model's example instruction, which needs no sentence encoder."""
    model = load_model()
    return create_pipeline(
        model, CAMERA_COUNT, Runtime(engine, torch.device(device)), model.config.language.example
    )


@pytest.fixture(scope="module", params=["pytorch", "tensorrt"])
def gpu_pipeline(request):
    if request.param == "tensorrt" and not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        pytest.skip("TensorRT is not installed")
    stack = load_pipeline(request.param, "cuda")
    assert stack.vision.encoder.engine.name.startswith(request.param)
    assert stack.policy.engine.name.startswith(request.param)
    return stack


def test_gpu_tokens_and_policy_outputs_match_cpu(gpu_pipeline):
    reference = load_pipeline("pytorch", "cpu")
    for observation in list(generate_sample_observations(CAMERA_COUNT, 6))[
        3:5
    ]:  # the views of a table
        gpu_pipeline.reset()
        reference.reset()
        actual, expected = gpu_pipeline.vision(observation), reference.vision(observation)
        assert actual.features.is_cuda
        assert actual.memory.past_stamps_ns.is_cuda
        assert F.cosine_similarity(actual.features.cpu(), expected.features, dim=-1).mean() > 0.995
        torch.testing.assert_close(actual.points.cpu(), expected.points, atol=1e-4, rtol=0)
        for stack, tokens in ((gpu_pipeline, actual), (reference, expected)):
            stack.policy(tokens)
        torch.testing.assert_close(
            gpu_pipeline.policy.heatmap.cpu(), reference.policy.heatmap, atol=0.02, rtol=0
        )
        summaries = gpu_pipeline.policy.state.summaries.cpu(), reference.policy.state.summaries
        torch.testing.assert_close(*summaries, atol=0.1, rtol=0.02)


def test_vision_handles_changed_image_size_intrinsics_and_depth_format(gpu_pipeline):
    """Each format lasts long enough for a CUDA graph capture, which the next must not reuse."""

    def convert_frame(frame, left, width, is_metric):
        window = np.s_[:, left : left + width]
        depth = np.ascontiguousarray(frame.depth[window])
        return replace(
            frame,
            color=frame.color[window],
            depth=depth.astype("f4") / 1000 if is_metric else depth,
            depth_scale=1.0 if is_metric else 0.001,
            intrinsics=frame.intrinsics.crop_to_roi(left, 0, width, len(depth)),
        )

    gpu_vision, cpu_vision = gpu_pipeline.vision, load_pipeline("pytorch", "cpu").vision
    formats = [(0, 640, False), (0, 500, False), (90, 500, False), (90, 500, True), (0, 640, False)]
    for index, observation in enumerate(
        generate_sample_observations(CAMERA_COUNT, 5 * len(formats))
    ):
        frames = tuple(convert_frame(frame, *formats[index // 5]) for frame in observation.frames)
        gpu_tokens, cpu_tokens = (
            vision(replace(observation, frames=frames)) for vision in (gpu_vision, cpu_vision)
        )
        torch.testing.assert_close(gpu_tokens.points.cpu(), cpu_tokens.points, atol=1e-4, rtol=0)
        torch.testing.assert_close(
            gpu_tokens.colors.cpu(), cpu_tokens.colors, atol=1.5 / 255, rtol=0
        )


def test_delayed_streams_cause_no_race(gpu_pipeline):
    assert not has_stream_race(gpu_pipeline, CAMERA_COUNT)


@pytest.mark.parametrize("stage", ["preprocessor", "unprojector"])
def test_race_check_detects_missing_stream_synchronization(gpu_pipeline, stage, monkeypatch):
    stream = getattr(gpu_pipeline.vision, stage).streams[-1]
    monkeypatch.setattr(stream, "join_main", lambda *results: results)
    assert has_stream_race(gpu_pipeline, CAMERA_COUNT)


def test_pipeline_synchronizes_once_per_frame(gpu_pipeline):
    *earlier, last = generate_sample_observations(CAMERA_COUNT, 4)
    for observation in earlier:
        gpu_pipeline(observation)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as sync_warnings:
            gpu_pipeline(last)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(sync_warnings) == 1


def test_seeded_search_is_deterministic_and_synchronizes_once():
    model, runtime = load_world_model(), Runtime("pytorch", torch.device("cuda"))
    first, second = make_plan_function(model, runtime), make_plan_function(model, runtime)
    assert (first(None) == second(None)).all()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as sync_warnings:
            first(None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(sync_warnings) == 1
