"""Frame to tokens and frame to action, without ROS 2."""

import torch
from torch.nn import functional as F

from benchmarks.baselines import (
    BASELINE_ENCODERS,
    CPU,
    BaselineVisionPipeline,
    build_baseline_pipeline,
)
from benchmarks.scenes import INSTRUCTION, make_observations
from benchmarks.tables import LATENCY_HEADER, compute_ratio_rows, measure_interleaved, print_table
from perception.engines.runtime import Runtime, choose_runtime
from perception.policies.pipeline import create_pipeline
from perception.policies.waypoint.model import WaypointModel
from perception.utils.parallel import get_core_count
from perception.vision.pipeline import VisionPipeline

FRAME_COUNT = 215


def wrap_with_thread_count(count, run):
    """The stack limits PyTorch to one thread, which must not slow the eager baseline."""

    def run_with_threads(observation):
        if torch.get_num_threads() != count:
            torch.set_num_threads(count)
        return run(observation)

    return run_with_threads


def build_candidates(pipeline, build_baseline):
    baselines = {
        n: wrap_with_thread_count(get_core_count() if "eager" in n else 1, build_baseline(p))
        for n, p in BASELINE_ENCODERS.items()
    }
    return {"perception": wrap_with_thread_count(1, pipeline), **baselines}


def benchmark_runtimes():
    model = WaypointModel.load()
    config = model.config.encoder.model_copy(update={"blocks": 12, "digest": None})
    memory = model.config.memory
    pipeline, reference = (
        VisionPipeline(config, memory, 1, r)
        for r in (choose_runtime("openvino"), Runtime("pytorch", CPU))
    )
    cosines = [
        F.cosine_similarity(pipeline(o).features, reference(o).features, dim=-1).mean()
        for o in make_observations(20)
    ]
    results = measure_interleaved(
        build_candidates(
            pipeline,
            lambda build_encoder: BaselineVisionPipeline(config, memory, build_encoder(config)),
        ),
        make_observations(FRAME_COUNT),
    )
    details = f"{pipeline.encoder.engine.name}, mean token cosine {sum(cosines) / len(cosines):.3f}"
    print_table(
        f"All 12 blocks, frame to 3D tokens ({details})",
        LATENCY_HEADER,
        compute_ratio_rows(results),
    )


def benchmark_default_model():
    model = WaypointModel.load()
    pipeline = create_pipeline(model, 1, choose_runtime("openvino"), INSTRUCTION)
    results = measure_interleaved(
        build_candidates(
            pipeline, lambda build_encoder: build_baseline_pipeline(model, build_encoder)
        ),
        make_observations(FRAME_COUNT),
    )
    print_table(
        "The shipped model against 12 blocks, frame to action",
        LATENCY_HEADER,
        compute_ratio_rows(results),
    )


def benchmark_other_rigs():
    model, rows = WaypointModel.load(), []
    for size, cameras in [
        ((320, 240), 1),
        ((1280, 720), 1),
        ((1920, 1080), 1),
        ((640, 480), 2),
        ((640, 480), 3),
    ]:
        pipeline = create_pipeline(model, cameras, choose_runtime("openvino"), INSTRUCTION)
        times = measure_interleaved(
            {"": pipeline}, make_observations(FRAME_COUNT, size, cameras), rounds=1
        )[""]
        rows.append([f"{cameras} × {size[0]}×{size[1]}", *times])
    print_table("Other rigs, frame to action", ["Cameras", "p50, ms", "p99, ms"], rows)
