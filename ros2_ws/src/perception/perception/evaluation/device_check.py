"""Parity, race and latency checks of the inference pipeline on one device."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from perception.engines.cuda_stream import CudaStream
from perception.engines.runtime import Runtime
from perception.geometry import make_pose
from perception.policies.checkpoint import Model
from perception.policies.config import PolicyConfig
from perception.policies.pipeline import InferencePipeline, create_pipeline
from perception.types import SECOND, Observation
from perception.utils.findings import Finding
from perception.utils.timing import LatencyStatistics
from perception.vision.samples import load_sample_observations

_STALL_CYCLES = 20_000_000  # GPU cycles, about 10 ms: far longer than the host's time per frame
_FRAME_PERIOD_MS = 33


def check_device(
    model: Model[Any, Any], runtime: Runtime, camera_count: int = 1
) -> Iterator[Finding]:
    # Each engine passes its parity check when it is loaded.
    instruction = model.config.language.example if isinstance(model.config, PolicyConfig) else None
    pipeline = create_pipeline(model, camera_count, runtime, instruction)
    for name, engine in (
        ("encoder", pipeline.vision.encoder.engine),
        (model.config.kind, pipeline.policy.engine),
    ):
        text = f"The {name} runs on {engine.name}, and agrees with the fp32 reference."
        if engine.name.startswith(runtime.name):
            yield Finding("ok", text)
        else:
            yield Finding(
                "FAIL",
                f"{text} No {runtime.name} engine passed the parity check; try another version.",
            )
    if runtime.device.type == "cuda":
        if has_stream_race(pipeline, camera_count):
            yield Finding(
                "FAIL", "Tokens change with the timing of the CUDA streams. Use --engine openvino."
            )
        else:
            yield Finding("ok", "Tokens are independent of the timing of the CUDA streams.")

    timing = LatencyStatistics()
    for observation in generate_sample_observations(camera_count, 100):
        with timing.measure_latency():
            pipeline(observation)
    p50, p99 = timing.compute_percentiles().values()
    text = f"Inference takes {p50} ms at p50 and {p99} ms at p99."
    if p99 < _FRAME_PERIOD_MS:
        yield Finding("ok", text)
    else:
        yield Finding("warn", f"{text} Frames will be skipped at 30 Hz. Stop other heavy programs.")


def generate_sample_observations(camera_count: int, count: int) -> Iterator[Observation]:
    """Yield observations that differ in colour, depth and hand pose, to expose stale buffers."""
    samples = load_sample_observations(camera_count)
    for index in range(count):
        sample = samples[index % len(samples)]
        frames = tuple(
            replace(f, depth=f.depth + index % 50) for f in sample.frames if f.depth is not None
        )
        hand = replace(sample.hand, pose=make_pose((0, index % 50 / 1000, 0)) @ sample.hand.pose)
        yield Observation(SECOND + index * SECOND // 30, frames, hand)


def has_stream_race(pipeline: InferencePipeline[Any], camera_count: int) -> bool:
    """Stall each CUDA stream in turn, with no synchronisation between frames.

    A missing event, or a buffer that is reused too early, then changes the results from those of a
    synchronised run.
    """
    vision, observations = pipeline.vision, list(generate_sample_observations(camera_count, 12))
    streams = [*vision.preprocessor.streams, *vision.unprojector.streams, *pipeline.policy.streams]

    def run_pipeline(before_step: Callable[[], None]) -> list[torch.Tensor]:
        pipeline.reset()
        frames = []
        for observation in observations:
            before_step()
            frames.append(vision(observation))
        results = [part for tokens in frames for part in (tokens.features, tokens.points)]
        for tokens in frames:  # in a second pass, because the policy synchronises the device
            before_step()
            pipeline.policy(tokens)
            results.append(
                pipeline.policy.heatmap
            )  # the actions are all holds: no object is in view
        return [result.cpu() for result in results]

    def stall_stream(stream: CudaStream | None) -> None:
        with stream.activate() if stream else nullcontext():
            torch.cuda._sleep(_STALL_CYCLES)

    expected = run_pipeline(torch.cuda.synchronize)
    stalled_runs = (run_pipeline(partial(stall_stream, stream)) for stream in (None, *streams))
    return not all(all(map(torch.equal, expected, results)) for results in stalled_runs)
