"""Few-shot success on `stack` after each pre-training method."""

import json
from functools import partial

import numpy as np

from benchmarks.ablations.baseline import BaselineVariant
from benchmarks.ablations.score import run_episode
from benchmarks.pretraining.corpus import collect_cached, collect_corpus
from benchmarks.tables import print_table
from perception.datasets.factory import open_episodes
from perception.policies.waypoint.hop.pretrain import pretrain_hop
from perception.policies.waypoint.training.train import train_policy
from perception.sim.episode import EpisodeConfig
from perception.training.config import TrainConfig
from perception.utils.files import write_json
from perception.utils.parallel import parallel_map

STEPS, FINE_TUNING_STEPS = 1500, 400
SEEDS, DEMONSTRATION_COUNTS, EPISODE_COUNT, FIRST_EVALUATION_SEED = range(3), (10, 25), 12, 181_000
METHODS = {
    "none": None,
    "hop": pretrain_hop,
    "hop-without-order": partial(pretrain_hop, tasks=("mlm", "tim", "aph")),
    "imitation": train_policy,
}


def compare_trunks(directory):
    bags = collect_corpus(directory)
    for seed in SEEDS:
        _collect_demonstrations(directory, seed)
    parallel_map(
        partial(_pretrain_trunk, directory, bags),
        [n for n in METHODS if METHODS[n]],
        "pre-training",
        1,
    )
    scores = json.loads((directory / "hop/training.json").read_text())["per_cent_right"]
    rows = [[name, *score.values()] for name, score in scores.items()]
    print_table(
        "HOP's tasks on validation episodes, accuracy in per cent", ["", *scores["aph"]], rows
    )

    jobs = [
        (name, count, seed) for name in METHODS for count in DEMONSTRATION_COUNTS for seed in SEEDS
    ]
    successes = np.reshape(
        parallel_map(partial(_count_successes, directory), jobs, "", 1),
        (len(METHODS), len(DEMONSTRATION_COUNTS), -1),
    )
    rows = [
        [name, *(f"{per_seed.mean() / EPISODE_COUNT:.0%} {per_seed.tolist()}" for per_seed in row)]
        for name, row in zip(METHODS, successes, strict=True)
    ]
    print_table(
        f"Success, and of {EPISODE_COUNT} for each seed",
        ["", *map("{} demonstrations".format, DEMONSTRATION_COUNTS)],
        rows,
    )


def _collect_demonstrations(directory, seed):
    first_seed = 40_000 + 100 * seed
    return collect_cached(
        directory / f"stack{seed}",
        EpisodeConfig("stack"),
        range(first_seed, first_seed + max(DEMONSTRATION_COUNTS)),
    )


def _pretrain_trunk(directory, bags, name):
    if not (directory / name / "training.json").exists():
        METHODS[name](
            open_episodes(bags), TrainConfig(steps=STEPS), directory / name, overwrite=True
        )


def _count_successes(directory, job):
    name, count, seed = job
    output_directory = directory / f"{name}-{count}-{seed}"
    if not (score := output_directory / "score.json").exists():
        bags = _collect_demonstrations(directory, seed)[:count]
        pretrained_path = METHODS[name] and directory / name
        train_policy(
            open_episodes(bags),
            TrainConfig(steps=FINE_TUNING_STEPS, seed=seed, pretrained_path=pretrained_path),
            output_directory,
            overwrite=True,
        )
        (policy := BaselineVariant()).load(output_directory)
        first_seed = FIRST_EVALUATION_SEED + EPISODE_COUNT * seed
        write_json(
            score,
            sum(
                run_episode(policy, "stack", n)
                for n in range(first_seed, first_seed + EPISODE_COUNT)
            ),
        )
    return json.loads(score.read_text())
