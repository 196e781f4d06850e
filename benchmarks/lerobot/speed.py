"""Export and import of one VGA camera at 30 Hz, beside LeRobot's own writer and reader."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.commands import measure_command
from benchmarks.lerobot.environment import PYTHON, make_environment
from benchmarks.lerobot.policies import run_command
from benchmarks.tables import print_table
from perception.config.rig import load_rig
from perception.datasets.episode_source import (
    EndEffectorTrajectory,
    EpisodeLabels,
    EpisodeMetadata,
    EpisodeReader,
    EpisodeSource,
)
from perception.datasets.factory import open_episodes
from perception.datasets.lerobot.export import export_episodes
from perception.robots.franka import FR3
from perception.ros_io.bags.writer import BagWriter
from perception.ros_io.messages import JOINT_STATE, build_message, make_header, pack_message
from perception.sim import drivers
from perception.types import SECOND
from perception.utils.allocator import reuse_large_buffers

FPS, FRAME_COUNT = 30, 300  # of one episode
_JOINT_STATES_PER_FRAME = 3
_READ_SCRIPT = """import sys, pathlib
from perception.datasets.factory import open_episodes
from perception.utils.allocator import reuse_large_buffers
reuse_large_buffers()
for episode in open_episodes([pathlib.Path(sys.argv[1])]):
    for observation in episode.open_reader().observations: pass"""


class PreloadedSource(EpisodeSource):
    """Unlike `InMemorySource`, it does not hash its images."""

    name = "preloaded"

    def __init__(self, observations):
        self.observations = observations

    def read_metadata(self):
        has_depth = self.observations[0].frames[0].depth is not None
        return EpisodeMetadata("", has_depth, FRAME_COUNT, FRAME_COUNT / FPS, ("front",))

    def open_reader(self):
        poses, widths = zip(*((x.hand.pose, x.hand.width) for x in self.observations), strict=True)
        times = np.arange(FRAME_COUNT) / FPS
        measured = EndEffectorTrajectory(SECOND, times, np.array(poses), np.array(widths))
        labels = EpisodeLabels(measured, instructions=("place",))
        return EpisodeReader(iter(self.observations), lambda: labels)


def load_observations(directory):
    """A simulated 10 Hz episode, played forwards and backwards. Also writes frames.npz."""
    bags = run_command(directory / "speed_source", "collect", "--episodes", 1)
    originals = list(open_episodes([bags])[0].open_reader().observations)
    order = np.resize(np.r_[: len(originals), len(originals) - 2 : 0 : -1], FRAME_COUNT)
    states = np.array([[*x.frames[0].joints, x.hand.width] for x in originals], "f4")
    colors = [x.frames[0].color for x in originals]
    np.savez(directory / "frames.npz", order=order, states=states, colors=colors)
    stamps_ns = (SECOND + row * SECOND // FPS for row in range(FRAME_COUNT))
    return [replace(originals[x], stamp_ns=t) for x, t in zip(order, stamps_ns, strict=True)]


def write_bag(path, observations):
    """With raw images."""
    rig, empty = load_rig(), np.empty(0)
    camera, names = rig.cameras["front"], [*FR3.get_joint_names("fr3_"), "fr3_finger_joint1"]
    with BagWriter(path, rig) as bag:
        for observation in observations:
            (frame,), now_ns = observation.frames, observation.stamp_ns
            header, position = make_header(now_ns), np.r_[frame.joints, observation.hand.width / 2]
            contents = {
                "camera/color/camera_info": drivers.make_camera_info_message(
                    header, frame.intrinsics
                ),
                camera.color: drivers.make_image_message(header, frame.color, "rgb8"),
                camera.depth: drivers.make_image_message(header, frame.depth, "16UC1"),
            }
            for topic, content in contents.items():
                bag.write_message(pack_message(rig.resolve_topic(topic), content, now_ns))
            for step in range(_JOINT_STATES_PER_FRAME):
                stamp_ns = now_ns + step * SECOND // (FPS * _JOINT_STATES_PER_FRAME)
                state = build_message(
                    JOINT_STATE, make_header(stamp_ns), names, position, empty, empty
                )
                bag.write_message(pack_message(rig.resolve_topic("joint_states"), state, stamp_ns))


def measure_call(function, *arguments):
    """Returns wall seconds, CPU seconds with those of child processes, and the result."""
    start, cpu_start = time.monotonic(), sum(os.times()[:4])
    result = function(*arguments)
    return time.monotonic() - start, sum(os.times()[:4]) - cpu_start, result


def read_episode(dataset_directory):
    """Decodes every frame, and returns the last."""
    for observation in open_episodes([dataset_directory])[0].open_reader().observations:
        last_observation = observation
    return last_observation


def measure_commands(directory, observations):
    write_bag(first_bag := directory / "bag_0", observations)
    bags, rows = [first_bag, *(directory / f"bag_{index}" for index in range(1, 6))], []
    for bag in bags[1:]:
        shutil.copytree(first_bag, bag, copy_function=os.link)
    for count in (2, 6):
        dataset, duration = directory / f"export_{count}", count * FRAME_COUNT / FPS
        commands = {
            "`perception export`": ["-m", "perception", "export", *bags[:count], "--out", dataset],
            "Import": ["-c", _READ_SCRIPT, dataset],
        }
        for name, command in commands.items():
            wall, cpu, (_, peak_mb) = measure_call(measure_command, command)
            rows.append([name, round(duration), duration / wall, duration / cpu, peak_mb])
    header = ["", "Recording, s", "× real time", "× real time per CPU second", "Peak RSS, MB"]
    print_table("RGB-D, with start-up", header, rows)


def compare_with_lerobot(directory, observations, frames_path):
    """LEROBOT_BACKENDS="pyav torchcodec" adds the decoder that needs FFmpeg's shared libraries."""
    times, av1 = {}, "LeRobot's RGB, libsvtav1, png"
    rgb = [replace(x, frames=(replace(x.frames[0], depth=None),)) for x in observations]
    for name, frames in (("Our RGB-D", observations), ("Our RGB", rgb)):
        sources = [PreloadedSource(frames)]
        times[name, "write", "ours"] = measure_call(export_episodes, sources, directory / name)
    jobs = {}
    for codec, mode in (("h264", "streaming"), ("libsvtav1", "streaming"), ("libsvtav1", "png")):
        name = f"LeRobot's RGB, {codec}, {mode}"
        jobs[name, "write", "LeRobot"] = "write", directory / name, codec, mode
    for name in ("Our RGB", av1):
        for backend in os.environ.get("LEROBOT_BACKENDS", "pyav").split():
            jobs[name, "read", f"LeRobot, {backend}"] = "read", directory / name, backend
    jobs_text = json.dumps([("verify", directory / "Our RGB-D"), *jobs.values()], default=str)
    command = [PYTHON, Path(__file__).with_name("peer.py"), frames_path, jobs_text]
    output = subprocess.check_output(command, env=make_environment(directory), cwd=directory)
    times |= zip(jobs, json.loads(output.splitlines()[-1])[1:], strict=True)
    for name in ("Our RGB-D", "Our RGB", av1):
        times[name, "read", "ours"] = *_, last = measure_call(read_episode, directory / name)
        expected = observations[-1]
        assert np.abs(last.frames[0].color - expected.frames[0].color.astype(int)).mean() < 3
        np.testing.assert_allclose(last.hand.pose, expected.hand.pose, atol=1e-5)
    rows = [
        [*key, *(1000 * x / FRAME_COUNT for x in seconds[:2]), measure_size(directory / key[0])]
        for key, seconds in sorted(times.items())
    ]
    header = ["Data set", "", "By", "Wall, ms per frame", "CPU, ms per frame", "MB for 10 s"]
    print_table("Frames from and to memory, in order, without start-up", header, rows)


def measure_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e6


def compare_speed(directory):
    reuse_large_buffers()
    observations = load_observations(directory)
    shutil.rmtree(scratch_directory := directory / "speed", ignore_errors=True)
    scratch_directory.mkdir()
    measure_commands(scratch_directory, observations)
    compare_with_lerobot(scratch_directory, observations, directory / "frames.npz")
    shutil.rmtree(scratch_directory)
