"""A rig that is not simulated, with fake drivers."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest
from rclpy.qos import QoSProfile, ReliabilityPolicy

from perception.config.rig import load_rig
from perception.control import conversions
from perception.datasets.recording import Recording, find_bags
from perception.nodes import topics
from perception.ros_io.bags.reader import Bag
from perception.ros_io.messages import get_stamp_ns
from perception.ros_io.point_clouds import POINT_CLOUD
from support import sensor_data as test_messages
from support.data import ROOT
from support.fake_drivers import REAL_RIG, FakeDrivers, start_motion
from support.live import WAIT_TIMEOUT, open_probe, run_cli, start_support_script, write_rig_file

INSTRUCTION = "put the red cube in the tray"
SWITCH = "controller_manager/switch_controller"


@pytest.fixture(scope="module")
def replayed_bag(demonstrations, stack):
    """A bag, its recording, and the action chunks of an offline replay."""
    recording = Recording(bag := find_bags([demonstrations])[0])
    stack.reset()
    stack.policy.set_instruction(INSTRUCTION)
    return bag, recording, [stack(observation) for observation in recording]


@pytest.mark.parametrize("reliability", [ReliabilityPolicy.RELIABLE, ReliabilityPolicy.BEST_EFFORT])
def test_live_actions_match_replay_for_every_frame(tmp_path, replayed_bag, reliability):
    bag, recording, expected = replayed_bag
    source = load_rig(bag / "rig.yaml")
    camera = source.cameras["front"].model_dump(mode="json", exclude_none=True)
    camera["color"] += "/compressed"
    rig = write_rig_file(tmp_path, simulated=False, cameras={"front": camera})
    messages = [
        m._replace(topic=m.topic.removeprefix("/sim/"))
        for m in Bag(bag).read_messages(recording.synchronizer.topics)
        if "tf" not in m.topic
    ]
    options = (
        "--engine",
        "openvino",
        "--instruction",
        INSTRUCTION,
        "--model",
        ROOT / "models/policy",
    )
    with run_cli("up", "--rig", rig, *options), open_probe(rig) as probe:
        actions = probe.collect_messages("perception/actions", conversions.ACTIONS)
        commands = probe.collect_messages(
            "fr3_arm_controller/joint_trajectory", conversions.JOINT_TRAJECTORY
        )
        probe.wait_until(lambda: probe.has_status("camera", "has no publisher"), WAIT_TIMEOUT)
        qos = QoSProfile(depth=20, reliability=reliability)
        publishers = [probe.get_publisher(m.topic, m.type, qos) for m in messages]
        probe.wait_until(
            lambda: all(publisher.get_subscription_count() for publisher in publishers)
        )
        probe.wait_until(lambda: probe.has_status("camera", "has a publisher but no messages"))
        frames = 0
        for message in messages:
            probe.publish_message(message)
            frames += message.topic.endswith("/compressed")
            probe.wait_until(lambda frames=frames: len(actions) == frames)
        assert "are the clocks synchronised?" in probe.set_enabled().message
    assert not commands
    for message, chunk in zip(actions, expected, strict=True):
        assert get_stamp_ns(message) == chunk.stamp_ns
        np.testing.assert_allclose(
            conversions.read_action_chunk(message, probe.rig).poses, chunk.poses, atol=1e-5
        )


def test_camera_node_reads_pose_from_tf(tmp_path, generated_types_env):
    rig = write_rig_file(tmp_path, pose="tf", simulated=False)
    with start_support_script("tf_publisher.py", rig, generated_types_env) as tf:
        try:
            with (
                run_cli("up", "--rig", rig, "--mode", "external", env=generated_types_env),
                open_probe(rig) as probe,
            ):
                clouds = probe.collect_messages("perception/tokens", POINT_CLOUD)

                def publish_inputs():
                    now = probe.get_time_ns()
                    probe.publish_message(test_messages.make_joint_state(now, topic="joint_states"))
                    probe.publish_message(
                        test_messages.make_camera_info(now, topic="camera/color/camera_info")
                    )
                    probe.publish_message(
                        test_messages.make_color_image(now)._replace(topic="camera/color/image_raw")
                    )
                    probe.publish_message(
                        test_messages.make_depth_image(now)._replace(
                            topic="camera/aligned_depth_to_color/image_raw"
                        )
                    )

                probe.node.create_timer(0.05, publish_inputs)
                probe.wait_until(lambda: clouds, WAIT_TIMEOUT)
        finally:
            tf.terminate()
    heights = clouds[0].data.view(np.float32).reshape(clouds[0].width, -1)[:, 2]
    np.testing.assert_allclose(heights, 0.25 + 0.1 + 0.5, atol=1e-5)


@contextmanager
def run_arm_driver(rig, env, *arguments):
    with start_support_script("arm_driver.py", rig, env, *arguments) as driver:
        try:
            yield driver
        finally:
            driver.terminate()


def test_enable_requires_active_controller_and_recovery_verifies_it(tmp_path, generated_types_env):
    controller = {"topic": "fr3_arm_controller/joint_trajectory", "manager": "controller_manager"}
    overrides = REAL_RIG | {
        "controller": controller,
        "stop_for_obstacles": False,
        "clock": "simulated",
    }
    rig = write_rig_file(tmp_path, **overrides)
    with run_cli("node", "franka", "--rig", rig, env=generated_types_env), open_probe(rig) as probe:
        drivers = FakeDrivers(probe, ("joints", "actions", "health"))
        probe.wait_until(lambda: probe.has_status("franka", "not enabled yet"))
        assert "list_controllers does not answer" in probe.set_enabled().message

        with run_arm_driver(rig, generated_types_env, "ignore-switch"):
            probe.wait_until(
                lambda: "fr3_arm_controller is inactive" in probe.set_enabled().message
            )
            assert "is inactive" in probe.call_trigger(topics.HOME).message
            assert probe.call_trigger(topics.RECOVER).success
            probe.wait_until(
                lambda: probe.has_status("franka", "recovery failed: the controller fr3_arm")
            )
        assert len(drivers.commands) == 1

        with run_arm_driver(rig, generated_types_env) as driver:
            probe.wait_until(
                lambda: probe.node.count_services(probe.rig.resolve_topic(SWITCH)) == 1
            )
            assert probe.call_trigger(topics.RECOVER).success
            probe.wait_until(
                lambda: probe.has_status("franka", "disabled: not enabled yet; recovered")
            )
            assert [driver.stdout.readline().strip() for _ in range(3)] == [
                "error_recovery",
                "set_hardware_component_state FrankaHardwareInterface 3",
                "switch_controller fr3_arm_controller",
            ]
            start_motion(drivers)
            driver.send_signal(signal.SIGUSR1)
            probe.wait_until(
                lambda: probe.has_status("franka", "disabled: the controller fr3_arm_controller")
            )
