"""`make bench-act`. The camera is fixed, since ACT is not designed for viewpoint changes."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.ablations.baseline import BaselineVariant
from benchmarks.ablations.score import run_episode
from benchmarks.act.client import ActClient
from benchmarks.scenes import make_observations
from benchmarks.tables import compute_percentiles, measure_interleaved, print_table
from perception.datasets.recording import find_bags
from perception.sim.collect import collect_demonstrations
from perception.sim.episode import EpisodeConfig

VIEW, DEMONSTRATION_COUNT, STEPS, FIRST_EVALUATION_SEED = "37", 50, 300, 182_000


def _measure_training_time(bags, model_directory):
    """Returns the CPU seconds of `train policy`, including startup and feature extraction."""
    command = [
        sys.executable,
        "-m",
        "perception",
        "train",
        "policy",
        bags,
        "--out",
        model_directory,
    ]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([*command, "--architecture", "waypoint", "--steps", str(STEPS)], check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def compare_policies(directory, episode_count):
    def count_successes(policy):
        return sum(
            run_episode(policy, "place", FIRST_EVALUATION_SEED + n, VIEW)
            for n in range(episode_count)
        )

    collect_demonstrations(
        EpisodeConfig("place", VIEW),
        range(50_000, 50_000 + DEMONSTRATION_COUNT),
        directory / "bags",
    )
    seconds = _measure_training_time(directory / "bags", directory / "model")
    (waypoint_policy := BaselineVariant()).load(directory / "model")
    timings = measure_interleaved({"": waypoint_policy.stack}, make_observations(100), rounds=1)
    latency = timings[""][0]
    rows = [["perception", round(seconds), STEPS, count_successes(waypoint_policy), latency]]
    with closing(ActClient(find_bags([directory / "bags"]), directory)) as act:
        for budget in (seconds, 10 * seconds):
            steps = act.train(budget)
            rows.append(
                [
                    "ACT",
                    round(budget),
                    steps,
                    count_successes(act),
                    compute_percentiles(act.latencies)[0],
                ]
            )
    header = ["", "CPU seconds", "Steps", f"Successes of {episode_count}", "Inference p50, ms"]
    print_table(f"`place` from {DEMONSTRATION_COUNT} demonstrations, on one core", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=20)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # else spinning threads add CPU time
    with tempfile.TemporaryDirectory() as temporary_directory:
        compare_policies(Path(temporary_directory), parser.parse_args().episodes)
