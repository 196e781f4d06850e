"""`perception demo`: simulated episodes over real topics, monitored from a node of its own."""

import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from perception.config.rig import load_rig
from perception.control.conversions import ACTIONS
from perception.errors import InputError, PerceptionError
from perception.nodes import topics
from perception.nodes.graph import LaunchOptions, describe_processes
from perception.nodes.options import MODES
from perception.nodes.process_group import ProcessGroup
from perception.nodes.session import open_ros_session
from perception.nodes.tools.client import STARTUP_TIMEOUT, StackClient
from perception.nodes.tools.demo_video import DemoVideo
from perception.nodes.transport import LATCHED, create_raw_subscription
from perception.ros_io.messages import (
    BOOL,
    INSTRUCTION_TOPIC,
    JOINT_STATE,
    STRING,
    Message,
    get_stamp_ns,
)
from perception.sim.tasks import get_task
from perception.sim.tasks.goal_image import GoalImageTask
from perception.types import SECOND
from perception.utils.files import write_json
from perception.utils.timing import LatencyStatistics

_MAX_EXPOSURE_COUNT = 200
_ENABLE_TIMEOUT = 60.0  # seconds from the first action


def run_demo(options: LaunchOptions, episode_count: int, output_directory: Path) -> bool:
    """Returns whether every episode succeeded."""
    task = get_task(options.get_simulator_task())
    if options.policy_server and issubclass(task, GoalImageTask):
        raise PerceptionError(
            "This task gives a goal image, and a policy server needs an instruction."
        )
    options = replace(options, mode="planner" if issubclass(task, GoalImageTask) else "policy")
    # A namespace of its own, so that it cannot interfere with another simulation on this host.
    rig = load_rig(options.rig).model_copy(update={"namespace": f"demo_{os.getpid()}"})
    if not rig.simulated:
        raise PerceptionError("The demo takes only a simulated rig. For a real one, use `eval`.")
    with tempfile.TemporaryDirectory() as directory:
        rig.save(rig_file := Path(directory, "rig.yaml"))
        processes = describe_processes(replace(options, rig=rig_file), split=False)
        output_directory.mkdir(parents=True, exist_ok=True)
        print("Starting the stack. The first start also builds its engines.", flush=True)
        with ProcessGroup(processes, quiet=True) as process_group, open_ros_session(rig) as session:
            session.checks.append(process_group.check_processes)
            client = StackClient(session, rig)
            video = DemoVideo(client, options.get_simulator_task())
            monitor = _EpisodeMonitor(client, options.mode, video)
            outcomes = [
                monitor.run_episode(i, episode_count, task.time_limit) for i in range(episode_count)
            ]
    video.write_file(output_directory / "demo.mp4")

    latency = monitor.get_latencies()
    print(f"\n{'Latency in ms':<26}{'p50':>7}{'p99':>7}")
    for stage, (p50, p99) in latency.items():
        print(f"{stage:<26}{p50:>7.1f}{p99:>7.1f}")
    summary = {"episodes": episode_count, "successes": sum(outcomes), "latency_p50_p99_ms": latency}
    write_json(output_directory / "summary.json", summary)
    print(f"\n{sum(outcomes)} of {episode_count} succeeded.")
    return all(outcomes)


class _EpisodeMonitor:
    def __init__(self, client: StackClient, mode: str, video: DemoVideo) -> None:
        self._client, self._mode, (node, rig) = client, mode, (client.node, client.rig)
        self._video = video
        self._succeeded = False
        self._instruction = ""
        self._seconds = 0.0
        self._exposure_times: dict[int, float] = {}  # on the monotonic clock, by stamp
        self._latency, self._has_reported_lockstep = LatencyStatistics(), False
        # The simulator sends a joint state just before it renders the frame of the same stamp.
        create_raw_subscription(
            node, rig.resolve_topic(rig.joint_states[0]), JOINT_STATE, self._on_joints, 10
        )
        create_raw_subscription(
            node, rig.resolve_topic(topics.ACTIONS), ACTIONS, self._on_action, 10
        )
        create_raw_subscription(
            node, rig.resolve_topic(topics.SIM_SUCCESS), BOOL, self._on_success, 1
        )
        create_raw_subscription(
            node, rig.resolve_topic(INSTRUCTION_TOPIC), STRING, self._on_instruction, LATCHED
        )

    def run_episode(self, episode: int, episode_count: int, time_limit: float) -> bool:
        """The limit is on the simulator's clock, since a simulator may be slower than real time."""
        client, session = self._client, self._client.session
        if episode:
            start_next_episode(client)
        session.spin_until(lambda: self._latency.count, STARTUP_TIMEOUT)
        if not session.spin_until(
            lambda: client.get_status("franka") == "enabled", _ENABLE_TIMEOUT
        ):
            raise PerceptionError(f"The stack did not start: {client.get_status('franka')}")

        instruction = self._instruction or "as in the goal picture"
        print(f"Episode {episode + 1} of {episode_count}: {instruction} … ", end="", flush=True)
        start, self._video.caption = self._seconds, instruction
        session.spin_until(
            lambda: (
                self._succeeded
                or client.get_status("franka") != "enabled"
                or self._seconds > start + time_limit
            )
        )
        self._video.caption = None
        if self._succeeded:
            print(f"done in {self._seconds - start:.1f} s", flush=True)
        else:
            reason = (
                mode_status
                if (mode_status := client.get_status(self._mode)).startswith("holding")
                else "out of time"
            )
            arm_status = client.get_status("franka")
            print(f"failed ({reason if arm_status == 'enabled' else arm_status})")
        if (
            "lockstep" in (status := client.get_status("simulator"))
            and not self._has_reported_lockstep
        ):
            self._has_reported_lockstep = True
            print(f"Note: {status.partition('; ')[2]}.", flush=True)
        return self._succeeded

    def get_latencies(self) -> dict[str, tuple[float, float]]:
        get_values = self._client.get_status_values
        rows: dict[str, Mapping[str, str | float]] = {
            **{stage: get_values(stage) for stage in (*MODES[self._mode], "franka")},
            "simulated camera": get_values("simulator"),
            "exposure to action": self._latency.compute_percentiles(),
        }
        return {
            label: (float(values["p50_ms"]), float(values["p99_ms"]))
            for label, values in rows.items()
            if "p50_ms" in values
        }

    def _on_joints(self, message: Message) -> None:
        stamp_ns = get_stamp_ns(message.decode())
        self._seconds, self._exposure_times[stamp_ns] = stamp_ns / SECOND, time.monotonic()
        if len(self._exposure_times) > _MAX_EXPOSURE_COUNT:
            del self._exposure_times[next(iter(self._exposure_times))]

    def _on_action(self, message: Message) -> None:
        if exposure_time := self._exposure_times.get(get_stamp_ns(message.decode())):
            self._latency.add_sample(time.monotonic() - exposure_time)

    def _on_instruction(self, message: Message) -> None:
        with suppress(InputError):  # the policy node reports an invalid instruction
            self._instruction = message.decode().data

    def _on_success(self, message: Message) -> None:
        self._succeeded = message.decode().data


def start_next_episode(client: StackClient) -> None:
    client.set_enabled(False)
    client.call_trigger(topics.SIM_RESET)
    client.wait_for_duration(0.3)  # until the old scene's frames have passed
    client.start_trial(timeout=_ENABLE_TIMEOUT)
