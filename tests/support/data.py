"""Third-party recordings, read from ../shared/data."""

from functools import cache
from pathlib import Path

import pytest

from perception.datasets.recording import Recording

ROOT = Path(__file__).parents[2]


def get_external_data_path(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the external test data ../shared/data/{name} is absent")
    return path


@cache
def load_shelf_observations():
    """The 15 observations of a real RealSense."""
    return list(Recording(get_external_data_path("shelf_bag")))
