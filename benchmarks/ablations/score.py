"""The same demonstrations, steps and episodes for every variant."""

from collections import deque

import numpy as np

from benchmarks.ablations.variants import BASELINE, VARIANTS
from perception.datasets.factory import open_episodes
from perception.policies.language.config import LanguageConfig
from perception.policies.language.sentence_encoder import SentenceEncoder
from perception.policies.training_data import load_training_data
from perception.policies.waypoint.training.examples import build_examples
from perception.policies.waypoint.training.train import make_policy_config
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim.collect import DemonstrationStyle, collect_demonstrations
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.training.config import TrainConfig
from perception.training.trainer import Trainer
from perception.types import DEFAULT_STEP_SECONDS

TASKS = ("stack", "recall", "disturbed")
_DEMONSTRATION_SEEDS = {"stack": range(100), "recall": range(100, 250)}
_FIRST_EVALUATION_SEED = 180_000
_STALL_TIMEOUT = 4.0  # seconds without motion after which an episode has failed


def prepare_demonstrations(directory):
    for task, seeds in _DEMONSTRATION_SEEDS.items():
        collect_demonstrations(
            EpisodeConfig(task), seeds, directory / "bags", DemonstrationStyle(rate=2)
        )
    data = load_training_data(open_episodes([directory / "bags"]), TrainConfig())
    examples, _ = build_examples(data)
    language = SentenceEncoder(LanguageConfig()).config
    return make_policy_config(examples, [], language, **data.config_fields), examples


def train_variant(config, examples, steps, directory, name):
    (output_directory := directory / name).mkdir()
    with VARIANTS[name].apply_patches():
        VARIANTS[name].train(
            config, examples, Trainer(output_directory, seed=0), steps, output_directory
        )


def evaluate_variant(episode_count, directory, name):
    variant, seeds = (
        VARIANTS[name],
        range(_FIRST_EVALUATION_SEED, _FIRST_EVALUATION_SEED + episode_count),
    )
    with variant.apply_patches():
        variant.load(directory / (name if variant.needs_training else BASELINE))
        return [name, *(sum(run_episode(variant, task, seed) for seed in seeds) for task in TASKS)]


def run_episode(variant, task, seed, views="unseen"):
    episode = SimEpisode(EpisodeConfig(task, views), seed)
    synchronizer, positions = (
        ObservationSynchronizer(episode.rig),
        deque(maxlen=round(_STALL_TIMEOUT / DEFAULT_STEP_SECONDS)),
    )
    variant.start_episode(episode, seed)

    def select_action():
        positions.append(episode.task.world.hand)
        is_stalled = len(positions) == positions.maxlen and np.ptp(positions, axis=0).max() < 0.005
        return None if is_stalled else variant.select_action(synchronizer.poll_observation())

    return episode.run(synchronizer.add_message, select_action, DEFAULT_STEP_SECONDS)
