"""Preconditions for enabling a real rig, and the checks just after it."""

import numpy as np
import pytest

from perception.control.safety_supervisor import SafetySupervisor
from perception.control.watchdog import ClockReading
from perception.errors import PerceptionError
from perception.nodes.graph import LaunchOptions, describe_processes
from perception.robots.franka import FR3
from perception.types import SECOND, ActionChunk
from perception.utils.files import get_resource_path
from support.sensor_data import MS
from support.supervisor_harness import ALL_INPUTS, SupervisorHarness, make_constant_policy

WITHOUT_ACTIONS = set(ALL_INPUTS) - {"actions"}


def test_real_rig_requires_wrench_or_explicit_none():
    harness = SupervisorHarness(enable=False, simulated=False)
    for start in (harness.supervisor.enable, harness.supervisor.start_homing):
        with pytest.raises(PerceptionError, match="or `wrench: none`"):
            start(harness.now)
    assert SupervisorHarness(simulated=False, wrench="none").supervisor.enabled


def test_all_zero_wrench_counts_as_no_measurement():
    harness = SupervisorHarness(wrench="wrench")
    for _ in range(12):
        harness.supervisor.on_wrench((0.0,) * 6, harness.now.ros_ns, harness.now)
        harness.run(0.02, make_constant_policy(), active_inputs=set(ALL_INPUTS) - {"wrench"})
    assert harness.supervisor.reason.startswith("wrench: it is all zeros")
    with pytest.raises(PerceptionError, match="all zeros"):
        harness.supervisor.enable(harness.now)


@pytest.mark.parametrize(
    ("period_ms", "latency_ms", "expected"),
    [
        (1700, 345, r"every 1700 ms, 345 ms .* `action_timeout: 1.6`.* `action_timeout: 2.6`"),
        (110, 1100, r"every 110 ms, 1100 ms after .* the limit is 1000 ms"),
    ],
)
def test_slow_stack_is_reported_with_its_latency_before_enabling(period_ms, latency_ms, expected):
    harness = SupervisorHarness(enable=False, simulated=False, wrench="none")
    harness.supervisor = SafetySupervisor(harness.rig)
    for _ in range(5):
        harness.run(period_ms / 1050, None, active_inputs=WITHOUT_ACTIONS, period_ms=10)
        harness.supervisor.on_chunk(
            ActionChunk.make_hold(harness.now_ns - latency_ms * MS), harness.now
        )
        with pytest.raises(PerceptionError):
            harness.supervisor.enable(harness.now)
    with pytest.raises(PerceptionError, match=expected) as error:
        harness.supervisor.enable(harness.now)
    assert harness.supervisor.find_setup_fault() == str(error.value)


def test_supervisor_stops_unresponsive_arm_at_quarter_of_max_lag():
    harness = SupervisorHarness(speed=0.15)
    for _ in range(100):
        harness.supervisor.on_joints(FR3.home, 0.08, harness.now.ros_ns, harness.now)
        harness.run(0.02, make_constant_policy(), active_inputs=("camera", "obstacles", "actions"))
    assert "does not move" in harness.supervisor.reason
    assert np.abs(np.array(harness.path) - FR3.home).max() < 0.1
    np.testing.assert_allclose(harness.path[-1], FR3.home, atol=1e-9)


@pytest.mark.parametrize("mode", ["policy", "planner"])
def test_real_rig_requires_explicit_model(tmp_path, mode):
    SupervisorHarness(enable=False, simulated=False).rig.save(path := tmp_path / "rig.yaml")
    with pytest.raises(PerceptionError, match="model:=DIR"):
        describe_processes(LaunchOptions(rig=path, mode=mode), split=False)
    assert "stack" in describe_processes(
        LaunchOptions(rig=path, mode=mode, model=get_resource_path(f"models/{mode}")), False
    )
    assert "stack" in describe_processes(LaunchOptions(rig=path, mode="external"), split=False)


def test_time_limit_names_the_input_that_expires_first():
    harness = SupervisorHarness(action_timeout=0.2)
    last_action_ns = harness.now_ns - 21 * MS
    harness.run(0.06, None, active_inputs=WITHOUT_ACTIONS)
    limit_ns, source = harness.supervisor.get_time_limit(harness.now)
    assert (limit_ns, source) == (pytest.approx(last_action_ns + 140 * MS, abs=1000), "actions")
    later = ClockReading(harness.now_ns + SECOND, harness.now.monotonic + 1)
    assert harness.supervisor.get_time_limit(later) == (later.ros_ns + 200 * MS, "")
