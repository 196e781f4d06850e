"""The interpreter and the environment variables with which `lerobot` runs."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = Path("build/act/bin/python").absolute()


def make_environment(directory):
    """LeRobot's caches go into `directory`, and it makes no network requests."""
    return os.environ | {
        "PYTHONPATH": str(ROOT / "ros2_ws/src/perception"),
        "HF_HOME": str(directory / "huggingface"),
        "TORCH_HOME": str(directory / "torch"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "SVT_LOG": "1",
    }
