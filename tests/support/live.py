"""The real stack in its own processes, and a node to control and monitor it."""

import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from os import getpid
from pathlib import Path

import numpy as np
import psutil
import yaml

from perception.config.rig import load_rig
from perception.nodes.session import open_ros_session
from perception.nodes.tools.client import StackClient
from perception.nodes.transport import create_raw_subscription, get_message_class
from support.data import ROOT

WAIT_TIMEOUT = 180  # seconds that any wait may take, even on a slow machine
_namespace_counter = count()


def write_rig_file(directory, pose=None, **overrides):
    """The simulated rig, in a namespace of its own."""
    rig = yaml.safe_load((ROOT / "launch/rigs/sim.yaml").read_text())
    rig |= {"namespace": f"test_{getpid()}_{next(_namespace_counter)}", "timeout": 0.5} | overrides
    camera = rig["cameras"]["front"]
    camera["pose"] = pose or camera["pose"]
    if not rig["simulated"]:  # the test's own drivers have neither an arm in view nor a manager
        camera.setdefault("verify_pose", False)
        rig["controller"].setdefault("manager", "none")
        rig.setdefault("wrench", "none")
    path = directory / f"{rig['namespace']}.yaml"
    path.write_text(yaml.safe_dump(rig))
    return path


def list_dds_files():
    """Fast DDS files of other processes. A probe's own may last until its node is collected."""
    own = {Path(file.path).name.removesuffix("_el") for file in psutil.Process().open_files()}
    names = (file.name for file in Path("/dev/shm").iterdir() if "fast" in file.name)
    return {name for name in names if not any(x in name for x in own if "fast" in x)}


@contextmanager
def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "perception", *map(str, arguments)]
    with subprocess.Popen(command, start_new_session=True, text=True, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(30)


class Probe(StackClient):
    def __init__(self, session, rig):
        super().__init__(session, rig)
        self.received, self._publishers = defaultdict(list), {}

    def collect_messages(self, topic, type_name):
        received = self.received[topic]
        create_raw_subscription(
            self.node,
            self.rig.resolve_topic(topic),
            type_name,
            lambda m: received.append(m.decode()),
            200,
        )
        return received

    def get_publisher(self, topic, type_name, qos=10):
        topic = self.rig.resolve_topic(topic)
        if topic not in self._publishers:
            self._publishers[topic] = self.node.create_publisher(
                get_message_class(type_name), topic, qos
            )
        return self._publishers[topic]

    def destroy_publishers_except(self, kept):
        """Keeps `kept` and the publishers from `get_publisher`."""
        for publisher in set(self.node.publishers) - {*kept, *self._publishers.values()}:
            self.node.destroy_publisher(publisher)

    def publish_message(self, message):
        self.get_publisher(message.topic, message.type).publish(message.data)

    def wait_until(self, condition, timeout=WAIT_TIMEOUT):
        assert self.session.spin_until(condition, timeout), self.statuses

    def has_status(self, node, text):
        return text in self.get_status(node)

    def is_arm_enabled(self):
        return self.get_status("franka") == "enabled"

    def is_node_active(self, node):
        return self.get_status(node) not in ("no answer", "inactive")


@contextmanager
def open_probe(path) -> Iterator[Probe]:
    rig = load_rig(path)
    with open_ros_session(rig) as session:
        yield Probe(session, rig)


def assert_at_rest(probe, states):
    probe.wait_for_duration(0.6)
    before = states[-1].position[:7]
    probe.wait_for_duration(0.5)
    np.testing.assert_allclose(states[-1].position[:7], before, atol=1e-3)


def start_support_script(name, rig, env, *arguments):
    command = [sys.executable, ROOT / "tests/support" / name, load_rig(rig).namespace, *arguments]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
