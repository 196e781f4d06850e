import pytest

from perception.policies.waypoint.training import action_loss, subgoal_loss


@pytest.fixture
def reduced_sample_counts(monkeypatch):
    """For a policy training of a few steps, which would draw few of the default's samples."""
    for module in (action_loss, subgoal_loss):
        monkeypatch.setattr(module, "_SAMPLE_COUNT", 2000)
