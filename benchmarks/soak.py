"""Consecutive episodes on the simulated FR3 in real time: python -m benchmarks.soak"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.tables import compute_percentiles, print_table
from perception.config.rig import load_rig
from perception.control.conversions import ACTIONS
from perception.nodes import topics
from perception.nodes.graph import LaunchOptions, describe_processes
from perception.nodes.process_group import ProcessGroup
from perception.nodes.session import open_ros_session
from perception.nodes.tools.client import STARTUP_TIMEOUT, StackClient
from perception.nodes.tools.demo import start_next_episode
from perception.nodes.transport import create_raw_subscription
from perception.ros_io.messages import BOOL, STRING, get_stamp_ns
from perception.types import SECOND

_INTERVAL_COUNT = 6


def run_soak_test(minutes, rig, rig_path):
    with (
        ProcessGroup(describe_processes(LaunchOptions(rig=rig_path), False), True) as supervisor,
        open_ros_session(rig) as session,
    ):
        session.checks.append(supervisor.check_processes)
        console = StackClient(session, rig)
        latencies = []
        stops = []
        has_succeeded = [False]
        rows = []
        for topic, message_type, callback in [
            (
                topics.ACTIONS,
                ACTIONS,
                lambda m: latencies.append(m.received_ns - get_stamp_ns(m.decode())),
            ),
            (topics.STOPS, STRING, lambda m: stops.append(m.decode().data)),
            (topics.SIM_SUCCESS, BOOL, lambda m: has_succeeded.__setitem__(0, m.decode().data)),
        ]:
            create_raw_subscription(
                console.node, rig.resolve_topic(topic), message_type, callback, 100
            )
        session.spin_until(lambda: console.get_status("franka") == "enabled", STARTUP_TIMEOUT)
        started = time.monotonic()
        for interval in range(1, _INTERVAL_COUNT + 1):
            outcomes, latencies[:], interval_start = [], [], time.monotonic()
            while time.monotonic() < started + 60 * minutes * interval / _INTERVAL_COUNT:
                session.spin_until(
                    lambda: has_succeeded[0] or console.get_status("franka") != "enabled", 20
                )
                outcomes.append(has_succeeded[0])
                start_next_episode(console)
            memory = [
                psutil.Process(p.pid).memory_info().rss >> 20 for p in supervisor.children.values()
            ]
            rate = len(latencies) / (time.monotonic() - interval_start)
            counts = f"{sum(outcomes)} of {len(outcomes)}"
            times = compute_percentiles(np.array(latencies) / SECOND)
            rows.append(
                [
                    round(minutes * interval / _INTERVAL_COUNT),
                    counts,
                    len(stops),
                    rate,
                    *times,
                    *memory,
                ]
            )
            print(*rows[-1], flush=True)
    header = ["Minute", "Successes", "Stops so far", "Hz", "p50, ms", "p99, ms"]
    print_table("Soak", [*header, *(f"{name}, MB" for name in supervisor.children)], rows)
    print(*stops, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    rig = load_rig().model_copy(update={"clock": "system", "namespace": f"soak_{os.getpid()}"})
    with tempfile.TemporaryDirectory() as directory:
        rig.save(rig_path := Path(directory, "rig.yaml"))
        run_soak_test(parser.parse_args().minutes, rig, rig_path)
