"""Runs in LeRobot's environment, and prints the wall and CPU seconds of each job, as JSON.

The arguments are frames.npz and a JSON list of jobs, each a key of `JOBS` and its arguments.
"""

import json
import os
import sys
import time

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

IMAGE_KEY = "observation.images.front"
STATE_NAMES = [*(f"joint_{number}.pos" for number in range(1, 8)), "gripper.pos"]


def write_dataset(frames, directory, codec, mode):
    vector = {"dtype": "float32", "shape": (8,), "names": STATE_NAMES}
    video = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    dataset = LeRobotDataset.create(
        "local/place",
        30,
        {IMAGE_KEY: video, "observation.state": vector, "action": vector},
        directory,
        robot_type="franka",
        vcodec=codec,
        streaming_encoding=mode == "streaming",
        encoder_queue_maxsize=len(frames["order"]) + 1,  # it drops frames when its queue is full
    )
    for index in frames["order"]:
        state = frames["states"][index]
        row = {IMAGE_KEY: frames["colors"][index], "observation.state": state, "action": state}
        dataset.add_frame(row | {"task": "place"})
    dataset.save_episode()
    dataset.finalize()


def read_dataset(frames, directory, backend):
    dataset = LeRobotDataset("local/place", directory, video_backend=backend)
    for row in range(len(dataset)):
        dataset[row]


def verify_export(frames, directory):
    dataset = LeRobotDataset("local/place", directory, video_backend="pyav")
    assert len(dataset) == len(frames["order"])
    for row in range(0, len(dataset), 23):
        item, index = dataset[row], frames["order"][row]
        error = 255 * item[IMAGE_KEY].numpy().transpose(1, 2, 0) - frames["colors"][index]
        assert np.abs(error).mean() < 3
        assert np.allclose(item["observation.joint_positions"], frames["states"][index, :7])
        assert item["task"] == "place"


JOBS = {"write": write_dataset, "read": read_dataset, "verify": verify_export}


def measure_job(frames, name, *arguments):
    start, cpu_start = time.monotonic(), sum(os.times()[:4])
    JOBS[name](frames, *arguments)
    return time.monotonic() - start, sum(os.times()[:4]) - cpu_start


if __name__ == "__main__":
    arrays = dict(np.load(sys.argv[1]))
    print(json.dumps([measure_job(arrays, *job) for job in json.loads(sys.argv[2])]))
