"""Policy ablations, each with the same small training budget."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.ablations.score import (
    TASKS,
    evaluate_variant,
    prepare_demonstrations,
    train_variant,
)
from benchmarks.ablations.variants import VARIANTS
from benchmarks.tables import print_table
from perception.utils.allocator import reuse_large_buffers
from perception.utils.parallel import parallel_map

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--episodes", type=int, default=15)
    arguments = parser.parse_args()
    reuse_large_buffers()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        config, examples = prepare_demonstrations(directory)
        trained_names = [name for name, variant in VARIANTS.items() if variant.needs_training]
        parallel_map(
            partial(train_variant, config, examples, arguments.steps, directory),
            trained_names,
            "training",
            1,
        )
        rows = parallel_map(
            partial(evaluate_variant, arguments.episodes, directory), list(VARIANTS), "scoring", 1
        )
    print_table(f"Successes of {arguments.episodes}, from unseen views", ["", *TASKS], rows)
