"""Latency against task success for several encoder configurations, on the same demonstrations."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.scenes import INSTRUCTION, make_observations
from benchmarks.tables import measure_interleaved, print_table
from perception.datasets.factory import open_episodes
from perception.engines.runtime import choose_runtime
from perception.evaluation.closed_loop import EvalConfig, run_episode
from perception.policies.pipeline import create_pipeline
from perception.policies.waypoint.model import WaypointModel
from perception.policies.waypoint.training.train import train_policy
from perception.sim.collect import DemonstrationStyle, collect_demonstrations
from perception.sim.episode import EpisodeConfig
from perception.training.config import TrainConfig
from perception.utils.allocator import reuse_large_buffers
from perception.utils.parallel import parallel_map
from perception.vision.config import EncoderConfig

CONFIGS = [
    EncoderConfig(blocks=2, width=336, height=252),
    EncoderConfig(blocks=12),
    EncoderConfig(blocks=4),
    EncoderConfig(blocks=2),
]
TASKS = {"place": "40 mm cube", "place-small": "15 mm cube"}
DEMONSTRATION_COUNT, STEPS, SEEDS = 120, 800, range(110_000, 110_030)


def _count_successes(directory, index):
    output_directory = directory / str(index)
    train_policy(
        open_episodes([directory / "bags"]),
        TrainConfig(encoder=CONFIGS[index], steps=STEPS),
        output_directory,
    )
    trials = (EvalConfig(EpisodeConfig(task, "unseen"), output_directory) for task in TASKS)
    return [sum(run_episode(trial, seed) is None for seed in SEEDS) for trial in trials]


def main(directory):
    for index, task in enumerate(TASKS):
        seeds = range(index * DEMONSTRATION_COUNT, (index + 1) * DEMONSTRATION_COUNT)
        collect_demonstrations(
            EpisodeConfig(task), seeds, directory / "bags", DemonstrationStyle(rate=2)
        )
    indices = range(len(CONFIGS))
    successes = parallel_map(
        partial(_count_successes, directory),
        indices,
        "encoder configurations",
        min_jobs_per_worker=1,
    )
    pipelines = {
        i: create_pipeline(WaypointModel.load(directory / str(i)), 1, choose_runtime(), INSTRUCTION)
        for i in indices
    }
    latency = measure_interleaved(pipelines, make_observations(200))
    rows = [
        [config.blocks, f"{config.width}×{config.height}", latency[i][0], *successes[i]]
        for i, config in enumerate(CONFIGS)
    ]
    print_table(
        f"Successes of {len(SEEDS)}", ["Blocks", "Input", "p50, ms", *TASKS.values()], rows[::-1]
    )


if __name__ == "__main__":
    reuse_large_buffers()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
