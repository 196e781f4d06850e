"""Closed-loop scoring in the simulator."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

import numpy as np
from tqdm import tqdm

from perception.engines.runtime import choose_runtime
from perception.errors import PerceptionError
from perception.evaluation.episode_video import EpisodeRecorder
from perception.evaluation.success_rate import compute_success_rate
from perception.policies.factory import load_config, load_model
from perception.policies.pipeline import InferencePipeline, create_pipeline
from perception.policies.policy import Policy
from perception.policies.remote.client import PolicyClient
from perception.policies.remote.config import ServerConfig
from perception.policies.remote.policy import RemotePolicy
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim import drivers
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.tasks import get_task
from perception.sim.tasks.goal_image import GoalImageTask
from perception.types import DEFAULT_STEP_SECONDS, ActionChunk, Observation
from perception.utils.files import write_atomically, write_json
from perception.utils.parallel import parallel_map

_MAX_VIDEO_COUNT = 10

# The videos that this process has returned, by evaluation. A worker returns at most
# `_MAX_VIDEO_COUNT`, so the caller's memory does not grow with the number of failures.
_video_counts: Counter[UUID] = Counter()


@dataclass(frozen=True)
class EvalConfig:
    episode_config: EpisodeConfig
    model: Path | None = None
    engine: str = "auto"
    blank: bool = False  # black colour and no depth, to show that the policy needs its camera
    server: ServerConfig | None = None  # replaces `model` and `engine`


def evaluate_model(config: EvalConfig, seeds: range, output_directory: Path) -> dict[str, Any]:
    """Writes videos of the first failures. Returns what is also written to `summary.json`."""
    if config.episode_config.task == "play":
        raise PerceptionError("`play` has no success condition. It is for `collect`.")
    if config.server:
        _warm_up_server(config.server, config.episode_config, seeds.start)
    else:
        load_config(config.model, _get_model_kind(config.episode_config.task))
    output_directory.mkdir(parents=True, exist_ok=True)
    record_episode = partial(_record_episode, config, uuid4())
    if config.server:  # parallel episodes would queue at the server, and raise its latency
        results = [record_episode(seed) for seed in tqdm(seeds, "evaluating", mininterval=1)]
    else:
        results = parallel_map(record_episode, seeds, "evaluating")
    failures, video_names = {}, list[str]()
    for seed, (reason, video) in zip(seeds, results, strict=True):
        if reason:
            failures[seed] = reason
        if video and len(video_names) < _MAX_VIDEO_COUNT:
            video_names.append(f"failure_{seed}.mp4")
            with write_atomically(output_directory / video_names[-1]) as path:
                path.write_bytes(video)
    summary = asdict(config.episode_config) | {
        "blank": config.blank,
        "seed": seeds.start,
        **compute_success_rate(len(seeds), len(failures)),
        "failed_seeds": list(failures),
        "failures": list(failures.values()),
        "videos": video_names,
    }
    summary |= {"policy_server": asdict(config.server)} if config.server else {}
    write_json(output_directory / "summary.json", summary)
    return summary


def _warm_up_server(server: ServerConfig, episode_config: EpisodeConfig, seed: int) -> None:
    """Raises PerceptionError for a server that cannot act at all, instead of scoring it as 0."""
    if _get_model_kind(episode_config.task) == "planner":
        raise PerceptionError(
            f"{episode_config.task} gives a goal image, and a policy server needs an instruction."
        )
    episode = SimEpisode(episode_config, seed)
    rig, synchronizer = episode.rig, ObservationSynchronizer(episode.rig)
    with closing(episode.task.world) as world, closing(PolicyClient(server, rig)) as client:
        synchronizer.add_message(drivers.make_joint_state_message(world, rig))
        for message in drivers.capture_camera_messages(world, rig):
            synchronizer.add_message(message)
        observation = synchronizer.poll_observation()
        assert observation is not None, synchronizer.describe_stall()
        client.warm_up(observation, episode.task.instruction)


@cache
def _load_pipeline(
    model_directory: Path | None, kind: str, engine: str, camera_count: int
) -> InferencePipeline[Policy]:
    return create_pipeline(load_model(model_directory, kind), camera_count, choose_runtime(engine))


def _get_model_kind(task: str) -> str:
    return "planner" if issubclass(get_task(task), GoalImageTask) else "policy"


def _record_episode(
    config: EvalConfig, evaluation_id: UUID, seed: int
) -> tuple[str | None, bytes | None]:
    """Returns `run_episode`'s result, and a failure's video as bytes: Ray needs no shared path."""
    recorder = EpisodeRecorder() if _video_counts[evaluation_id] < _MAX_VIDEO_COUNT else None
    reason = run_episode(config, seed, recorder)
    video = recorder.encode_video(f"Seed {seed}: {reason}") if recorder and reason else None
    _video_counts[evaluation_id] += video is not None
    return reason, video


def run_episode(
    config: EvalConfig, seed: int, recorder: EpisodeRecorder | None = None
) -> str | None:
    """Returns None for a success, or else how the episode ended."""
    task, camera_count = config.episode_config.task, config.episode_config.cameras
    episode = SimEpisode(config.episode_config, seed)
    try:
        if config.server:
            return run_remote_closed_loop(episode, config.server, config.blank, recorder)
        pipeline = _load_pipeline(config.model, _get_model_kind(task), config.engine, camera_count)
        return run_closed_loop(episode, pipeline, config.blank, recorder)
    finally:
        episode.task.world.close()


def run_closed_loop(
    episode: SimEpisode,
    pipeline: InferencePipeline[Any],
    blank: bool = False,
    recorder: EpisodeRecorder | None = None,
) -> str | None:
    """Runs until the policy latches a hold, or the task's time limit. Returns as `run_episode`."""
    task, policy = episode.task, pipeline.policy
    try:
        if isinstance(task, GoalImageTask):
            policy.set_goal_images([[task.render_goal_image()]])
        else:
            policy.set_instruction(task.instruction)
    except PerceptionError as refusal:
        return f"refused: {refusal}"
    if policy.refusal:
        return f"refused: {policy.refusal}"
    pipeline.reset()
    return _run_policy(episode, policy, pipeline, policy.config.memory.step, blank, recorder)


def run_remote_closed_loop(
    episode: SimEpisode,
    server: ServerConfig,
    blank: bool = False,
    recorder: EpisodeRecorder | None = None,
) -> str | None:
    """As `run_closed_loop`. The simulation runs on for as long as each reply takes."""
    with closing(PolicyClient(server, episode.rig, is_warm=True)) as client:
        policy = RemotePolicy(client.simulate_request, episode.rig.speed)
        policy.set_instruction(episode.task.instruction)
        return _run_policy(episode, policy, policy, DEFAULT_STEP_SECONDS, blank, recorder)


def _run_policy(
    episode: SimEpisode,
    policy: Policy | RemotePolicy,
    predict_chunk: Callable[[Observation], ActionChunk],
    action_period: float,
    blank: bool,
    recorder: EpisodeRecorder | None,
) -> str | None:
    synchronizer = ObservationSynchronizer(episode.rig)
    prefix = "" if isinstance(episode.task, GoalImageTask) else f"{episode.task.instruction}: "

    def select_action() -> ActionChunk | None:
        observation = synchronizer.poll_observation()
        assert observation is not None, synchronizer.describe_stall()
        chunk = predict_chunk(_blank_cameras(observation) if blank else observation)
        if recorder:
            recorder.add_frame(observation, policy.hold)
        return None if policy.is_latched else chunk

    if episode.run(synchronizer.add_message, select_action, action_period):
        return None
    if episode.stop_reason:
        return f"{prefix}stopped, as {episode.stop_reason}"
    return prefix + (f"holding, as {policy.hold}" if policy.hold else "out of time")


def _blank_cameras(observation: Observation) -> Observation:
    frames = (replace(x, color=np.zeros_like(x.color), depth=None) for x in observation.frames)
    return replace(observation, frames=tuple(frames))
