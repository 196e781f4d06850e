"""python -m benchmarks.lerobot {speed,round-trip,uncalibrated,act} --out DIR"""

import argparse
from pathlib import Path

from benchmarks.lerobot import policies, speed

BENCHMARKS = {
    "speed": speed.compare_speed,
    "round-trip": policies.compare_round_trip,
    "uncalibrated": policies.evaluate_uncalibrated,
    "act": policies.evaluate_act,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--out", type=Path, default=Path("out/lerobot"), help="results are reused")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    BENCHMARKS[arguments.name](arguments.out.resolve())
