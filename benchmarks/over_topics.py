"""Camera topic to /perception/actions at 30 Hz, timed from the process that sends the frames."""

import os
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import psutil

from benchmarks.scenes import INSTRUCTION, make_intrinsics
from benchmarks.tables import LATENCY_HEADER, compute_percentiles, compute_ratio_rows, print_table
from perception.config.rig import get_info_topic, load_rig
from perception.control.conversions import ACTIONS
from perception.datasets.goal_images import save_goal_image
from perception.nodes.options import MODES
from perception.nodes.session import open_ros_session
from perception.nodes.tools.client import StackClient
from perception.nodes.transport import create_raw_subscription, get_message_class
from perception.ros_io.messages import (
    COMPRESSED_IMAGE,
    build_message,
    get_image_type,
    get_stamp_ns,
    make_header,
    pack_message,
)
from perception.sim import drivers
from perception.sim.camera_poses import place_cameras
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.tasks import PlaceTask
from perception.types import SECOND
from perception.utils.files import get_resource_path

_POLICY_ARGUMENTS = ["--model", get_resource_path("models/policy"), "--instruction", INSTRUCTION]
_STATISTICS_HEADER = [
    "Frames lost",
    "Actions a second",
    "First frame, ms",
    "Ready, s",
    "Memory, MB",
]


def _render_frames(rig, size):
    world = PlaceTask(rig, 400_000, SECOND).world
    frames = [
        [
            drivers.make_joint_state_message(world, rig),
            *(x for name in rig.cameras for x in _build_image_messages(world, rig, name, size)),
        ]
        for _ in range(10)
    ]
    world.close()
    return frames


def _build_image_messages(world, rig, name, size):
    camera, stamp = rig.cameras[name], make_header(world.now_ns, name)
    color, depth = (
        cv2.resize(x, size, interpolation=cv2.INTER_NEAREST_EXACT) for x in world.capture_rgbd(name)
    )
    images = (
        drivers.make_image_message(stamp, color, "rgb8"),
        drivers.make_image_message(stamp, depth, "16UC1"),
    )
    if get_image_type(camera.color) == COMPRESSED_IMAGE:
        png = np.r_[np.zeros(12, "u1"), cv2.imencode(".png", depth)[1].ravel()]
        compressed = build_message(COMPRESSED_IMAGE, stamp, "16UC1; compressedDepth png", png)
        images = drivers.make_jpeg_message(stamp, color), compressed
    topics = camera.info or get_info_topic(camera.color), camera.color, camera.depth
    contents = drivers.make_camera_info_message(stamp, make_intrinsics(size)), *images
    return [
        pack_message(rig.resolve_topic(topic), x, 0)
        for topic, x in zip(topics, contents, strict=True)
    ]


def _measure_latency(rig, command, seconds, size=(640, 480)):
    frames, latencies, sent_stamps_ns = _render_frames(rig, size), [], []
    with open_ros_session(rig) as session, ExitStack() as exit_stack:
        console = StackClient(session, rig)
        node = console.node
        publishers = {
            m.topic: node.create_publisher(get_message_class(m.type), m.topic, 10)
            for m in frames[0]
        }
        actions = create_raw_subscription(
            node,
            rig.resolve_topic("perception/actions"),
            ACTIONS,
            lambda m: latencies.append((m.received_ns - get_stamp_ns(m.decode())) / SECOND),
            100,
        )
        started = time.monotonic()
        process = exit_stack.enter_context(
            subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.DEVNULL)
        )
        exit_stack.callback(process.terminate)
        is_perception = command[0] == "perception"
        stages = MODES["planner" if "planner" in command else "policy"]

        def is_ready():
            if is_perception:  # the incident recorder subscribes long before the stages do
                return all(console.get_status(x) not in ("no answer", "inactive") for x in stages)
            return node.count_publishers(actions.topic_name) and all(
                p.get_subscription_count() for topic, p in publishers.items() if "image" in topic
            )

        if not session.spin_until(is_ready, 120):
            raise RuntimeError(f"{command[0]} did not start")
        startup_time = time.monotonic() - started
        session.spin_until(lambda: False, 2)

        def publish_frame():
            # The stamp goes in first, so the latency includes copying and sending the frame.
            sent_stamps_ns.append(node.get_clock().now().nanoseconds)
            stamp = struct.pack("<iI", *divmod(sent_stamps_ns[-1], SECOND))
            for topic, _, data, _ in frames[len(sent_stamps_ns) % len(frames)]:
                publishers[topic].publish(b"".join([data[:4], stamp, memoryview(data)[12:]]))

        camera = node.create_timer(1 / 30, publish_frame)
        session.spin_until(lambda: len(sent_stamps_ns) >= 30 * seconds)
        camera.cancel()
        session.spin_until(lambda: False, 1.2)  # until each node has reported
        encoded_count = int(console.get_status_values("tokens").get("frames", len(latencies)))
        processes = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        memory = sum(child.memory_info().rss for child in processes) / 2**20
    statistics = [
        f"{len(sent_stamps_ns) - encoded_count} of {len(sent_stamps_ns)}",
        len(latencies) / seconds,
        1000 * latencies[0],
        startup_time,
        round(memory),
    ]
    return compute_percentiles(latencies), statistics


def _build_engines(*arguments):
    """Keeps engine builds out of the measured startup time."""
    command = [sys.executable, "-m", "perception", "build", *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _make_rig():
    return load_rig().model_copy(
        update={"namespace": f"bench_{os.getpid()}", "simulated": False, "clock": "system"}
    )


def benchmark_other_inputs(seconds):
    rig, rows = _make_rig(), []
    front = rig.cameras["front"]
    compressed = {"color": f"{front.color}/compressed", "depth": f"{front.depth}/compressedDepth"}
    for name, case_rig, size in [
        (
            "JPEG and PNG",
            rig.model_copy(update={"cameras": {"front": front.model_copy(update=compressed)}}),
            (640, 480),
        ),
        ("1920×1080", rig, (1920, 1080)),
        ("three cameras", place_cameras(rig, "37", 0, 3), (640, 480)),
    ]:
        with tempfile.TemporaryDirectory() as directory:
            case_rig.save(path := Path(directory, "rig.yaml"))
            _build_engines("--rig", path)
            command = ["perception", "up", "--rig", path, *_POLICY_ARGUMENTS]
            times, statistics = _measure_latency(case_rig, command, seconds, size)
        rows.append([name, *times, *statistics])
    print_table(
        f"Other inputs, at 30 Hz for {seconds} s", [*LATENCY_HEADER[:3], *_STATISTICS_HEADER], rows
    )


def benchmark_topic_latency(seconds, include_baselines=True):
    rig = _make_rig()
    with tempfile.TemporaryDirectory() as directory:
        rig.save(path := Path(directory, "rig.yaml"))
        commands = {"perception": ["perception", "up", "--rig", path, *_POLICY_ARGUMENTS]}
        if include_baselines:
            commands["perception, split"] = [*commands["perception"], "--split"]
            goal = SimEpisode(
                EpisodeConfig("goal-push", "unseen"), 400_000
            ).task.render_goal_image()
            save_goal_image({"front": goal}, goal_directory := Path(directory, "goal"))
            _build_engines("--model", get_resource_path("models/planner"))
            planner_arguments = [
                "--mode",
                "planner",
                "--model",
                get_resource_path("models/planner"),
                "--goal",
                goal_directory,
            ]
            commands["perception, planner"] = [*commands["perception"][:4], *planner_arguments]
            commands["textbook node"] = ["benchmarks.baseline_node", path]
        results = {
            name: _measure_latency(rig, command, seconds) for name, command in commands.items()
        }
    rows = compute_ratio_rows({name: times for name, (times, _) in results.items()})
    table_header = [*LATENCY_HEADER, *_STATISTICS_HEADER]
    title = f"Camera topic to action, 640×480 at 30 Hz for {seconds} s"
    print_table(
        title,
        table_header,
        [row + statistics for row, (_, statistics) in zip(rows, results.values(), strict=True)],
    )
