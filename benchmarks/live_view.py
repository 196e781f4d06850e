"""`python -m benchmarks.live_view`: the live view's CPU time, without and with subscribers."""

import os
import time

import numpy as np

from perception.config.rig import load_rig
from perception.evaluation import view_messages
from perception.nodes import view_topics
from perception.nodes.base import BaseNode
from perception.nodes.graph import LaunchOptions
from perception.nodes.live_view import LiveView
from perception.nodes.session import open_ros_session
from perception.ros_io.messages import IMAGE, serialize_message
from perception.vision.samples import load_sample_observations


def print_cpu_time(label, function, call_count):
    function()
    start = time.process_time()
    for _ in range(call_count):
        function()
    print(f"{label:<42}{1000 * (time.process_time() - start) / call_count:8.4f} ms")


def main():
    rig = load_rig().model_copy(update={"namespace": f"benchmark_{os.getpid()}"})
    observation = next(iter(load_sample_observations(1)))
    with open_ros_session(rig) as session:
        node = session.add_node(BaseNode("camera", rig, LaunchOptions()))
        view, publisher = LiveView(node), node.create_topic_publisher(view_topics.HEATMAP, IMAGE, 1)

        def process_idle_frame():
            view.add_observation(observation)
            publisher.get_subscription_count()

        print_cpu_time("No subscriber: each frame", process_idle_frame, 2000)
        print_cpu_time("No subscriber: the check, twice a second", view.update_subscriptions, 2000)
        view.close()
    heatmaps = np.random.default_rng(0).random((1, 48, 64), np.float32)
    plan, frame = observation.hand.pose[:3, 3] + np.linspace(0, [0.1] * 3, 9), rig.base_frame
    for label, build_message in {
        "image": lambda: view_messages.build_view_image(observation, frame, heatmaps, plan, "run"),
        "points": lambda: view_messages.build_view_points(observation, frame),
        "plan markers": lambda: view_messages.build_plan_markers(frame, plan),
    }.items():
        print_cpu_time(
            f"Subscribed: {label}", lambda build=build_message: serialize_message(build()), 30
        )
    print("The image is {1}×{0}.".format(*observation.frames[0].color.shape))


if __name__ == "__main__":
    main()
