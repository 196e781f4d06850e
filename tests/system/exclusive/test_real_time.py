"""Behaviour on the wall clock, which other tests' load would disturb."""

import numpy as np

from perception.control import conversions
from perception.datasets.recording import Recording, find_bags
from perception.robots.franka import FR3
from perception.ros_io.messages import get_stamp_ns, make_header, pack_message
from perception.types import SECOND, ActionChunk
from support import sensor_data as test_messages
from support.fake_drivers import REAL_RIG
from support.live import WAIT_TIMEOUT, open_probe, run_cli, start_support_script, write_rig_file
from support.namespaces import run_isolated_script


def test_real_rig_starts_disabled_and_slow_gripper_does_not_block_arm(
    tmp_path, generated_types_env
):
    rig = write_rig_file(
        tmp_path,
        simulated=False,
        robot="panda",
        timeout=1,
        stop_for_obstacles=False,
        gripper={"type": "franka_hand", "topic": "hand", "force": 15},
    )
    with run_cli("node", "franka", "--rig", rig, env=generated_types_env), open_probe(rig) as probe:
        commands = probe.collect_messages(
            "fr3_arm_controller/joint_trajectory", conversions.JOINT_TRAJECTORY
        )
        width = [0.0]

        def publish_inputs():
            now = probe.get_time_ns()
            chunk = ActionChunk(
                now, np.array([0.1]), FR3.forward_kinematics(FR3.home)[None], np.array(width)
            )
            probe.publish_message(
                test_messages.make_joint_state(
                    now, names=[f"panda_joint{n}" for n in range(1, 8)], topic="joint_states"
                )
            )
            probe.publish_message(
                test_messages.make_joint_state(now, [0.04], ["panda_finger_joint1"], "joint_states")
            )
            probe.publish_message(
                pack_message("perception/camera_health", make_header(now, "front"), 0)
            )
            probe.publish_message(
                pack_message(
                    "perception/actions", conversions.build_chunk_message(chunk, "fr3_link0"), 0
                )
            )

        probe.node.create_timer(0.03, publish_inputs)
        probe.wait_until(lambda: probe.has_status("franka", "not enabled yet"), WAIT_TIMEOUT)
        assert "grasp and move actions are not at" in probe.set_enabled().message
        with start_support_script("hand_server.py", rig, generated_types_env) as hand:
            try:
                assert not commands
                for _ in range(100):
                    if probe.set_enabled().success:
                        break
                    probe.wait_for_duration(0.2)
                for width[0] in (0.0, 0.08, 0.0, 0.08):  # all within the grasp's second
                    probe.wait_for_duration(0.15)
                probe.wait_for_duration(2.5)
            finally:
                hand.terminate()
            goals = hand.stdout.read().splitlines()
        assert probe.has_status("franka", "enabled")
    assert goals == ["grasp 15.0 0.08", "done", "move 0.08", "done"]
    assert commands[0].joint_names[0] == "panda_joint1"
    assert np.diff([get_stamp_ns(command) for command in commands]).max() < SECOND / 2


def test_bag_playback_publishes_actions_without_franka_node(demonstrations, tmp_path):
    bag = find_bags([demonstrations])[0]
    replay_rig = write_rig_file(tmp_path, namespace="replay", simulated=False)
    with run_cli("up", "--bag", bag) as up, open_probe(replay_rig) as probe:
        actions = probe.collect_messages("perception/actions", conversions.ACTIONS)
        probe.wait_until(lambda: up.poll() is not None, WAIT_TIMEOUT)
    assert up.returncode == 0
    assert "franka" not in probe.statuses
    stamps = {observation.stamp_ns for observation in Recording(bag)}
    assert len(stamps) / 2 < len(actions)
    assert set(map(get_stamp_ns, actions)) <= stamps
    assert any(action.points for action in actions)


def test_supervisor_stops_arm_on_workstation_link_failure(tmp_path):
    output = run_isolated_script(
        "two_machines.py", "robot", write_rig_file(tmp_path, network="lan", **REAL_RIG)
    )
    assert (
        "disabled: camera front" in output or "disabled: actions" in output or "obstacle" in output
    )
