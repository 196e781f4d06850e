"""`perception record --teleop`, on one simulated stack whose policy is running."""

import subprocess
from contextlib import contextmanager
from threading import Thread

import numpy as np
import pytest

from perception.control.teleop.leader import FLOAT32
from perception.datasets.factory import open_episodes
from perception.nodes.transport import create_steady_timer
from perception.robots.franka import FR3
from perception.ros_io.messages import JOINT_STATE, build_message, pack_message
from support.live import assert_at_rest, open_probe, run_cli, write_rig_file
from support.sensor_data import make_joint_state
from support.teleop import GAMEPAD, make_joy

pytestmark = pytest.mark.usefixtures("reduced_frame_rate")

UP = make_joy(GAMEPAD.dead_man, axes=(0, 0, 0, 0.2, 0, 0))


class Console:
    """Repeats `key` and `messages`, as a terminal and a device's driver do."""

    def __init__(self, probe, process):
        self.probe, self.process, self.lines, self.key, self.messages = probe, process, [], "", {}
        self.states = probe.collect_messages("joint_states", JOINT_STATE)
        self.timer = create_steady_timer(probe.node, 0.03, self._repeat_inputs)
        Thread(target=lambda: [*map(self.lines.append, process.stdout)], daemon=True).start()

    @property
    def height(self):
        return FR3.forward_kinematics(self.states[-1].position[:7])[2, 3]

    def type_key(self, key, response):
        self.lines.clear()
        print(key, end="", file=self.process.stdin, flush=True)
        self.wait_for_line(response)

    def wait_for_line(self, text):
        assert self.probe.session.spin_until(lambda: text in "".join(self.lines), 120), self.lines

    def _repeat_inputs(self):
        print(self.key, end="", file=self.process.stdin, flush=True)
        for topic, content in self.messages.items():
            self.probe.publish_message(pack_message(topic, content, 0))


@contextmanager
def open_console(probe, rig, output_directory, flags):
    arguments = ["--rig", rig, "--out", output_directory, "--teleop", *flags.split()]
    with run_cli("record", *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        console = Console(probe, process)
        console.wait_for_line("Keys:")
        yield console
        console.timer.cancel()
        print("q", file=process.stdin, flush=True)
        probe.wait_until(lambda: process.poll() is not None)
        assert process.returncode == 0
    probe.wait_until(lambda: probe.has_status("franka", "disabled"))


def correct_with_gamepad(console):
    probe, console.messages["joy"] = console.probe, make_joy()
    probe.wait_until(lambda: probe.get_publisher("joy", UP.__msgtype__).get_subscription_count())
    console.type_key("s", "The policy has control")
    start_height = console.height
    probe.wait_until(lambda: console.height < start_height - 0.05)
    console.messages["joy"] = make_joy(GAMEPAD.dead_man)
    console.wait_for_line("You have control")
    console.messages["joy"] = UP
    probe.wait_until(lambda: console.height > start_height)
    del console.messages["joy"]  # unplugged, with the dead-man held
    assert_at_rest(probe, console.states)
    console.messages["joy"] = make_joy()
    probe.wait_for_duration(0.2)
    console.messages["joy"] = make_joy(GAMEPAD.start)
    probe.wait_until(lambda: console.height < start_height - 0.03)
    console.messages["joy"] = make_joy(GAMEPAD.keep)
    console.wait_for_line("New scene")


def demonstrate_with_keyboard(console):
    console.type_key("s", "Recording")
    start_height, console.key = console.height, "\x1b[6~"
    console.probe.wait_until(lambda: console.height < start_height - 0.04)
    console.key = "c"
    console.probe.wait_until(lambda: console.states[-1].position[7] < 0.03)
    console.key = ""
    assert_at_rest(console.probe, console.states)


def follow_leader(console):
    q = console.states[-1].position[:7]
    console.messages["leader"], console.key = make_joint_state(0, q + np.eye(7)[0]).decode(), " "
    console.wait_for_line("joint 1 is over 0.8 rad")
    console.messages["leader"] = make_joint_state(0, q + 0.1).decode()
    for fraction, is_reached in (
        (0.0, lambda x: np.abs(x[:7] - q - 0.1).max() < 0.02),
        (1.0, lambda x: x[7] > 0.035),
    ):
        console.messages["trigger"] = build_message(FLOAT32, fraction)
        console.probe.wait_until(lambda check=is_reached: check(console.states[-1].position))
    console.key = ""
    console.type_key("h", "Going home")
    console.probe.wait_until(console.probe.is_homing)
    console.type_key("s", "Homing is cancelled")
    assert_at_rest(console.probe, console.states)


def test_each_device_moves_arm_and_bags_store_targets_and_corrections(tmp_path):
    rig, bags = write_rig_file(tmp_path, clock="simulated"), tmp_path / "bags"
    with run_cli("up", "--rig", rig), open_probe(rig) as probe:
        probe.set_enabled(False)
        probe.wait_until(lambda: probe.has_status("policy", "running"))
        for flags, operate in (
            ("joy --joy-topic joy --corrections", correct_with_gamepad),
            ("keyboard", demonstrate_with_keyboard),
            ("leader --leader-topic leader --leader-gripper-topic trigger", follow_leader),
        ):
            with open_console(probe, rig, bags, flags) as console:
                operate(console)
    rollout, demonstration = (x.open_reader().read_labels() for x in open_episodes([bags]))
    ((start, end),) = rollout.correction_spans
    measured, commanded = rollout.measured_trajectory, rollout.commanded_trajectory
    assert 0 < start < end < measured.times[-1]
    lead = (commanded.poses - measured.poses)[:, 2, 3]
    assert lead[measured.times < start].min() < -0.01
    assert np.median(lead[(measured.times > start + 0.3) & (measured.times < start + 0.8)]) > 0.005
    assert demonstration.correction_spans is None
    assert demonstration.commanded_trajectory.widths[[0, -1]] == pytest.approx([0.08, 0], abs=0.002)
