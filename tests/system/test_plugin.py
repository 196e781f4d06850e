"""An architecture from another package, through `perception up`, against the simulated FR3."""

import numpy as np
import pytest

from perception.robots.franka import FR3
from perception.ros_io.messages import (
    INSTRUCTION_TOPIC,
    JOINT_STATE,
    STRING,
    build_message,
    pack_message,
)
from support.live import assert_at_rest, open_probe, run_cli, write_rig_file

pytestmark = pytest.mark.usefixtures("reduced_frame_rate")


def test_plugin_policy_moves_arm_until_instruction_is_refused(toy_model, tmp_path):
    rig = write_rig_file(tmp_path)
    with run_cli("up", "--rig", rig, "--model", toy_model), open_probe(rig) as probe:
        states = probe.collect_messages("joint_states", JOINT_STATE)
        publisher = probe.get_publisher(INSTRUCTION_TOPIC, STRING)
        probe.wait_until(lambda: states and publisher.get_subscription_count())
        probe.wait_until(lambda: probe.has_status("policy", "running: put the red cube"))

        def get_hand_position():
            return FR3.forward_kinematics(states[-1].position[:7])[:3, 3]

        start = get_hand_position()
        probe.wait_until(lambda: np.linalg.norm(get_hand_position() - start) > 0.01)
        message = build_message(STRING, data="open the drawer")
        probe.publish_message(pack_message(INSTRUCTION_TOPIC, message, 0))
        probe.wait_until(lambda: probe.has_status("policy", "holding"))
        assert_at_rest(probe, states)
