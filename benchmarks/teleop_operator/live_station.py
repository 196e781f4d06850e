"""The ordinary commands in their own processes: the stack, the supervisor and the recorder.

The simulator node runs in this process, so that the operator can see its state.
"""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from benchmarks.teleop_operator.gamepad import TICK, GamepadStation
from perception.config.rig import load_rig
from perception.control.teleop.joy import JOY
from perception.nodes.graph import LaunchOptions
from perception.nodes.process_group import ProcessGroup
from perception.nodes.session import open_ros_session
from perception.nodes.simulator import SimulatorNode
from perception.nodes.tools.client import STARTUP_TIMEOUT, StackClient
from perception.types import SECOND


class _ObservedSimulator(SimulatorNode):
    def on_step(self):
        pass

    def _step_simulation(self):
        super()._step_simulation()
        self.on_step()


class LiveStation(GamepadStation):
    def __init__(self, client, node):
        super().__init__()
        self.client, self.task = client, node._task
        self.is_plugged_in, self.on_step = True, lambda: None
        self._publisher, self._published_ns = node.create_topic_publisher("joy", JOY, 10), 0
        node.on_step = self._on_simulator_step

    def wait(self, seconds=TICK):
        end_ns = self.task.world.now_ns + seconds * SECOND
        self.client.session.spin_until(lambda: self.task.world.now_ns >= end_ns)

    def is_arm_enabled(self):
        return self.client.get_status("franka") == "enabled"

    def is_ready(self):
        has_recorder = self._publisher.get_subscription_count()
        return has_recorder and self.client.get_status("camera") == "running"

    def publish_state(self):
        if self.is_plugged_in:
            self._publisher.publish(self.serialize_state())
            self._published_ns = self.task.world.now_ns

    def _on_simulator_step(self):
        self.on_step()
        if self.task.world.now_ns - self._published_ns >= 0.9 * TICK * SECOND:
            self.publish_state()


@contextmanager
def open_live_station(directory, seed):
    directory.mkdir(parents=True, exist_ok=True)
    rig = load_rig().model_copy(update={"namespace": f"operator_{os.getpid()}"})
    rig.save(rig_path := directory / "rig.yaml")
    options = LaunchOptions(rig=rig_path, mode="external", seed=seed)
    processes = {name: ["node", name, *options.to_arguments()] for name in ("stack", "franka")}
    arguments = ["--rig", rig_path, "--out", directory / "bags", "--teleop", "joy"]
    with ExitStack() as stack:
        session = stack.enter_context(open_ros_session(rig))
        process_group = stack.enter_context(ProcessGroup(processes, quiet=True))
        session.checks.append(process_group.check_processes)
        client = StackClient(session, rig)
        session.spin_until(lambda: {"camera", "franka"} <= {*client.statuses}, STARTUP_TIMEOUT)
        stack.enter_context(_run_recorder([*arguments, "--joy-topic", "joy"]))
        node = session.add_node(_ObservedSimulator("simulator", rig, options))
        node.configure_or_raise()
        node.trigger_activate()
        station = LiveStation(client, node)
        if not session.spin_until(station.is_ready, STARTUP_TIMEOUT):
            raise TimeoutError(f"The stack did not start: {client.statuses}")
        station.wait(0.5)
        yield station


@contextmanager
def _run_recorder(arguments):
    command = [sys.executable, "-m", "perception", "record", *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(30)
