"""Each fault, injected into the real processes while the arm moves.

Times are those of the stamps on the commands, on a simulated clock, and the timeout is the default.
After a fault that clock runs freely, so under load another input may time out first.
"""

import json
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from action_msgs.msg import GoalStatus, GoalStatusArray

from perception.cli.main import main
from perception.control import conversions
from perception.nodes import topics
from perception.nodes.transport import LATCHED, get_message_class
from perception.types import SECOND
from support.fake_drivers import REAL_RIG, STAGES, FakeDrivers, assert_stopped, start_motion
from support.live import open_probe, run_cli, write_rig_file


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    """Started separately, since a ProcessGroup would terminate all of them when one exits."""
    rig = write_rig_file(
        tmp_path_factory.mktemp("rig"), wrench="wrench", clock="simulated", **REAL_RIG
    )
    with ExitStack() as exit_stack, open_probe(rig) as probe:

        def start_process(*names):
            arguments = "node", *names, "--rig", rig, "--mode", "external"
            return exit_stack.enter_context(run_cli(*arguments))

        processes = {names: start_process(*names) for names in (STAGES, ("franka",), ("blackbox",))}
        yield FakeDrivers(probe), processes, start_process


@pytest.fixture
def live_stack(shared_stack):
    """The shared stack, repaired after whatever the previous test did or failed to undo."""
    drivers, processes, start_process = shared_stack
    drivers.faults.clear()
    drivers.clock_offset_ns = 0
    for names, process in processes.items():
        if process.poll() is not None:
            processes[names] = start_process(*names)
    publishers = list(drivers.probe.node.publishers)
    yield shared_stack
    drivers.probe.destroy_publishers_except(publishers)


@pytest.mark.parametrize(
    ("source", "fault", "reason"),
    [
        ("camera", "dead", "camera front"),
        ("camera", "frozen", "camera front"),
        ("camera", "stuck", "does not change"),
        ("camera", "late", "camera front"),
        ("camera", "jumped", "camera front"),
        ("joints", "dead", "joint states"),
        ("joints", "NaN", "joint states"),
        ("actions", "NaN", "NaN"),
        ("actions", "dead", "actions"),
        ("actions", "frozen", "do not advance"),
        ("wrench", "zeros", "all zeros"),
        ("wrench", "pushed", "external force is 50 N"),
    ],
)
def test_supervisor_stops_arm_and_reports_invalid_input(live_stack, source, fault, reason):
    drivers, probe = live_stack[0], live_stack[0].probe
    start_motion(drivers)
    drivers.faults[source] = fault
    probe.wait_until(
        lambda: probe.has_status("franka", reason) and probe.has_status("franka", "disabled")
    )
    assert_stopped(drivers, drivers.last_valid_stamps[source], releases=fault == "pushed")
    assert probe.has_status("franka", "disabled")


def test_competing_publisher_stops_arm_and_prevents_enabling(live_stack):
    drivers, probe = live_stack[0], live_stack[0].probe
    start_motion(drivers)
    topic = probe.rig.resolve_topic(probe.rig.controller.topic)
    competing_publisher = probe.node.create_publisher(
        get_message_class(conversions.JOINT_TRAJECTORY), topic, 1
    )
    probe.wait_until(lambda: probe.has_status("franka", "competing publisher"))
    assert "competing publisher" in probe.set_enabled().message
    probe.node.destroy_publisher(competing_publisher)

    start_motion(drivers)
    topic = topic.replace("joint_trajectory", "follow_joint_trajectory/_action/status")
    server = probe.node.create_publisher(GoalStatusArray, topic, LATCHED)
    server.publish(GoalStatusArray(status_list=[GoalStatus(status=GoalStatus.STATUS_EXECUTING)]))
    probe.wait_until(lambda: probe.has_status("franka", "a goal from a competing action client"))
    server.publish(GoalStatusArray(status_list=[GoalStatus(status=GoalStatus.STATUS_SUCCEEDED)]))


def test_blackbox_saves_replayable_bag_after_fault(live_stack, tmp_path):
    drivers, probe = live_stack[0], live_stack[0].probe
    directory = Path(os.environ["XDG_STATE_HOME"], "perception/incidents")
    start_motion(drivers)
    probe.wait_until(lambda: probe.is_node_active("blackbox"))
    drivers.run_for(2)
    before, drivers.faults["actions"] = set(directory.glob("*")), "NaN"
    probe.wait_until(
        lambda: [
            bag
            for bag in set(directory.glob("*")) - before
            if probe.has_status("blackbox", bag.name)
        ]
    )
    drivers.faults.clear()
    assert main(["replay", str(max(directory.iterdir())), "--out", str(tmp_path)]) == 0
    notes = json.loads((tmp_path / "summary.json").read_text())["bags"][0]["notes"]
    assert any("saved for this reason: an action was refused" in note for note in notes)
    page = (tmp_path / "report.html").read_text()
    assert all(f'class="{name}" d="M' in page for name in ("proposed", "commanded", "measured"))
    probe.wait_for_duration(0.5)
    assert Path(probe.call_trigger(topics.SAVE).message, "metadata.yaml").exists()


def test_supervisor_stops_arm_on_clock_jump(live_stack):
    drivers, probe = live_stack[0], live_stack[0].probe
    start_motion(drivers)
    drivers.faults["clock"], drivers.clock_offset_ns, jumped_ns = (
        "jumped",
        -30 * SECOND,
        drivers.now_ns,
    )
    probe.wait_until(lambda: probe.has_status("franka", "clock jumped"))
    drivers.clock_offset_ns = 0
    assert_stopped(drivers, jumped_ns)


def test_killed_process_stops_arm_except_blackbox(live_stack):
    (drivers, processes, start_process), probe = live_stack, live_stack[0].probe
    start_motion(drivers)
    processes[STAGES].kill()
    drivers.faults["stages"], killed_ns = "killed", drivers.now_ns
    probe.wait_until(lambda: probe.has_status("franka", "disabled: camera front"))
    assert_stopped(drivers, killed_ns)

    drivers.faults.clear()
    drivers.has_obstacle_source, processes[STAGES] = False, start_process(*STAGES)
    start_motion(drivers)
    processes["blackbox",].kill()
    probe.wait_for_duration(0.1)
    assert not probe.has_status("franka", "blackbox")

    start_motion(drivers)
    processes["franka",].kill()
    assert_stopped(drivers, drivers.now_ns)
