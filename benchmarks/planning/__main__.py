"""Planner ablations: python -m benchmarks.planning [--bags DIRECTORY]

Without --bags, it first collects the play data that the bundled model was trained on.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.planning.ablations import (
    TASKS,
    VARIANTS,
    evaluate_embedding,
    evaluate_variant,
    run_hand_only_baseline,
)
from benchmarks.tables import print_table
from perception.datasets.recording import find_bags
from perception.policies.mpc.training.contrastive_loss import NEGATIVE_TYPES
from perception.sim.collect import DemonstrationStyle, collect_demonstrations
from perception.sim.episode import EpisodeConfig
from perception.utils.allocator import reuse_large_buffers
from perception.utils.parallel import parallel_map


def main(options, scratch_directory):
    rows = parallel_map(partial(evaluate_variant, options.episodes), list(VARIANTS), "variants", 1)
    print_table(f"Successes of {options.episodes}", ["", *TASKS], rows)
    success_count = sum(parallel_map(run_hand_only_baseline, range(142_000, 142_200), "hand only"))
    print(f"\nSteering only the hand: {success_count} of 200 pushes")
    if not options.bags:
        collect_demonstrations(
            EpisodeConfig("play"),
            range(20_000, 20_260),
            scratch_directory / "bags",
            DemonstrationStyle(rate=2),
        )
    evaluate = partial(
        evaluate_embedding,
        find_bags([options.bags or scratch_directory / "bags"]),
        options.steps,
        scratch_directory,
    )
    header = ["", "Retrieval", "Blind", "Chance", "Matching", "Blind", "Chance"]
    print_table(
        "The embedding alone, accuracy in per cent",
        header,
        parallel_map(evaluate, ["", *NEGATIVE_TYPES], "", 1),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bags", type=Path)
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--steps", type=int, default=800)
    reuse_large_buffers()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(parser.parse_args(), Path(temporary_directory))
