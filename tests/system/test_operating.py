"""The planner's node, a simulated clock, and an operator's trials."""

import json
import subprocess

import numpy as np
import pytest

from perception.control import conversions
from perception.nodes import topics
from perception.robots.franka import FR3
from perception.ros_io.messages import BOOL, JOINT_STATE, STRING, build_message, pack_message
from support.live import WAIT_TIMEOUT, open_probe, run_cli, write_rig_file

pytestmark = pytest.mark.usefixtures("reduced_frame_rate")


def test_planner_accepts_all_goal_sources_and_holds_without_goal(tmp_path):
    rig = write_rig_file(tmp_path, clock="simulated")
    with run_cli("up", "--rig", rig, "--mode", "planner"), open_probe(rig) as probe:
        actions = probe.collect_messages(topics.ACTIONS, conversions.ACTIONS)
        successes = probe.collect_messages(topics.SIM_SUCCESS, BOOL)
        states = probe.collect_messages("joint_states", JOINT_STATE)
        goals = probe.get_publisher(topics.GOALS, STRING)

        def get_hand_position():
            return FR3.forward_kinematics(states[-1].position[:7])[:3, 3]

        probe.wait_until(
            lambda: probe.has_status("planner", "the goal is reached"), WAIT_TIMEOUT
        )  # from the topics
        probe.wait_until(lambda: successes[-1].data and goals.get_subscription_count())
        assert float(probe.get_status_values("planner")["cost"]) < 0.01
        with run_cli("goal", "--rig", rig, "--out", tmp_path / "there") as goal_process:
            probe.wait_until(lambda: goal_process.poll() == 0)
        goal_position = get_hand_position()
        assert probe.call_trigger(topics.ADD_GOAL).message == "goal 2"

        probe.publish_message(
            pack_message(topics.GOALS, build_message(STRING, str(tmp_path / "nowhere")), 0)
        )
        probe.wait_until(lambda: probe.has_status("planner", "There is no goal at"))
        probe.set_enabled(False)
        probe.wait_until(lambda: probe.call_trigger(topics.HOME).success)
        probe.wait_until(lambda: probe.has_status("franka", "at home"))
        np.testing.assert_allclose(states[-1].position[:7], FR3.home, atol=0.02)
        probe.start_trial()
        assert not actions[-1].points

        probe.publish_message(
            pack_message(topics.GOALS, build_message(STRING, str(tmp_path / "there")), 0)
        )
        probe.wait_until(lambda: np.linalg.norm(get_hand_position() - goal_position) < 0.025)


def test_eval_saves_each_labelled_trial(tmp_path):
    rig, output_directory = write_rig_file(tmp_path, clock="simulated"), tmp_path / "trials"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with run_cli(
        "eval", "--rig", rig, "--episodes", 5, "--out", output_directory, **pipes
    ) as trials:

        def press_key(key):
            print(key, end="", file=trials.stdin, flush=True)
            return next(line for line in trials.stdout if line.startswith(("Trial", "Any key")))

        press_key("")
        for mark, next_trial in (("y", 2), ("d", 2), ("n", 3)):
            assert any(press_key("s").startswith("Any key") for _ in range(20))
            assert press_key(mark).startswith(f"Trial {next_trial} of 5")
    summary = json.loads((output_directory / "summary.json").read_text())
    assert (summary["episodes"], summary["successes"], list(summary["failures"])) == (2, 1, ["2"])
