"""`make bench`: prints the named tables, or all of them."""

import argparse
from functools import partial

from benchmarks import in_process
from benchmarks.commands import benchmark_commands
from benchmarks.over_topics import benchmark_other_inputs, benchmark_topic_latency
from benchmarks.planning.speed import benchmark_planner_speed
from perception.utils.allocator import reuse_large_buffers

TABLES = {
    "runtime": in_process.benchmark_runtimes,
    "model": in_process.benchmark_default_model,
    "rigs": in_process.benchmark_other_rigs,
    "planner": benchmark_planner_speed,
    "topics": partial(benchmark_topic_latency, 20),
    "inputs": partial(benchmark_other_inputs, 10),
    "commands": benchmark_commands,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=TABLES, help=", ".join(TABLES))
    parser.add_argument(
        "--soak", action="store_true", help="measure topic latency for 300 s instead"
    )
    arguments = parser.parse_args()
    reuse_large_buffers()  # also speeds up the baselines in this process
    if arguments.soak:
        benchmark_topic_latency(300, include_baselines=False)
    else:
        for run_benchmark in [TABLES[name] for name in arguments.tables]:
            run_benchmark()
