"""The launch file's graph, through `perception up`, against the simulated FR3."""

import mmap
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import yaml
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState

from perception.control import conversions
from perception.datasets.factory import open_episodes
from perception.datasets.recording import Recording
from perception.geometry import displace_pose
from perception.nodes.shared_memory import remove_abandoned_files
from perception.nodes.transport import create_steady_timer
from perception.robots.franka import FR3
from perception.ros_io.bags.reader import Bag
from perception.ros_io.messages import BOOL, JOINT_STATE, STRING, build_message, pack_message
from perception.types import ActionChunk
from support.data import ROOT
from support.live import (
    WAIT_TIMEOUT,
    assert_at_rest,
    open_probe,
    run_cli,
    write_rig_file,
)

pytestmark = pytest.mark.usefixtures("reduced_frame_rate")


def test_external_actions_move_arm_and_faults_stop_it(tmp_path):
    rig = write_rig_file(tmp_path, speed=0.03)
    with run_cli("up", "--rig", rig, "--mode", "external") as up, open_probe(rig) as probe:
        states = probe.collect_messages("joint_states", JOINT_STATE)
        probe.wait_until(lambda: states and probe.has_status("camera", "running"), WAIT_TIMEOUT)
        probe.wait_until(lambda: "actions: no message yet" in probe.set_enabled().message)
        target = displace_pose(
            FR3.forward_kinematics(states[-1].position[:7]),
            np.array([0.4, 0, -0.3]),
            np.zeros(3),
        )
        width = [0.08]

        def publish_action():
            # On the system clock, which the simulation may lag.
            chunk = ActionChunk(time.time_ns(), np.array([0.5]), target[None], np.array(width))
            probe.publish_message(
                pack_message(
                    "perception/actions", conversions.build_chunk_message(chunk, "fr3_link0"), 0
                )
            )

        def enable_and_wait_for_motion():
            probe.wait_until(lambda: probe.has_status("franka", "disabled"))
            for _ in range(30):
                if probe.set_enabled().success:
                    break
                probe.wait_for_duration(0.1)
            x = FR3.forward_kinematics(states[-1].position[:7])[0, 3]
            probe.wait_until(
                lambda: FR3.forward_kinematics(states[-1].position[:7])[0, 3] > x + 0.005
            )

        probe.set_enabled(False)
        create_steady_timer(probe.node, 0.03, publish_action)
        enable_and_wait_for_motion()
        width[0] = np.nan
        probe.wait_until(lambda: probe.has_status("franka", "NaN"))
        width[0] = 0.08
        assert_at_rest(probe, states)

        enable_and_wait_for_motion()
        lifecycle = probe.node.create_client(ChangeState, "camera/change_state")
        for transition in (Transition.TRANSITION_DEACTIVATE, Transition.TRANSITION_ACTIVATE):
            assert probe.session.call_service(
                lifecycle, ChangeState.Request(transition=Transition(id=transition))
            ).success
            probe.wait_until(lambda: probe.has_status("franka", "disabled: camera front"))
            assert_at_rest(probe, states)

        enable_and_wait_for_motion()
        next(
            child for child in psutil.Process(up.pid).children() if "encoder" in child.cmdline()
        ).terminate()
        probe.wait_until(lambda: up.poll() is not None)
        assert up.returncode == 1


def test_wrong_camera_pose_cannot_be_enabled(tmp_path):
    rig = write_rig_file(tmp_path)
    content = yaml.safe_load(rig.read_text())
    content["cameras"]["front"]["pose"]["translation"][1] += 0.06
    (wrong := tmp_path / "wrong.yaml").write_text(yaml.safe_dump(content))
    with (
        run_cli("node", "simulator", "--rig", rig, "--mode", "external"),
        run_cli("node", "franka", "camera", "--rig", wrong, "--mode", "external"),
        open_probe(rig) as probe,
    ):
        probe.wait_until(lambda: "camera front: its pose is wrong" in probe.set_enabled().message)


def test_policy_holds_on_unknown_instruction(tmp_path):
    rig = write_rig_file(tmp_path)
    with run_cli("up", "--rig", rig, "--task", "sort"), open_probe(rig) as probe:
        actions = probe.collect_messages("perception/actions", conversions.ACTIONS)
        instruction = probe.get_publisher("perception/instruction", STRING)
        probe.wait_until(lambda: actions and instruction.get_subscription_count(), WAIT_TIMEOUT)
        probe.wait_for_duration(1.5)  # until the policy has matched this publisher's QoS too
        for text, holds in (("juggle", True), ("Collect the green cubes.", False)):
            probe.publish_message(
                pack_message("perception/instruction", build_message(STRING, text), 0)
            )
            probe.wait_until(
                lambda holds=holds: probe.has_status("policy", "never learnt 'juggle'") == holds
            )
            probe.wait_until(lambda holds=holds: (not actions[-1].points) == holds)

        # The simulator's latched instruction does not come back when this publisher goes.
        probe.publish_message(
            pack_message("perception/instruction", build_message(STRING, "stop"), 0)
        )
        probe.wait_until(lambda: probe.has_status("policy", "never learnt 'stop'"))
        probe.node.destroy_publisher(instruction)
        probe.wait_for_duration(2.5)
        assert not actions[-1].points

        probe.wait_until(lambda: probe.has_status("franka", "enabled"))
        assert probe.call_trigger("perception/forget").success
        probe.wait_until(lambda: probe.has_status("franka", "disabled"))


def test_doctor_and_record_succeed_on_live_rig(tmp_path):
    rig, output_directory = write_rig_file(tmp_path), tmp_path / "bags"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with run_cli("node", "simulator", "--rig", rig), open_probe(rig) as probe:
        states = probe.collect_messages("joint_states", JOINT_STATE)
        probe.wait_until(lambda: states, WAIT_TIMEOUT)
        doctor = subprocess.run(
            [sys.executable, "-m", "perception", "doctor", "--rig", rig],
            capture_output=True,
            text=True,
        )
        assert doctor.returncode == 0, doctor.stdout
        assert "is confirmed" in doctor.stdout

        target = FR3.forward_kinematics(FR3.home)

        def publish_commands():
            now_ns = probe.node.get_clock().now().nanoseconds
            chunk = ActionChunk(now_ns, np.zeros(1), target[None], np.array([0.01]))
            for topic, content in (
                ("perception/enabled", build_message(BOOL, True)),
                ("perception/actions", conversions.build_chunk_message(chunk, "fr3_link0")),
            ):
                probe.publish_message(pack_message(probe.rig.resolve_topic(topic), content, now_ns))

        create_steady_timer(probe.node, 0.05, publish_commands)
        with run_cli(
            "record", "--rig", rig, "--out", output_directory, "--instruction", "wave", **pipes
        ) as record:
            record.stdout.readline()
            for key, expected_prefix in zip(
                "sksds", ("Recording", "Kept", "Recording", "Discarded", "Recording"), strict=True
            ):
                print(key, end="", file=record.stdin, flush=True)
                assert record.stdout.readline().startswith(expected_prefix)
                probe.wait_for_duration(0.1)  # its clock is stale after a blocking read
                probe.wait_for_duration(1)
    # Ctrl-C has kept the episode that was being recorded.
    assert sorted(bag.name for bag in output_directory.iterdir()) == [
        "episode_0001",
        "episode_0002",
    ]
    for bag in output_directory.iterdir():
        recording = Recording(bag)
        assert len(list(recording)) > 3
        assert (recording.instruction, Bag(bag).defects) == ("wave", set())
        assert "dropped_frames" in (bag / "metadata.yaml").read_text()
    commanded = (
        open_episodes([output_directory])[-1].open_reader().read_labels().commanded_trajectory
    )
    np.testing.assert_allclose(commanded.poses[-1], target, atol=1e-9)
    assert commanded.widths[-1] == 0  # a binary width under 3/8 of the maximum closes


def test_example_policy_controls_arm_from_tokens(tmp_path):
    rig = write_rig_file(tmp_path)
    with run_cli("up", "--rig", rig, "--mode", "external"), open_probe(rig) as probe:
        states = probe.collect_messages("joint_states", JOINT_STATE)
        command = [sys.executable, ROOT / "examples/own_policy.py", "--ros-args", "-r"]
        with subprocess.Popen([*command, f"__ns:=/{probe.rig.namespace}"]) as example:
            try:
                probe.wait_until(lambda: states and probe.is_arm_enabled(), WAIT_TIMEOUT)
                start = FR3.forward_kinematics(states[0].position[:7])[:3, 3]

                def has_arrived():
                    hand = FR3.forward_kinematics(states[-1].position[:7])[:3, 3]
                    return abs(hand[2] - 0.25) < 0.01 and np.linalg.norm(hand - start) > 0.04

                probe.wait_until(has_arrived)
            finally:
                example.send_signal(signal.SIGINT)
        assert example.returncode == 0
        probe.wait_until(lambda: probe.has_status("franka", "disabled: actions"))


def test_remove_abandoned_files_keeps_files_in_use(tmp_path):
    abandoned = [
        "fastrtps_port7001",
        "sem.fastrtps_port7001_mutex",
        "fastrtps_2e00c1d2e3f4a5b6",
        "fastrtps_2e00c1d2e3f4a5b6_el",
    ]
    in_use = ["fastrtps_port7002", "sem.fastrtps_port7002_mutex", "fastrtps_port7002_el", "other"]
    for name in abandoned + in_use:
        (tmp_path / name).write_bytes(bytes(64))
    with (tmp_path / in_use[0]).open("r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    with mapped:
        remove_abandoned_files(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == set(in_use)
