"""Timing, and results as Markdown."""

import time

import numpy as np


def compute_percentiles(seconds):
    return np.percentile(seconds, (50, 99)) * 1000


def measure_interleaved(candidates, observations, rounds=5):
    """Returns p50 and p99 in ms. Candidates alternate, so that system noise affects all."""
    seconds = {name: [] for name in candidates}
    for indices in np.array_split(np.arange(len(observations)), rounds):
        for name, run in candidates.items():
            time.sleep(0.3)  # the previous runtime's threads spin for a while
            for position, index in enumerate(indices):
                start = time.perf_counter()
                run(observations[index])
                if position >= 3:
                    seconds[name].append(time.perf_counter() - start)
    return {name: compute_percentiles(times) for name, times in seconds.items()}


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(
            "| " + " | ".join(f"{x:.1f}" if isinstance(x, float) else str(x) for x in row) + " |",
            flush=True,
        )


def compute_ratio_rows(results):
    """Returns rows of p50, p99 and their ratios to those of the first result."""
    reference = next(iter(results.values()))
    return [
        [name, *times, *(f"{x:.1f}×" for x in times / reference)] for name, times in results.items()
    ]


LATENCY_HEADER = ["", "p50, ms", "p99, ms", "p50 against ours", "p99 against ours"]
