"""Ablations of the planner's components, and a baseline that controls only the hand."""

import copy
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.droid import aggregate_scores
from perception.config.rig import load_rig
from perception.datasets.factory import open_episodes
from perception.datasets.feature_cache import cache_features, create_feature_jobs
from perception.engines.runtime import choose_runtime
from perception.evaluation.closed_loop import run_closed_loop
from perception.evaluation.replay import ReplayConfig, replay_episodes
from perception.geometry import make_pose
from perception.policies.mpc.cape import Cape
from perception.policies.mpc.cost import CostWeights
from perception.policies.mpc.goal_monitor import GoalMonitor
from perception.policies.mpc.model import WorldModel
from perception.policies.mpc.planner import Planner
from perception.policies.mpc.tracking import ObjectTracks
from perception.policies.mpc.training.contrastive_loss import NEGATIVE_TYPES, GoalConvergentLoss
from perception.policies.mpc.training.dataset import PlayDataset, PlayEpisode
from perception.policies.mpc.training.segmentation import SegmentedTrajectory
from perception.policies.pipeline import InferencePipeline
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.training.trainer import Trainer
from perception.types import DEFAULT_STEP_SECONDS, ActionChunk

FIRST_SEED = 185_000
TASKS = ("goal-reach", "goal-push")
_TIME_LIMIT = 15.0  # seconds, half of the task's own


def _sample_hold_action(problem, *_):
    return problem.start.expand(1, 1, 5)


def _build_hold_samples(problem, waypoints, horizon, generator):
    return problem.start.expand(1, horizon, 5)


# For each variant: the cost weights, and the arguments of its patches.
VARIANTS = {
    "The whole planner": (CostWeights(), []),
    "Plain CAPE": (
        CostWeights(embedding=0.25, keypoints=0, infeasibility=0),
        [
            (
                "perception.policies.mpc.trajectory_optimizer.build_initial_samples",
                _build_hold_samples,
            )
        ],
    ),
    "No embedding in the cost": (CostWeights(embedding=0), []),
    "No feasibility term": (CostWeights(infeasibility=0), []),
    "No pushes among the initial samples": (
        CostWeights(),
        [("perception.policies.mpc.initial_samples._sample_pushes", _sample_hold_action)],
    ),
    "No prediction of occluded objects": (
        CostWeights(),
        [(ObjectTracks, "apply_displacements", lambda self, _: self)],
    ),
    "No re-observation": (
        CostWeights(),
        [(GoalMonitor, "_update_reobservation", lambda *_: False)],
    ),
}
_REACH_VARIANTS = ("The whole planner", "Plain CAPE")


def _generate_episodes(task, episode_count):
    for seed in range(FIRST_SEED, FIRST_SEED + episode_count):
        episode = SimEpisode(EpisodeConfig(task, "unseen"), seed)
        episode.time_limit = min(episode.time_limit, _TIME_LIMIT)
        yield episode
        episode.task.world.close()


def evaluate_variant(episode_count, name):
    (weights, overrides), workspace = VARIANTS[name], load_rig().workspace
    pipeline = InferencePipeline(
        Planner(WorldModel.load(), 1, choose_runtime(), workspace, weights=weights)
    )
    with ExitStack() as patches:
        for override in overrides:
            patches.enter_context((patch if len(override) == 2 else patch.object)(*override))
        return [name] + [
            sum(
                run_closed_loop(episode, pipeline) is None
                for episode in _generate_episodes(task, episode_count)
            )
            if task == "goal-push" or name in _REACH_VARIANTS
            else ""
            for task in TASKS
        ]


def run_hand_only_baseline(seed):
    """Moves the hand straight to its ground-truth goal position."""
    episode = SimEpisode(EpisodeConfig("goal-push", "unseen"), seed)
    task = episode.task
    pose = make_pose(task.hand_goal) @ np.diag([1, -1, -1, 1])

    def compute_chunk():
        chunk = ActionChunk(task.world.now_ns, np.array([0.2]), pose[None], np.zeros(1))
        return chunk if task.elapsed < 5 else None

    return episode.run(
        lambda message: None, compute_chunk, DEFAULT_STEP_SECONDS, 1000, checks_obstacles=False
    )


def evaluate_embedding(bags, step_count, scratch_directory, omitted_negative):
    """Retrains only the embedding, and evaluates it alone on validation recordings."""
    model = copy.deepcopy(WorldModel.load())
    config, directory = model.config, Path(tempfile.mkdtemp(dir=scratch_directory))
    jobs = create_feature_jobs(open_episodes(bags), config.encoder, config.memory, config.channels)
    with patch("perception.policies.mpc.training.dataset.parallel_map", _build_unlabelled_episodes):
        dataset = PlayDataset(
            [cache_features(job) for job in jobs if job.copy_count], torch.device("cpu")
        )
    torch.manual_seed(0)
    model.network.cape = cape = Cape(config)
    loss = GoalConvergentLoss(
        cape, dataset, config.horizon, [x for x in NEGATIVE_TYPES if x != omitted_negative]
    )
    Trainer(directory, 0).fit("embedding", cape, loss, step_count, 2e-3, 0.05)
    replace(model, config=config.model_copy(update={"has_depth": False})).save(directory)
    validation = [job.source for job in jobs if not job.copy_count and "play" in job.source.name]
    _, scores = aggregate_scores(
        replay_episodes(validation[:10], directory, ReplayConfig(directory, "pytorch"))
    )
    name = f"No {omitted_negative} negatives" if omitted_negative else "All negatives"
    return [
        name,
        *(
            scores[metric][predictor]
            for metric in scores
            for predictor in ("model", "blind", "chance")
        ),
    ]


def _build_unlabelled_episodes(_, recordings, *args, **options):
    return [
        PlayEpisode(features, SegmentedTrajectory(features.trajectory), None)
        for features in recordings
    ]
