"""The recordings that every method pre-trains on: tasks other than `stack`, and mixed rigs."""

import shutil

from perception.datasets.recording import find_bags
from perception.sim.collect import DemonstrationStyle, collect_demonstrations
from perception.sim.episode import EpisodeConfig

_SUBSETS = [
    ("place", 70, 1),
    ("place", 10, 2),
    ("drawer", 30, 1),
    ("recall", 20, 1),
    ("order", 20, 1),
]


def collect_cached(directory, setting, seeds, rate=2):
    if not directory.exists():
        shutil.rmtree(partial_directory := directory.with_suffix(".part"), ignore_errors=True)
        collect_demonstrations(setting, seeds, partial_directory, DemonstrationStyle(rate=rate))
        partial_directory.rename(directory)
    return find_bags([directory])


def collect_corpus(directory):
    bags = []
    for index, (task, count, cameras) in enumerate(_SUBSETS):
        seeds = range(30_000 + 1000 * index, 30_000 + 1000 * index + count)
        bags += collect_cached(
            directory / f"corpus{index}", EpisodeConfig(task, "seen", "seen", cameras), seeds
        )
    return bags
