"""`perception pretrain hop`: trains a trunk for `train policy --from` on bags with instructions."""

import logging
from collections import defaultdict
from collections.abc import Collection
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perception.datasets.episode_source import EpisodeSource
from perception.errors import PerceptionError
from perception.policies.language.sentence_encoder import SentenceEncoder
from perception.policies.waypoint.hop.fusion import FusionNetwork
from perception.policies.waypoint.hop.pretext_tasks import TASK_WEIGHTS, PretextResult, PretextTasks
from perception.policies.waypoint.model import WaypointModel
from perception.policies.waypoint.network import PolicyNetwork
from perception.policies.waypoint.training.keypoint_loss import fit_statistics
from perception.policies.waypoint.training.train import collect_examples
from perception.policies.waypoint.training.views import ViewDataset
from perception.training.config import TrainConfig, open_training_run
from perception.training.trainer import flush_denormals, select_training_device

_log = logging.getLogger(__name__)

_EVALUATION_BATCH_COUNT = 25  # per task


def pretrain_hop(
    episodes: list[EpisodeSource],
    train_config: TrainConfig,
    output_directory: Path,
    overwrite: bool = False,
    tasks: Collection[str] = tuple(TASK_WEIGHTS),
) -> dict[str, Any]:
    """Returns the summary, which is also written to `training.json`."""
    config, train_examples, validation_examples, _ = collect_examples(
        episodes, train_config, output_directory, overwrite
    )
    config, device = config.model_copy(update={"kind": "trunk"}), select_training_device()
    ids, present = SentenceEncoder(config.language).tokenize(
        [x.instruction for x in train_examples]
    )
    word_ids = ids[:, 1:-1][present[:, 2:]].unique()  # without the start and end tokens
    torch.manual_seed(train_config.seed)
    policy = PolicyNetwork(config)
    network = FusionNetwork(policy, config, max(len(word_ids), 1)).to(device)
    views = ViewDataset(train_examples, config.waypoints, device)
    fit_statistics(policy.keypoint_detector, views)
    pretext_tasks = PretextTasks(views, config, network, word_ids)
    available_tasks = pretext_tasks.get_available_tasks()
    if unavailable := [name for name in tasks if name not in available_tasks]:
        reason = "mlm and tim need two instructions"
        if len(unavailable) == len(tasks):
            raise PerceptionError(f"None of the requested tasks is available: {reason}.")
        _log.warning("Skipping tasks %s: %s.", ", ".join(unavailable), reason)
    task_names = [name for name in available_tasks if name in tasks]

    def compute_loss(rng: np.random.Generator) -> Tensor:
        batch = pretext_tasks.sample_batch(rng)
        return torch.stack(
            [TASK_WEIGHTS[name] * available_tasks[name](batch, rng).loss for name in task_names]
        ).sum()

    data_paths = [example.features.path for example in train_examples]
    settings = task_names, config.waypoints
    with (
        open_training_run(train_config, output_directory, data_paths, None, settings) as (
            trainer,
            summary,
        ),
        flush_denormals(),
    ):
        trainer.fit("trunk", network, compute_loss, train_config.steps, 2e-3, weight_decay=0.05)
        WaypointModel(config, policy).save(output_directory)
        if validation_examples:
            summary["held_back"] = [example.features.source.name for example in validation_examples]
            try:
                validation_tasks = PretextTasks(
                    ViewDataset(validation_examples, config.waypoints, device),
                    config,
                    network,
                    word_ids,
                )
                summary["per_cent_right"] = _evaluate_tasks(validation_tasks, task_names)
            except PerceptionError as error:
                _log.warning("Cannot evaluate on the validation bags. %s", error)
    return summary


@torch.no_grad()
def _evaluate_tasks(pretext_tasks: PretextTasks, names: list[str]) -> dict[str, dict[str, float]]:
    """`misled` is a control: the same labels, with shuffled frames of other trajectories."""
    tasks = {
        name: task for name, task in pretext_tasks.get_available_tasks().items() if name in names
    }
    results: dict[str, dict[str, list[PretextResult]]] = {name: defaultdict(list) for name in tasks}
    for seed in range(_EVALUATION_BATCH_COUNT):
        with_hand, without_hand = (
            pretext_tasks.sample_batch(np.random.default_rng(seed), probability)
            for probability in (1, 0)
        )
        control_frames = pretext_tasks.sample_batch(np.random.default_rng([seed, 1]), 1).frames
        control_frames = torch.stack(
            [frames[torch.randperm(len(frames))] for frames in control_frames]
        )
        batches = {
            "with_hand": with_hand,
            "without_hand": without_hand,
            "misled": with_hand._replace(frames=control_frames),
        }
        for (name, task), (label, batch) in product(tasks.items(), batches.items()):
            results[name][label].append(task(batch, np.random.default_rng([seed, 2])))
    scores: dict[str, dict[str, float]] = {name: {} for name in tasks}
    for name, score in scores.items():
        for label, batch_results in results[name].items():
            is_correct = torch.cat([result.is_correct for result in batch_results])
            score[label] = round(100 * int(is_correct.sum()) / max(len(is_correct), 1), 1)
        score["chance"] = round(
            100 * float(np.mean([result.chance_accuracy for result in batch_results])), 1
        )
        score["questions"] = len(is_correct)
    return scores
