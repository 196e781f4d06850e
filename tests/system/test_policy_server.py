"""A policy server, through `perception up`, against the simulated FR3."""

import threading

import pytest
import yaml

from perception.nodes import topics, view_topics
from perception.ros_io.messages import JOINT_STATE, STRING
from support.data import ROOT
from support.live import assert_at_rest, open_probe, run_cli, write_rig_file
from support.policy_server import serve_function, turn_base_joint

pytestmark = pytest.mark.usefixtures("reduced_frame_rate")


def assert_live_view_is_built_on_demand(probe):
    """Subscribes to what the RViz configuration displays."""
    preview_topic = probe.rig.resolve_topic(view_topics.PREVIEW)
    assert probe.node.count_subscribers(preview_topic) == 0
    config = yaml.safe_load((ROOT / "launch/rviz/perception.rviz").read_text())
    received = {}
    for display in config["Visualization Manager"]["Displays"][1:]:
        class_name = display["Class"].rpartition("/")[2]
        package = "visualization_msgs" if class_name == "MarkerArray" else "sensor_msgs"
        topic = display["Topic"]["Value"]
        received[topic] = probe.collect_messages(topic, f"{package}/msg/{class_name}")
    probe.wait_until(lambda: all(received.values()))
    probe.wait_until(lambda: received[view_topics.PLAN_MARKERS][-1].markers[0].points)
    assert received[view_topics.POINTS][-1].width > 10_000
    for subscription in list(probe.node.subscriptions):
        if subscription.topic_name.endswith(tuple(received)):
            probe.node.destroy_subscription(subscription)
    probe.wait_until(lambda: probe.node.count_subscribers(preview_topic) == 0)


def test_arm_follows_server_and_stops_when_it_hangs(tmp_path):
    rig, is_responsive = write_rig_file(tmp_path), threading.Event()
    is_responsive.set()

    def infer(request):
        is_responsive.wait(60)
        return turn_base_joint(request)

    with (
        serve_function(infer) as url,
        run_cli("up", "--rig", rig, "--policy-server", url),
        open_probe(rig) as probe,
    ):
        states = probe.collect_messages("joint_states", JOINT_STATE)
        stops = probe.collect_messages(topics.STOPS, STRING)

        def wait_for_motion():
            start = states[-1].position[0]
            probe.wait_until(lambda: states[-1].position[0] > start + 0.05)

        probe.wait_until(lambda: states and probe.has_status("policy", "running: put the red"))
        wait_for_motion()
        assert not {"encoder", "tokens"} & set(probe.node.get_node_names())

        assert_live_view_is_built_on_demand(probe)

        is_responsive.clear()
        probe.wait_until(lambda: stops)
        assert stops[0].data == "the policy server did not reply within 2 s"
        is_responsive.set()
        probe.wait_until(lambda: probe.has_status("policy", "the arm is disabled"))
        assert_at_rest(probe, states)
        probe.start_trial(timeout=60)
        wait_for_motion()
