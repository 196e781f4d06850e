"""`eval` and `replay` with `--policy-server`."""

import json
from itertools import count

import numpy as np
import pytest
from benchmarks.policy_server import run_episode

from perception.cli.main import main
from perception.datasets.lerobot.state_vector import encode_states
from perception.datasets.recording import Recording, find_bags
from support.policy_server import (
    LEROBOT_METADATA,
    serve_function,
    turn_base_joint,
)


def test_slow_server_completes_task():
    assert run_episode(7000, latency=0.5) is not None


def test_eval_records_server_fault_as_failure(tmp_path):
    request_counter = count()

    def infer(request):
        assert request["prompt"] == "put the red cube in the tray"
        return turn_base_joint(request) if next(request_counter) < 3 else {"actions": "left"}

    with serve_function(infer) as url:
        assert main(f"eval --policy-server {url} --episodes 1 --out {tmp_path}".split()) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["failed_seeds"], summary["policy_server"]["url"]) == ([100_000], url)
    assert "not an array of numbers" in summary["failures"][0]
    assert (tmp_path / "failure_100000.mp4").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--policy-server {url}", "The first request failed: the policy server reported an error"),
        ("--policy-server {url} --task goal-reach", "needs an instruction"),
        ("--policy-server {url} --model models/policy", "replaces --model"),
        ("--policy-latency 0.1", "need --policy-server"),
    ],
)
def test_eval_refuses_unusable_server(arguments, message, tmp_path, capsys):
    with serve_function(lambda request: request["state"]) as url:
        assert main(f"eval {arguments.format(url=url)} --out {tmp_path}".split()) == 1
    assert message in capsys.readouterr().err


def test_replay_scores_server_after_its_latency(demonstrations, tmp_path):
    bag = find_bags([demonstrations])[0]
    observations = list(recording := Recording(bag))
    (motion,) = recording.compute_trajectories().values()
    times_by_image = {
        x.frames[0].color.tobytes(): (x.stamp_ns - motion.start_ns) / 1e9 for x in observations
    }

    def predict_recorded_motion(request):
        times = (
            times_by_image[request["observation.images.front"].tobytes()] + np.arange(1, 21) / 10
        )
        poses = motion.interpolate_pose(times.clip(max=motion.times[-1]))
        return {"actions": encode_states(poses, np.full(20, 0.08))}

    with serve_function(predict_recorded_motion, LEROBOT_METADATA) as url:
        command = f"replay {bag} --policy-server {url} --policy-latency 0.3 --out {tmp_path}"
        assert main(command.split()) == 0
    (summary,) = json.loads((tmp_path / "summary.json").read_text())["bags"]
    stamps_ns, widths = (np.load(tmp_path / "actions.npz")[x] for x in ("stamp_ns", "widths"))
    np.testing.assert_equal(np.isnan(widths[:, 0]), stamps_ns < stamps_ns[0] + 3e8)
    assert summary["latency"]["policy server"]["p50_ms"] == 300
    error = summary["error"]["position_mm"]
    assert error["policy"] < 0.15 * error["stand_still"]
    assert "Memory bank" not in (tmp_path / "report.html").read_text()
