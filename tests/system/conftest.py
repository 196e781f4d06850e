import os

import pytest

from interfaces.generate import generated
from support.data import ROOT


@pytest.fixture(scope="session")
def generated_types_env():
    return generated()


@pytest.fixture
def reduced_frame_rate(monkeypatch):
    """In lockstep, a stack's CPU time is proportional to the simulator's frame rate."""
    directory = ROOT / "tests/support/reduced_frame_rate"
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
