"""CRISP's targets are streamed by the supervisor's process, so it needs a free core."""

import numpy as np
import pytest

from perception.nodes import topics
from perception.robots.franka import FR3
from perception.ros_io.messages import BOOL, JOINT_STATE, POSE
from perception.ros_io.transforms import read_pose
from support.live import WAIT_TIMEOUT, open_probe, run_cli, write_rig_file

pytestmark = pytest.mark.usefixtures("reduced_frame_rate")


def test_stack_completes_task_with_crisp_controller(tmp_path):
    rig = write_rig_file(
        tmp_path, clock="simulated", controller={"type": "crisp", "topic": "target_pose"}
    )
    with run_cli("up", "--rig", rig), open_probe(rig) as probe:
        poses = probe.collect_messages("target_pose", POSE)
        joint_targets = probe.collect_messages("target_joint", JOINT_STATE)
        successes = probe.collect_messages(topics.SIM_SUCCESS, BOOL)
        probe.wait_until(lambda: successes and successes[-1].data, WAIT_TIMEOUT)
        probe.set_enabled(False)
        probe.wait_for_duration(1)
        count = len(poses)
        probe.wait_for_duration(0.5)
    assert len(poses) == count
    np.testing.assert_allclose(
        read_pose(poses[-1]), FR3.forward_kinematics(joint_targets[-1].position), atol=1e-9
    )
    assert np.abs(np.diff([read_pose(pose)[:3, 3] for pose in poses], axis=0)).max() < 0.03
