"""`perception replay`: run episodes through the stages of a live run, without dropping frames."""

import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from perception.config.rig import SensorsConfig
from perception.datasets.episode_source import EpisodeSource
from perception.engines.runtime import choose_runtime
from perception.errors import PerceptionError
from perception.evaluation.motion_plots import make_command_plots, make_prediction_plots
from perception.evaluation.npz_writer import StreamingNpzWriter
from perception.evaluation.policy_evaluator import PolicyEvaluator, make_action_row
from perception.evaluation.remote_evaluator import RemotePolicyEvaluator
from perception.evaluation.replay_input import BagInput, ReplayInput, open_replay_input
from perception.evaluation.report import ReportSection, render_heatmap_overlays, write_report
from perception.evaluation.world_model_evaluator import WorldModelEvaluator
from perception.policies.factory import create_policy, load_model
from perception.policies.instruction_policy import InstructionPolicy
from perception.policies.mpc.model import WorldModel
from perception.policies.policy import PolicyContext
from perception.policies.remote.config import ServerConfig
from perception.sensors.registration import to_metres
from perception.types import SECOND, ActionChunk, Observation
from perception.utils.files import write_json
from perception.utils.parallel import parallel_map
from perception.utils.timing import LatencyStatistics
from perception.vision.pipeline import VisionPipeline
from perception.vision.tokens import Tokens

ReplayEvaluator = PolicyEvaluator | WorldModelEvaluator

_IMAGE_COUNT, _MEMORY_COLUMNS = 8, 150  # per bag, regardless of its duration
_MAX_FULL_SECTIONS = (
    25  # more bags share this many bags' images and columns, to bound the page size
)


@dataclass(frozen=True)
class ReplayConfig:
    model_directory: Path | None = None
    engine: str = "auto"
    save_tokens: bool = False
    save_rerun: bool = False
    instruction: str | None = None  # overrides each bag's instruction
    server: ServerConfig | None = None  # replaces `model_directory` and `engine`
    rig: SensorsConfig | None = None  # with which the episodes were opened


def replay_episodes(
    episodes: list[EpisodeSource], output_directory: Path, options: ReplayConfig
) -> dict[str, Any]:
    """Return the summary that is also written to `summary.json`."""
    _load_stages.cache_clear()  # the model directory may have changed since the last call
    if len(episodes) == 1:
        sections = [_replay_episode(options, (output_directory, episodes[0]), show_progress=True)]
    else:
        jobs = [(output_directory / f"{n:03d}_{x.name}", x) for n, x in enumerate(episodes)]
        detail_ratio = min(_MAX_FULL_SECTIONS / len(jobs), 1)
        replay_episode = partial(_replay_episode, options, detail_ratio=detail_ratio)
        if options.server:  # parallel bags would queue at the server, and raise its latency
            sections = [replay_episode(job) for job in tqdm(jobs, "replaying", mininterval=1)]
        else:
            sections = parallel_map(replay_episode, jobs, "replaying")
    bag_summaries = [section.summary for section in sections]
    frames = sum(bag["frames"] for bag in bag_summaries)
    is_partial = any(bag["partial"] for bag in bag_summaries)
    summary = {"frames": frames, "partial": is_partial, "bags": bag_summaries}
    write_report(sections, output_directory / "report.html")
    write_json(output_directory / "summary.json", summary)
    return summary


@lru_cache(maxsize=3)
def _load_stages(
    model_directory: Path | None, engine: str, camera_count: int
) -> tuple[VisionPipeline, ReplayEvaluator]:
    runtime = choose_runtime(engine)
    model = load_model(model_directory)
    evaluator: ReplayEvaluator
    if isinstance(model, WorldModel):  # a recording has no goal, so its predictions are scored
        evaluator = WorldModelEvaluator(model, camera_count, runtime)
    else:
        policy = create_policy(model, PolicyContext(camera_count, runtime))
        if not isinstance(policy, InstructionPolicy):
            raise PerceptionError("This model needs a goal, which a recording does not have.")
        evaluator = PolicyEvaluator(policy)
    return VisionPipeline(
        evaluator.config.encoder, evaluator.config.memory, camera_count, runtime
    ), evaluator


def _replay_episode(
    options: ReplayConfig,
    job: tuple[Path, EpisodeSource],
    show_progress: bool = False,
    detail_ratio: float = 1,
) -> ReportSection:
    output_directory, recording = job[0], open_replay_input(job[1], options.rig)
    sensors = recording.sensors
    evaluator: ReplayEvaluator | RemotePolicyEvaluator
    with ExitStack() as exit_stack:
        if options.server:
            vision, evaluator = None, RemotePolicyEvaluator(options.server, sensors)
            exit_stack.callback(evaluator.close)
        else:
            vision, evaluator = _load_stages(
                options.model_directory, options.engine, len(sensors.cameras)
            )
        output_directory.mkdir(parents=True, exist_ok=True)
        return _EpisodeReplayer(recording, vision, evaluator, detail_ratio).run(
            output_directory, options, show_progress
        )


class _EpisodeReplayer:
    def __init__(
        self,
        recording: ReplayInput,
        vision: VisionPipeline | None,
        evaluator: ReplayEvaluator | RemotePolicyEvaluator,
        detail_ratio: float,
    ) -> None:
        """A policy server's evaluator has no `vision`, and so no tokens, heatmap or memory bank."""
        self._recording, self._vision, self._evaluator = recording, vision, evaluator
        self._detail_ratio = detail_ratio
        self._timings: dict[str, LatencyStatistics] = defaultdict(LatencyStatistics)
        self._section = ReportSection({})
        self._frame_count, self._instruction = 0, ""
        self._hold_counts: Counter[str] = Counter()  # frame count by hold reason
        self._seconds = 0.0
        self._valid_depth = np.zeros(len(recording.sensors.cameras))

    def run(
        self, output_directory: Path, options: ReplayConfig, show_progress: bool
    ) -> ReportSection:
        recording, evaluator = self._recording, self._evaluator
        if self._vision:
            self._vision.reset()
        evaluator.reset()
        with ExitStack() as exit_stack:
            row_writer = exit_stack.enter_context(
                StreamingNpzWriter(output_directory / evaluator.output_filename)
            )
            token_writer = exit_stack.enter_context(
                StreamingNpzWriter(output_directory / "tokens.npz")
            )
            if options.save_rerun:
                from perception.evaluation.rerun_logger import RerunLogger

                log = RerunLogger(output_directory / "replay.rrd", recording.sensors.cameras)
                exit_stack.enter_context(closing(log))
            start_time, last_ns = time.perf_counter(), None
            name, total = recording.name, recording.expected_frame_count
            for observation in tqdm(
                recording, name, total, unit="frame", disable=not show_progress
            ):
                # Accumulate, so that the time stays monotonic where the bag's stamps jump back.
                self._seconds += (
                    max(observation.stamp_ns - (last_ns or observation.stamp_ns), 0) / SECOND
                )
                last_ns = observation.stamp_ns
                self._instruction = evaluator.apply_instruction(
                    options.instruction, recording.instruction
                )
                tokens, chunk, row = self._step(observation)
                if row:
                    row_writer.append_row(
                        stamp_ns=chunk.stamp_ns,
                        restarts=recording.clock_reset_count,
                        **row,
                    )
                if options.save_tokens and tokens:
                    xyz = tokens.centres().cpu()
                    features = tokens.features.flatten(0, 1).cpu()
                    token_writer.append_row(
                        stamp_ns=tokens.stamp_ns, xyz=xyz.numpy(), features=features.numpy()
                    )
                if options.save_rerun:
                    log.log_frame(self._seconds, observation, tokens, chunk)
                self._update_report(observation, tokens)
            self._section.summary = self._build_summary(time.perf_counter() - start_time)
            motions = recording.compute_trajectories()
            self._section.summary |= evaluator.compute_metrics(row_writer.read_blocks(), motions)
            if not isinstance(evaluator, WorldModelEvaluator):
                self._section.prediction_plots = make_prediction_plots(
                    row_writer.read_blocks(), motions, self._frame_count, self._detail_ratio
                )
        if isinstance(recording, BagInput):
            self._section.command_plots = make_command_plots(recording.recording, motions)
        return self._section

    def _step(
        self, observation: Observation
    ) -> tuple[Tokens | None, ActionChunk, dict[str, Any] | None]:
        """Also returns the row for the evaluator's output file."""
        vision, evaluator = self._vision, self._evaluator
        if isinstance(evaluator, RemotePolicyEvaluator):
            chunk = evaluator.predict_chunk(observation, self._timings["policy server"])
            return None, chunk, make_action_row(evaluator.times, chunk)
        assert vision is not None
        stages: dict[str, Any] = {
            "camera": vision.preprocessor,
            "encoder": vision.encoder,
            "tokens": vision.unprojector,
            evaluator.stage_name: evaluator,
        }
        results: list[Any] = [observation]
        for name, stage in stages.items():
            with self._timings[name].measure_latency():
                results.append(stage(results[-1]))
                if vision.device.type == "cuda":  # otherwise the last stage gets all the time
                    torch.cuda.synchronize()
        tokens, chunk = results[-2:]
        return tokens, chunk, evaluator.make_output_row(tokens, chunk)

    def _add_model_views(
        self, evaluator: ReplayEvaluator, observation: Observation, tokens: Tokens
    ) -> None:
        config = evaluator.config
        section, progress = (
            self._section,
            self._detail_ratio * self._frame_count / self._recording.expected_frame_count,
        )
        if len(section.images) <= progress * _IMAGE_COUNT:
            heatmap = evaluator.heatmap.cpu().numpy()
            section.images.append(
                (self._seconds, render_heatmap_overlays(observation, heatmap, config.encoder))
            )
        if len(section.memory) <= progress * _MEMORY_COLUMNS:
            stored_ages = [
                (tokens.stamp_ns - stamp) / SECOND
                for stamp in tokens.memory.past_stamps_ns.tolist()
            ]
            section.window = config.memory.window
            ages = [age for age in (*stored_ages, 0.0) if age <= section.window]
            section.memory.append((self._seconds, ages))

    def _update_report(self, observation: Observation, tokens: Tokens | None) -> None:
        if tokens and not isinstance(self._evaluator, RemotePolicyEvaluator):
            self._add_model_views(self._evaluator, observation, tokens)
        for index, frame in enumerate(observation.frames):
            if frame.depth is not None:
                self._valid_depth[index] += np.isfinite(to_metres(frame.depth[::7, ::7], 1)).mean()
        self._frame_count += 1
        if hold := self._evaluator.hold:
            self._hold_counts[str(hold)] += 1

    def _build_summary(self, elapsed: float) -> dict[str, Any]:
        recording = self._recording
        cameras = recording.get_camera_statistics(self._frame_count)
        for camera, total in zip(cameras.values(), self._valid_depth, strict=True):
            camera["valid_depth"] = round(total / self._frame_count, 3)
        return {
            "name": recording.name,
            "frames": self._frame_count,
            "actions": self._frame_count,
            "holds": self._hold_counts.total(),
            "seconds": round(self._seconds, 2),
            "replay_hz": round(self._frame_count / elapsed, 1),
            "engine": self._vision.encoder.engine.name if self._vision else "a policy server",
            "instruction": self._instruction,
            "partial": bool(recording.defects),
            "notes": self._collect_notes(),
            "cameras": cameras,
            "latency": {
                name: timing.compute_percentiles() for name, timing in self._timings.items()
            },
        }

    def _collect_notes(self) -> list[str]:
        recording, evaluator = self._recording, self._evaluator
        points = (
            None
            if isinstance(evaluator, RemotePolicyEvaluator)
            else evaluator.config.encoder.points
        )
        notes = [f"The recording is partial: {gap}." for gap in recording.defects]
        notes += recording.collect_notes(self._frame_count, points)
        for name, camera in recording.sensors.cameras.items():
            if camera.depth is None and points == "depth":
                notes.append(f"Camera {name} has no depth, so its tokens are 2D, with no points.")
        return notes + [
            f"The policy held still on {count} of {self._frame_count} frames: {hold_reason}."
            for hold_reason, count in self._hold_counts.items()
        ]
