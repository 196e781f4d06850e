"""The `franka` node's operator input, markers and gripper actions, on the wall clock."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import yaml

from perception.control import conversions
from perception.control.markers import MARKER_ARRAY
from perception.nodes import topics
from perception.robots.franka import FR3
from perception.ros_io.messages import STRING, make_header, pack_message
from perception.types import ActionChunk
from support.data import ROOT
from support.live import open_probe, run_cli, start_support_script, write_rig_file
from support.sensor_data import make_joint_state

RIG = {"simulated": False, "timeout": 1, "stop_for_obstacles": False}


class InputPublisher:
    """Publishes an arm at rest, and a chunk from each function in `sources`, by topic."""

    def __init__(self, probe, finger_joint):
        self.probe, self.sources, self._finger_joint = probe, {}, finger_joint
        probe.node.create_timer(0.03, self._publish_inputs)

    def _publish_inputs(self):
        probe, now_ns = self.probe, self.probe.get_time_ns()
        probe.publish_message(make_joint_state(now_ns, FR3.home, topic="joint_states"))
        probe.publish_message(
            make_joint_state(now_ns, [0.02], [self._finger_joint], "joint_states")
        )
        probe.publish_message(pack_message(topics.CAMERA_HEALTH, make_header(now_ns, "front"), 0))
        for topic, build_content in self.sources.items():
            content = build_content(now_ns)
            if isinstance(content, ActionChunk):
                content = conversions.build_chunk_message(content, probe.rig.base_frame)
            probe.publish_message(pack_message(topic, content, 0))

    def make_joint_source(self, width):
        times, widths = np.array([0, 0.5]), np.full(2, width)
        joints = np.stack([FR3.home] * 2)
        chunk = conversions.make_joint_chunk(self.probe.rig, 0, times, joints, widths)
        return lambda stamp_ns: replace(chunk, stamp_ns=stamp_ns)

    def enable(self):
        for _ in range(100):
            if (response := self.probe.set_enabled()).success:
                return
            self.probe.wait_for_duration(0.2)
        pytest.fail(response.message)


@contextmanager
def start_supervisor(rig, finger_joint, env=None):
    with run_cli("node", "franka", "--rig", rig, env=env), open_probe(rig) as probe:
        probe.wait_until(lambda: probe.has_status("franka", "not enabled yet"))
        yield probe, InputPublisher(probe, finger_joint)


def test_operator_takes_over_hands_back_and_times_out(tmp_path):
    with start_supervisor(write_rig_file(tmp_path, **RIG), "fr3_finger_joint1") as (probe, inputs):
        sources = probe.collect_messages(topics.CONTROL_SOURCE, STRING)
        widths = probe.collect_messages("gripper/width", "std_msgs/msg/Float64")
        markers = probe.collect_messages(topics.SAFETY_MARKERS, MARKER_ARRAY)
        probe.wait_until(lambda: sources and markers)
        assert (sources[-1].data, markers[0].markers[0].ns) == ("none", "workspace")

        def wait_for_control(source, width):
            probe.wait_until(
                lambda: widths and (sources[-1].data, widths[-1].data) == (source, width), 10
            )

        inputs.sources[topics.OPERATOR_ACTIONS] = inputs.make_joint_source(0.06)
        inputs.enable()
        wait_for_control("operator", 0.06)
        inputs.sources[topics.ACTIONS] = inputs.make_joint_source(0.07)
        probe.wait_for_duration(0.5)
        inputs.enable()
        probe.wait_for_duration(0.2)
        assert [width.data for width in widths] == [0.06]
        inputs.sources[topics.OPERATOR_ACTIONS] = conversions.build_hand_back_message
        wait_for_control("policy", 0.07)
        inputs.sources[topics.OPERATOR_ACTIONS] = inputs.make_joint_source(0.05)
        wait_for_control("operator", 0.05)
        del inputs.sources[topics.OPERATOR_ACTIONS]
        probe.wait_until(lambda: probe.has_status("franka", "operator actions: no message"), 10)
        wait_for_control("none", 0.05)
        inputs.enable()
        wait_for_control("policy", 0.07)
        del inputs.sources[topics.ACTIONS]
        probe.node.destroy_publisher(probe.get_publisher(topics.ACTIONS, conversions.ACTIONS))
        probe.wait_until(lambda: probe.has_status("franka", "actions has no publisher"), 10)


@pytest.mark.parametrize(
    ("gripper_type", "action"),
    [("gripper_command", "GripperCommand"), ("parallel_gripper_command", "ParallelGripperCommand")],
)
def test_robotiq_receives_knuckle_angles(tmp_path, generated_types_env, gripper_type, action):
    example = yaml.safe_load((ROOT / "launch/rigs/robotiq.yaml").read_text())
    rig = write_rig_file(
        tmp_path,
        **RIG,
        **{key: example[key] for key in ("gripper_joint", "gripper_geometry")},
        gripper={"type": gripper_type, "topic": "gripper_cmd", "force": 90},
    )
    joint = example["gripper_joint"]["name"]
    with start_supervisor(rig, joint, generated_types_env) as (probe, inputs):
        inputs.sources[topics.ACTIONS] = ActionChunk.make_hold
        probe.wait_for_duration(0.5)
        assert f"no control_msgs/{action} action" in probe.set_enabled().message
        with start_support_script("gripper_server.py", rig, generated_types_env, action) as server:
            try:
                inputs.enable()
                for width in (0.0425, 0.0):
                    inputs.sources[topics.ACTIONS] = inputs.make_joint_source(width)
                    probe.wait_for_duration(0.6)
                assert probe.is_arm_enabled()
                inputs.sources[topics.ACTIONS] = inputs.make_joint_source(0.085)
                probe.wait_until(lambda: probe.has_status("franka", "failed to complete"), 10)
            finally:
                server.terminate()
            assert server.stdout.read().splitlines() == ["0.396 90.0", "0.793 90.0", "0.0 90.0"]
