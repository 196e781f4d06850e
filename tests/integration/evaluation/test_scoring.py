import json

import pytest

from perception.cli.main import main
from perception.evaluation.closed_loop import EvalConfig, run_episode
from perception.sim.episode import EpisodeConfig


def test_shipped_policy_places_objects_from_unseen_views_and_wordings(tmp_path):
    assert main(["eval", "--episodes", "5", "--seed", "300000", "--out", str(tmp_path)]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["views"], summary["wording"]) == ("unseen", "unseen")
    assert summary["successes"] == summary["episodes"] == 5
    assert summary["interval"] == [0.5655, 1.0]


@pytest.mark.parametrize("task", ["stack", "sort", "order", "recall", "drawer", "disturbed"])
def test_shipped_policy_completes_other_tasks(task):
    assert run_episode(EvalConfig(EpisodeConfig(task, "unseen", "unseen")), 300_000) is None


def test_shipped_policy_accepts_three_cameras_with_wrist_camera():
    assert (
        run_episode(EvalConfig(EpisodeConfig("stack", "unseen", "unseen", cameras=3)), 300_001)
        is None
    )


def test_shipped_policy_holds_with_blank_camera():
    assert "not in view" in run_episode(
        EvalConfig(EpisodeConfig("place", "unseen"), blank=True), 300_000
    )


def test_untrained_task_is_refused():
    assert run_episode(EvalConfig(EpisodeConfig("wipe")), 300_000).startswith(
        "refused: this model never"
    )
